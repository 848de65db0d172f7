#pragma once

#include <span>

#include "devices/cuda/gpu.h"
#include "devices/cuda/packed_weights.h"
#include "fusion/schedule.h"
#include "ir/conditions.h"
#include "passes/optimize.h"

namespace envoi::cuda {

ir::Graph optimize(const ir::Graph& graph, const passes::Evaluator& evaluate);

/// Expands the composites that have no route, and gives each step operands that its route reads.
/// Weights are still to be narrowed and packed.
fusion::Schedule make_schedule(const ir::Graph& graph, std::span<const fusion::Reuse> reuses,
                               const Gpu& gpu, PackedWeights& weights, ir::Conditions& conditions);

}  // namespace envoi::cuda
