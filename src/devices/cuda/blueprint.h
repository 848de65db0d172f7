#pragma once

#include <cstddef>
#include <limits>
#include <span>
#include <string>
#include <vector>

#include "devices/cuda/generate/launch.h"
#include "devices/cuda/gpu.h"
#include "devices/cuda/packed_weights.h"
#include "devices/cuda/route.h"
#include "fusion/schedule.h"

namespace envoi::cuda {

/// A kernel or library call. Most steps are one task.
struct Task {
  /// Of joined steps, the one that has the route.
  std::size_t step = 0;
  /// The steps that are joined to it: the one before, and so many after.
  bool has_norm = false;
  std::size_t followers = 0;
  /// Empty for a library.
  Choices choices;
};

/// All of a plan that can be made without a GPU.
struct Blueprint {
  fusion::Schedule schedule;
  std::vector<Task> tasks;

  [[nodiscard]] Route route(const Task& task) const { return route_of(schedule.steps[task.step]); }
  [[nodiscard]] std::string summary(const Task& task, const ir::Bindings& bindings) const;
  [[nodiscard]] ir::Origins origins(const Task& task) const;
};

/// Limits on the choices that are worth compiling.
struct Effort {
  /// For one task.
  std::size_t choices = 1;
  /// For the whole plan. Every task has its first choice regardless, and its second if that is for
  /// other sizes.
  std::size_t kernels = std::numeric_limits<std::size_t>::max();
};

/// If a task's choices have costs, each call takes the cheapest. Otherwise trials decide once.
Blueprint make_blueprint(const ir::Graph& graph, std::span<const fusion::Reuse> reuses,
                         const Gpu& gpu, const Effort& effort, PackedWeights& weights,
                         ir::Conditions& conditions);

}  // namespace envoi::cuda
