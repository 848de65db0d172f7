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
  Route route = Route::Pointwise;
  std::string summary;
  /// Empty for a library.
  Choices choices;
};

/// All of a plan that can be made without a GPU.
struct Blueprint {
  fusion::Schedule schedule;
  std::vector<Task> tasks;
};

/// Limits on the choices that are worth compiling.
struct Effort {
  /// For one task.
  std::size_t choices = 1;
  /// For the whole plan. Every task has its first choice regardless.
  std::size_t kernels = std::numeric_limits<std::size_t>::max();
};

Blueprint make_blueprint(const ir::Graph& graph, std::span<const fusion::Reuse> reuses,
                         const Gpu& gpu, const Effort& effort, PackedWeights& weights);

}  // namespace envoi::cuda
