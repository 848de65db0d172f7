#include "devices/cuda/join.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <utility>
#include <vector>

#include "devices/cuda/generate/follower.h"
#include "devices/cuda/route.h"

namespace envoi::cuda {
namespace {

using fusion::Buffer;
using fusion::BufferId;
using fusion::Step;
using Steps = std::vector<Step>;

/// How many steps away from a Matvec one that joins it may be.
constexpr std::ptrdiff_t kReach = 16;

bool reads(const Step& step, BufferId buffer) {
  return std::ranges::count(step.sources(), buffer) > 0;
}

bool holds_floats(const Buffer& buffer) {
  return ir::compute_type(buffer.dtype) == DType::Float32;
}

class Joiner {
 public:
  explicit Joiner(fusion::Schedule& schedule)
      : schedule_(schedule), steps_(schedule.steps), touches_(schedule.buffers.size()) {
    for (const Step& step : steps_) {
      ++touches_[step.target()];
      for (const BufferId source : step.sources()) {
        ++touches_[source];
      }
    }
  }

  void run() {
    for (auto step = steps_.begin(); step != steps_.end(); ++step) {
      if (route_of(schedule_, *step) == Route::Matvec) {
        const auto first = join_norm(step);
        step = join_followers(first, step);
      }
    }
  }

 private:
  using Place = Steps::iterator;

  /// Whether the two must keep their order, apart from `later` reading `handed_over`.
  [[nodiscard]] bool depends(const Step& later, const Step& earlier,
                             BufferId handed_over = -1) const {
    const bool changes_input = schedule_.buffers[later.target()].kind == Buffer::Kind::Input;
    return later.target() == earlier.target() || reads(earlier, later.target()) ||
           (earlier.target() != handed_over && reads(later, earlier.target())) ||
           (changes_input && earlier.can_fail());
  }

  [[nodiscard]] bool depends_on_any(const Step& later, std::span<const Step> steps) const {
    return std::ranges::any_of(steps, [&](const Step& earlier) { return depends(later, earlier); });
  }

  /// Whether the step is a norm that only makes the vector of the Matvec.
  [[nodiscard]] bool feeds(const Step& step, const Step& matvec) const {
    const fusion::View& vector = matvec.operands[0];
    const Buffer& buffer = schedule_.buffers[vector.buffer];
    const bool is_norm = step.anchor && (std::holds_alternative<ir::RmsNorm>(*step.anchor) ||
                                         std::holds_alternative<ir::LayerNorm>(*step.anchor));
    const bool is_loaded_too =
        std::ranges::count(matvec.body.code, vector.buffer, &fusion::Instruction::buffer) > 0;
    return is_norm && step.result.dtype != DType::Float64 && step.body.rows == 1 &&
           step.stores_densely() && !step.can_fail() && buffer.kind == Buffer::Kind::Temporary &&
           touches_[vector.buffer] == 2 && !is_loaded_too && vector.is_dense() &&
           buffer.count == vector.dims[1] && !depends(matvec, step, vector.buffer);
  }

  /// Gives the first step of the Matvec's kernel.
  Place join_norm(Place matvec) {
    const auto start = matvec - std::min(kReach, matvec - steps_.begin());
    const auto norm = std::ranges::find(start, matvec, matvec->operands[0].buffer, &Step::target);
    const auto must_stay_after = [&](const Step& step) { return depends(step, *norm); };
    if (norm == matvec || !feeds(*norm, *matvec) ||
        std::any_of(norm + 1, matvec, must_stay_after)) {
      return matvec;
    }
    std::rotate(norm, norm + 1, matvec);
    matvec->joins_previous = true;
    return matvec - 1;
  }

  /// The blocks of a kernel do not wait for each other, so its steps share nothing but the result.
  bool can_follow(const Step& step, const Step& matvec, std::span<const Step> kernel,
                  std::int64_t& partner_distance) const {
    const auto collides = [&](const Step& other) { return depends(step, other, matvec.target()); };
    if (step.can_fail() || std::ranges::any_of(kernel, collides)) {
      return false;
    }
    const std::optional<Follower> follower = as_follower(step, matvec);
    const std::int64_t distance = follower ? follower->partner_distance : 0;
    if (!follower || (distance != 0 && partner_distance != 0 && distance != partner_distance)) {
      return false;
    }
    partner_distance = std::max(partner_distance, distance);
    return true;
  }

  /// Sorts the steps up to the result's last reader into those that can go before the kernel, those
  /// that join it, and the rest. Gives the kernel's last step.
  Place join_followers(Place first, Place matvec) {
    const Buffer& result = schedule_.buffers[matvec->target()];
    if (!holds_floats(result) || result.count != matvec->body.columns ||
        !matvec->stores_densely()) {
      return matvec;
    }
    auto end = matvec + std::min(kReach, steps_.end() - matvec);
    while (end != matvec + 1 && !reads(end[-1], matvec->target())) {
      --end;
    }

    // Reordering moves it.
    const Step product = *matvec;
    auto last = matvec;
    std::int64_t partner_distance = 0;
    for (auto step = matvec + 1; step != end; ++step) {
      const std::span kernel(first, last + 1);
      if (depends_on_any(*step, {last + 1, step})) {
        continue;
      }
      if (can_follow(*step, product, kernel, partner_distance)) {
        step->joins_previous = true;
        std::rotate(++last, step, step + 1);
      } else if (!step->anchor && !depends_on_any(*step, kernel)) {
        std::rotate(first++, step, step + 1);
        ++last;
      }
    }
    return last;
  }

  const fusion::Schedule& schedule_;
  Steps& steps_;
  /// For each buffer, how many steps read it, plus how many write it.
  std::vector<int> touches_;
};

}  // namespace

fusion::Schedule join_steps(fusion::Schedule schedule) {
  Joiner(schedule).run();
  return schedule;
}

}  // namespace envoi::cuda
