#include "devices/cuda/generate/trailers.h"

#include <algorithm>
#include <vector>

#include "devices/cuda/generate/followers.h"

namespace envoi::cuda {
namespace {

/// A group takes about 20 registers with its operands, of the 128 that a thread has.
constexpr std::int64_t kMaxHeldGroups = 5;

/// A team holds a row, with `held` groups in each thread. The block's teams take rows in passes.
struct Trailer {
  explicit Trailer(std::span<const fusion::Step> steps)
      : norm(steps[0]), followers(steps.subspan(1)) {
    const std::int64_t groups = count_row_groups(norm, need_partners(followers, norm)).value();
    team = power_of_two(groups, 1, kGemvThreads);
    held = divide_up(groups, team);
    passes = divide_up(norm.body.rows.value(), kGemvThreads / team);
  }

  const fusion::Step& norm;
  std::span<const fusion::Step> followers;
  int team = 1;
  std::int64_t held = 1;
  std::int64_t passes = 1;
};

std::vector<Trailer> split_into_trailers(std::span<const fusion::Step> steps) {
  std::vector<Trailer> trailers;
  while (!steps.empty()) {
    const std::size_t count = 1 + followers_among(steps.subspan(1)).size();
    trailers.emplace_back(steps.first(count));
    steps = steps.subspan(count);
  }
  return trailers;
}

}  // namespace

bool fit_in_one_block(std::span<const fusion::Step> trailers) {
  const auto has_literal_sizes = [](const fusion::Step& step) {
    return step.body.rows.is_literal() && step.body.columns.is_literal();
  };
  if (!std::ranges::all_of(trailers, has_literal_sizes)) {
    return false;
  }
  std::int64_t groups = 0;
  for (const Trailer& trailer : split_into_trailers(trailers)) {
    groups += trailer.passes * trailer.held;
  }
  return groups <= kMaxHeldGroups;
}

void write_trailers(KernelWriter& writer, const StepContext& context) {
  writer.condition("HAS_TRAILERS", !context.trailers.empty());
  if (context.trailers.empty()) {
    return;
  }
  writer.scratch(0);
  writer.line("#include \"followers.cuh\"");
  std::string passes;
  int number = 0;
  for (const Trailer& trailer : split_into_trailers(context.trailers)) {
    const std::string name = ir::text("trailer", number++);
    const StepContext own{.schedule = context.schedule,
                          .step = trailer.norm,
                          .gpu = context.gpu,
                          .conditions = context.conditions,
                          .followers = trailer.followers};
    writer.line("#undef FOLLOWERS\n#undef kEpsilon\nnamespace ", name, " {");
    write_normalized_row(writer, own, trailer.team, trailer.held);
    writer.line("#include \"normalized_row.cuh\"\n}");
    for (std::int64_t pass = 0; pass < trailer.passes; ++pass) {
      passes += ir::text(passes.empty() ? "" : ", ", "Pass<", name, "::NormalizedRow, ", pass, ">");
    }
  }
  writer.line("#define TRAILERS ", passes);
}

}  // namespace envoi::cuda
