#pragma once

#include "devices/cuda/packed_weights.h"
#include "fusion/schedule.h"

namespace envoi::cuda {

/// Points products and lookups at the 16-bit copy of each float32 weight that has one.
void narrow_weights(fusion::Schedule& schedule, PackedWeights& weights);

}  // namespace envoi::cuda
