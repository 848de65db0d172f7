#pragma once

#include "devices/cuda/generate/tiling.h"

namespace envoi::cuda {

/// The rows are a literal.
double estimate_nanoseconds(const GemmSizes& sizes, const Tiling& tiling, const Gpu& gpu);

}  // namespace envoi::cuda
