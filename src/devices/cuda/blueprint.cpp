#include "devices/cuda/blueprint.h"

#include <algorithm>
#include <functional>
#include <map>

#include "devices/cuda/arrange.h"
#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/generate/weights.h"
#include "devices/cuda/join.h"
#include "recipes/composites.h"
#include "recipes/fourier.h"

namespace envoi::cuda {
namespace {

using Steps = std::span<const fusion::Step>;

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

  [[nodiscard]] bool writes_in_parts(const ir::Node& node, bool /*is_stored*/) const override {
    return node.inputs.size() > 4;
  }

  [[nodiscard]] bool gathers_from_formulas() const override { return true; }
};

std::vector<Choices> one_after_another(std::vector<Launch> passes) {
  std::vector<Choices> tasks;
  tasks.reserve(passes.size());
  for (Launch& pass : passes) {
    tasks.push_back({std::move(pass)});
  }
  return tasks;
}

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
    case Route::Sort:
      return one_after_another(sort_kernels(context));
    case Route::Eliminate:
      return one_after_another(elimination_kernels(context));
    case Route::Distance:
      return {{distance_kernel(context)}};
    case Route::Window:
      return {window_kernels(context)};
    case Route::NarrowGroups:
      return {narrow_group_kernels(context)};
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
    case Route::Cublas:
    case Route::Cudnn:
    case Route::Cufft:
      break;
  }
  return {Choices{}};
}

/// The steps of one kernel or library call.
struct Joined {
  Steps steps;

  [[nodiscard]] bool has_norm() const { return steps.size() > 1 && steps[0].prologue; }
  [[nodiscard]] const fusion::Step& main() const { return steps[has_norm() ? 1 : 0]; }
};

std::vector<Joined> split_into_kernels(Steps steps) {
  std::vector<Joined> kernels;
  while (!steps.empty()) {
    const auto end = std::ranges::find(steps.subspan(1), false, &fusion::Step::joins_previous);
    kernels.push_back({{steps.begin(), end}});
    steps = {end, steps.end()};
  }
  return kernels;
}

/// Such a kernel's time is that of starting it. A larger one's loads would delay those before it.
bool gains_from_early_start(const fusion::Schedule& schedule, const Joined& kernel,
                            const Gpu& gpu) {
  return route_of(schedule, kernel.main()) == Route::Matvec && has_few_weights(kernel.main(), gpu);
}

std::int64_t last_shared_bytes(const std::vector<Task>& tasks) {
  return tasks.empty() || tasks.back().choices.empty() ? 0 : tasks.back().choices[0].shared_bytes;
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
  const ir::Graph expanded =
      recipes::symmetrize_spectra(recipes::expand_composites(graph, has_kernel));
  Blueprint blueprint{
      join_steps(arrange(fusion::make_schedule(expanded, CudaTarget(), reuses), weights))};
  const fusion::Schedule& schedule = blueprint.schedule;
  const std::vector<Joined> kernels = split_into_kernels(schedule.steps);
  for (auto kernel = kernels.begin(); kernel != kernels.end(); ++kernel) {
    const fusion::Step& step = kernel->main();
    const bool is_last = kernel + 1 == kernels.end();
    const StepContext context{
        .schedule = schedule,
        .step = step,
        .gpu = gpu,
        .max_choices = effort.choices,
        .previous = kernel == kernels.begin() ? Steps() : kernel[-1].steps,
        .previous_shared_bytes = last_shared_bytes(blueprint.tasks),
        .next_may_start_early = !is_last && gains_from_early_start(schedule, kernel[1], gpu),
        .norm = kernel->has_norm() ? kernel->steps.data() : nullptr,
        .followers = kernel->steps.subspan(kernel->has_norm() ? 2 : 1)};
    const Route route = route_of(schedule, step);
    const std::size_t position = &step - schedule.steps.data();
    for (Choices& choices : write_kernels(route, context)) {
      blueprint.tasks.push_back({position, route, summary(context), std::move(choices)});
    }
  }
  trim_choices(blueprint.tasks, effort);
  return blueprint;
}

}  // namespace envoi::cuda
