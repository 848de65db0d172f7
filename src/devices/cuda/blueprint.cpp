#include "devices/cuda/blueprint.h"

#include <algorithm>
#include <functional>
#include <map>

#include "devices/cuda/generate/group_norm.h"
#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/generate/weights.h"
#include "devices/cuda/narrow.h"
#include "devices/cuda/pack.h"
#include "devices/cuda/target.h"

namespace envoi::cuda {
namespace {

using Steps = std::span<const fusion::Step>;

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
      return {normalize_kernels(context)};
    case Route::GroupNorm:
      return one_after_another(group_norm_kernels(context));
    case Route::Reduce:
      return {reduce_kernels(context)};
    case Route::Scan:
      return {{scan_kernel(context)}};
    case Route::Sort:
      return sort_kernels(context);
    case Route::Eliminate:
      return one_after_another(elimination_kernels(context));
    case Route::Distance:
      return {{distance_kernel(context)}};
    case Route::Window:
      return {window_kernels(context)};
    case Route::NarrowGroups:
      return {narrow_group_kernels(context)};
    case Route::Gemm:
      return {gemm_kernels(context)};
    case Route::FloatGemm:
      return {float_gemm_kernels(context)};
    case Route::MixedGemm:
      return {mixed_gemm_kernels(context)};
    case Route::ExpertGemm:
      return {{expert_sort_kernel(context)}, expert_gemm_kernels(context)};
    case Route::ExpertFloatGemm:
      return {{expert_sort_kernel(context)}, float_gemm_kernels(context)};
    case Route::Recurrence:
      return one_after_another(recurrence_kernels(context));
    case Route::Gemv:
    case Route::ExpertGemv:
      return {{gemv_kernel(context)}};
    case Route::FewRows:
      return {{few_rows_kernel(context)}};
    case Route::QueryAttention:
      return {query_attention_kernels(context)};
    case Route::TiledAttention:
      return {tiled_attention_kernels(context)};
    case Route::FloatAttention:
      return {{float_attention_kernel(context)}};
    case Route::PagedAttention:
      return paged_attention_kernels(context);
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

  [[nodiscard]] bool has_norm() const {
    return steps.size() > 1 && steps[1].anchor && route_of(steps[0]) == Route::Normalize;
  }
  [[nodiscard]] const fusion::Step& main() const { return steps[has_norm() ? 1 : 0]; }
  [[nodiscard]] Steps after_main() const { return steps.subspan(has_norm() ? 2 : 1); }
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
/// Behind a norm, whose loads are few, a product of few rows starts as if the norm were its own.
/// One token's attention needs a head start, to look up its pages and prefetch them.
bool gains_from_early_start(const Joined& kernel, const Joined& before, const Gpu& gpu) {
  const Route route = route_of(kernel.main());
  if (route == Route::PagedAttention) {
    return route_of(before.main()) == Route::Gemv;
  }
  if (route == Route::FewRows && route_of(before.main()) == Route::Normalize) {
    return true;
  }
  return (route == Route::Gemv || route == Route::FewRows) && has_few_weights(kernel.main(), gpu);
}

/// Of the last kernel but a norm, which has none and may let the next start beside that one.
std::int64_t last_shared_bytes(const Blueprint& blueprint) {
  std::span tasks(blueprint.tasks);
  if (!tasks.empty() && blueprint.route(tasks.back()) == Route::Normalize) {
    tasks = tasks.first(tasks.size() - 1);
  }
  return tasks.empty() || tasks.back().choices.empty() ? 0 : tasks.back().choices[0].shared_bytes;
}

/// Hands out further choices in rounds, first to the kernels that most tasks share.
void trim_choices(std::vector<Task>& tasks, const Effort& effort) {
  std::map<std::string_view, std::vector<Choices*>> by_source;
  for (Task& task : tasks) {
    if (!task.choices.empty()) {
      task.choices.resize(std::min(task.choices.size(), effort.choices));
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
      if (group[0]->size() <= kept) {
        continue;
      }
      const bool is_owed = kept == 1 && group[0]->front().cost;
      if (++kernels > effort.kernels && !is_owed) {
        for (Choices* choices : group) {
          choices->resize(std::min(kept, choices->size()));
        }
      }
    }
  }
}

}  // namespace

Blueprint make_blueprint(const ir::Graph& graph, std::span<const fusion::Reuse> reuses,
                         const Gpu& gpu, const Effort& effort, PackedWeights& weights,
                         ir::Conditions& conditions) {
  Blueprint blueprint{make_schedule(graph, reuses, gpu, weights, conditions)};
  narrow_weights(blueprint.schedule, weights);
  pack_weights(blueprint.schedule, weights);
  const fusion::Schedule& schedule = blueprint.schedule;
  const std::vector<Joined> kernels = split_into_kernels(schedule.steps);
  for (auto kernel = kernels.begin(); kernel != kernels.end(); ++kernel) {
    const fusion::Step& step = kernel->main();
    const bool is_last = kernel + 1 == kernels.end();
    const Steps after = kernel->after_main();
    const StepContext context{
        .schedule = schedule,
        .step = step,
        .gpu = gpu,
        .conditions = conditions,
        .max_choices = effort.choices,
        .previous = kernel == kernels.begin() ? Steps() : kernel[-1].steps,
        .previous_shared_bytes = last_shared_bytes(blueprint),
        .next_may_start_early = !is_last && gains_from_early_start(kernel[1], *kernel, gpu),
        .norm = kernel->has_norm() ? kernel->steps.data() : nullptr,
        .followers = followers_among(after),
        .trailers = after.subspan(followers_among(after).size())};
    const std::size_t position = &step - schedule.steps.data();
    for (Choices& choices : write_kernels(route_of(step), context)) {
      if (choices.empty() && !is_library(route_of(step))) {
        throw UnsupportedError(ir::text("No kernel fits this GPU for ", fusion::summary(step)));
      }
      blueprint.tasks.push_back({position, kernel->has_norm(), after.size(), std::move(choices)});
    }
  }
  trim_choices(blueprint.tasks, effort);
  return blueprint;
}

std::string Blueprint::summary(const Task& task, const ir::Bindings& bindings) const {
  const auto summary_of = [&](std::size_t position) {
    return fusion::summary(bound::bind(schedule.steps[position], bindings));
  };
  std::string line = summary_of(task.step);
  if (task.has_norm) {
    line += ", after " + summary_of(task.step - 1);
  }
  for (std::size_t follower = 1; follower <= task.followers; ++follower) {
    line += ", then " + summary_of(task.step + follower);
  }
  return line;
}

ir::Origins Blueprint::origins(const Task& task) const {
  ir::Origins all = schedule.steps[task.step].origins;
  const std::size_t first = task.step - (task.has_norm ? 1 : 0);
  for (std::size_t step = first; step <= task.step + task.followers; ++step) {
    ir::append_origins(all, schedule.steps[step].origins);
  }
  return all;
}

}  // namespace envoi::cuda
