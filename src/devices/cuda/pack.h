#pragma once

#include "devices/cuda/packed_weights.h"
#include "fusion/schedule.h"

namespace envoi::cuda {

/// Points each step at its weights in the layout that its route reads fastest.
void pack_weights(fusion::Schedule& schedule, PackedWeights& weights);

}  // namespace envoi::cuda
