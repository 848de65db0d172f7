#include "fusion/join.h"

#include <algorithm>
#include <iterator>
#include <span>
#include <utility>
#include <vector>

#include "fusion/follower.h"

namespace envoi::fusion {
namespace {

using Steps = std::vector<Step>;

/// How many steps away from a leader one that joins it may be.
constexpr std::ptrdiff_t kReach = 16;

bool reads(const Step& step, BufferId buffer) {
  return std::ranges::count(step.sources(), buffer) > 0;
}

/// Of rows. A group norm has no operands.
bool is_norm(const Step& step) {
  return step.anchor && !step.operands.empty() && step.result.dtype != DType::Float64 &&
         (std::holds_alternative<ir::RmsNorm>(*step.anchor) ||
          std::holds_alternative<ir::LayerNorm>(*step.anchor));
}

bool holds_floats(const Buffer& buffer) {
  return ir::compute_type(buffer.dtype) == DType::Float32;
}

class Joiner {
 public:
  Joiner(Schedule& schedule, const Target& target)
      : schedule_(schedule),
        target_(target),
        steps_(schedule.steps),
        touches_(schedule.buffers.size()) {
    for (const Step& step : steps_) {
      ++touches_[step.target()];
      for (const BufferId source : step.sources()) {
        ++touches_[source];
      }
    }
  }

  void run() {
    for (auto step = steps_.begin(); step != steps_.end(); ++step) {
      const auto first = target_.takes_in_norm(*step) ? join_norm(step) : step;
      if (target_.leads(*step)) {
        step = join_followers(first, step);
      }
    }
    for (auto step = steps_.begin(); step != steps_.end(); ++step) {
      if (target_.takes_in_norm(*step)) {
        step = join_trailers(step);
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

  /// Whether the step is a norm that only makes the vector of the GEMV.
  [[nodiscard]] bool feeds(const Step& step, const Step& gemv) const {
    const View& vector = gemv.operands[0];
    const Buffer& buffer = schedule_.buffers[vector.buffer];
    const bool is_loaded_too =
        std::ranges::count(gemv.body.code, vector.buffer, &Instruction::buffer) > 0;
    return is_norm(step) && step.body.rows == 1 && step.body.columns == vector.dims[1] &&
           step.stores_densely() && !step.can_fail() && buffer.kind == Buffer::Kind::Temporary &&
           touches_[vector.buffer] == 2 && !is_loaded_too && vector.is_dense() &&
           buffer.count == vector.dims[1] && !depends(gemv, step, vector.buffer);
  }

  /// Gives the first step of the GEMV's kernel.
  Place join_norm(Place gemv) {
    const auto start = gemv - std::min(kReach, gemv - steps_.begin());
    const auto norm = std::ranges::find(start, gemv, gemv->operands[0].buffer, &Step::target);
    const auto must_stay_after = [&](const Step& step) { return depends(step, *norm); };
    if (norm == gemv || !feeds(*norm, *gemv) || std::any_of(norm + 1, gemv, must_stay_after)) {
      return gemv;
    }
    std::rotate(norm, norm + 1, gemv);
    gemv->joins_previous = true;
    return gemv - 1;
  }

  /// The blocks of a kernel do not wait for each other, so its steps share nothing but the result.
  bool can_follow(const Step& step, const Step& leader, std::span<const Step> kernel,
                  std::int64_t& partner_distance) const {
    const auto collides = [&](const Step& other) { return depends(step, other, leader.target()); };
    if (step.can_fail() || std::ranges::any_of(kernel, collides)) {
      return false;
    }
    const std::optional<Follower> follower = as_follower(step, leader);
    const std::int64_t distance = follower ? follower->partner_distance : 0;
    if (!follower || !target_.takes_in(leader, *follower) ||
        (distance != 0 && partner_distance != 0 && distance != partner_distance)) {
      return false;
    }
    partner_distance = std::max(partner_distance, distance);
    return true;
  }

  /// Sorts the steps up to the result's last reader into those that can go before the kernel, those
  /// that join it, and the rest. Gives the kernel's last step.
  Place join_followers(Place first, Place leader) {
    const Buffer& result = schedule_.buffers[leader->target()];
    if (!holds_floats(result) || result.count != leader->body.rows * leader->body.columns ||
        !leader->stores_densely()) {
      return leader;
    }
    auto end = leader + std::min(kReach, steps_.end() - leader);
    while (end != leader + 1 && !reads(end[-1], leader->target())) {
      --end;
    }

    const auto could_follow = [&](const Step& step) {
      std::int64_t distance = 0;
      return reads(step, leader->target()) && can_follow(step, *leader, {}, distance);
    };
    if (std::none_of(leader + 1, end, could_follow)) {
      return leader;
    }

    // Reordering moves it.
    const Step original = *leader;
    auto last = leader;
    std::int64_t partner_distance = 0;
    for (auto step = leader + 1; step != end; ++step) {
      const std::span kernel(first, last + 1);
      if (depends_on_any(*step, {last + 1, step})) {
        continue;
      }
      if (can_follow(*step, original, kernel, partner_distance)) {
        step->joins_previous = true;
        std::rotate(++last, step, step + 1);
      } else if (!step->anchor && !depends_on_any(*step, kernel)) {
        std::rotate(first++, step, step + 1);
        ++last;
      }
    }
    return last;
  }

  /// Of the kernel that has the step.
  [[nodiscard]] Place end_of_kernel(Place step) const {
    return std::ranges::find(step + 1, steps_.end(), false, &Step::joins_previous);
  }

  /// Trailers run side by side, so none may depend on another. Elementwise steps that lie in the
  /// way go before the kernel. Gives the GEMV's new place.
  Place join_trailers(Place gemv) {
    auto trailers = end_of_kernel(gemv);
    for (auto end = trailers;;) {
      const auto first = gemv->joins_previous ? gemv - 1 : gemv;
      const auto must_stay = [&](const Step& step) {
        return step.anchor || depends_on_any(step, {first, end});
      };
      const auto norm = std::find_if(end, steps_.end(), must_stay);
      if (norm == steps_.end() || !is_norm(*norm) || !reads(*norm, gemv->target())) {
        return gemv;
      }
      std::rotate(first, end, norm);
      gemv += norm - end;
      trailers += norm - end;
      end = end_of_kernel(norm);
      const auto must_wait = [&](const Step& step) {
        const bool is_next_gemv = step.anchor && step.joins_previous;
        return is_next_gemv || step.can_fail() || depends_on_any(step, {trailers, norm});
      };
      if (std::any_of(norm, end, must_wait) || !target_.takes_in_trailers({trailers, end})) {
        return gemv;
      }
      norm->joins_previous = true;
    }
  }

  const Schedule& schedule_;
  const Target& target_;
  Steps& steps_;
  /// For each buffer, how many steps read it, plus how many write it.
  std::vector<int> touches_;
};

}  // namespace

void join_steps(Schedule& schedule, const Target& target) {
  Joiner(schedule, target).run();
}

}  // namespace envoi::fusion
