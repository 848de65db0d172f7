#pragma once

#include <span>

#include "devices/cuda/generate/kernels.h"

/// Trailers are norms, each with its followers, that the last block of a GEMV runs.
namespace envoi::cuda {

/// Whether a block can hold all of their rows in its registers.
bool fit_in_one_block(std::span<const fusion::Step> trailers);

/// Defines what kernels/trailers.cuh expects. It must come after all other definitions.
void write_trailers(KernelWriter& writer, const StepContext& context);

}  // namespace envoi::cuda
