#pragma once

#include "devices/cuda/packed_weights.h"
#include "fusion/schedule.h"

namespace envoi::cuda {

/// Gives each step its operands in a layout that its route reads, by packing constants and adding
/// steps that copy the rest. A library's step also loses its epilogue to a step of its own, and
/// touches no input or output, whose addresses could not be changed inside a CUDA graph.
fusion::Schedule arrange(fusion::Schedule schedule, PackedWeights& weights);

}  // namespace envoi::cuda
