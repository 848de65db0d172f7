#include "devices/cuda/blueprint.h"

#include <algorithm>
#include <functional>
#include <map>

#include "devices/cuda/arrange.h"
#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/join.h"
#include "recipes/composites.h"

namespace envoi::cuda {
namespace {

/// Accepts every step, since `arrange` mends those that a route cannot run as they are.
class CudaTarget final : public fusion::Target {
 public:
  [[nodiscard]] bool fuses_epilogue(const ir::Graph& /*graph*/,
                                    const ir::Node& /*anchor*/) const override {
    return true;
  }

  [[nodiscard]] bool reads(const ir::Node& /*anchor*/, std::size_t /*position*/,
                           const fusion::View& /*view*/) const override {
    return true;
  }

  [[nodiscard]] std::size_t max_inlined_concat() const override { return 4; }
};

/// The choices for each of a step's tasks.
std::vector<Choices> write_kernels(Route route, const StepContext& context) {
  switch (route) {
    case Route::Pointwise:
      return {{pointwise_kernel(context)}};
    case Route::Normalize:
      return {{normalize_kernel(context)}};
    case Route::Reduce:
      return {{reduce_kernel(context)}};
    case Route::Scan:
      return {{scan_kernel(context)}};
    case Route::Sort: {
      std::vector<Choices> passes;
      for (Launch& pass : sort_kernels(context)) {
        passes.push_back({std::move(pass)});
      }
      return passes;
    }
    case Route::Window:
      return {window_kernels(context)};
    case Route::Product:
      return {product_kernels(context)};
    case Route::FloatProduct:
      return {{float_product_kernel(context)}};
    case Route::Matvec:
      return {{matvec_kernel(context)}};
    case Route::QueryAttention:
      return {{query_attention_kernel(context)}};
    case Route::HalfAttention:
      return {half_attention_kernels(context)};
    case Route::FloatAttention:
      return {{float_attention_kernel(context)}};
    default:
      return {Choices{}};
  }
}

std::span<const fusion::Step> first_kernel(std::span<const fusion::Step> steps) {
  const auto end = std::ranges::find(steps.subspan(1), false, &fusion::Step::joins_previous);
  return {steps.begin(), end};
}

std::string summary(const StepContext& context) {
  std::string line = fusion::summary(context.step);
  if (context.norm != nullptr) {
    line += ", after " + fusion::summary(*context.norm);
  }
  for (const fusion::Step& follower : context.followers) {
    line += ", then " + fusion::summary(follower);
  }
  return line;
}

/// Hands out further choices in rounds, first to the kernels that most tasks share.
void trim_choices(std::vector<Task>& tasks, const Effort& effort) {
  std::map<std::string_view, std::vector<Choices*>> by_source;
  for (Task& task : tasks) {
    if (!task.choices.empty()) {
      by_source[task.choices[0].source].push_back(&task.choices);
    }
  }
  std::vector<std::vector<Choices*>> groups;
  groups.reserve(by_source.size());
  for (auto& entry : by_source) {
    groups.push_back(std::move(entry.second));
  }
  std::ranges::stable_sort(groups, std::greater(), &std::vector<Choices*>::size);

  std::size_t kernels = groups.size();
  for (std::size_t kept = 1; kept < effort.choices; ++kept) {
    for (const std::vector<Choices*>& group : groups) {
      if (group[0]->size() > kept && ++kernels > effort.kernels) {
        for (Choices* choices : group) {
          choices->resize(std::min(kept, choices->size()));
        }
      }
    }
  }
}

}  // namespace

Blueprint make_blueprint(const ir::Graph& graph, std::span<const fusion::Reuse> reuses,
                         const Gpu& gpu, const Effort& effort, PackedWeights& weights) {
  const ir::Graph expanded = recipes::expand_composites(graph, has_kernel);
  Blueprint blueprint{
      join_steps(arrange(fusion::make_schedule(expanded, CudaTarget(), reuses), weights))};
  const fusion::Schedule& schedule = blueprint.schedule;
  std::span<const fusion::Step> previous;
  for (std::span rest = schedule.steps; !rest.empty(); rest = rest.subspan(previous.size())) {
    const std::span<const fusion::Step> steps = first_kernel(rest);
    const bool has_norm = steps.size() > 1 && steps[0].prologue;
    const fusion::Step& step = steps[has_norm ? 1 : 0];
    const StepContext context{.schedule = schedule,
                              .step = step,
                              .gpu = gpu,
                              .max_choices = effort.choices,
                              .previous = previous,
                              .norm = has_norm ? steps.data() : nullptr,
                              .followers = steps.subspan(has_norm ? 2 : 1)};
    const Route route = route_of(schedule, step);
    const std::size_t position = &step - schedule.steps.data();
    for (Choices& choices : write_kernels(route, context)) {
      blueprint.tasks.push_back({position, route, summary(context), std::move(choices)});
    }
    previous = steps;
  }
  trim_choices(blueprint.tasks, effort);
  return blueprint;
}

}  // namespace envoi::cuda
