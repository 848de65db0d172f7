#pragma once

#include "fusion/schedule.h"

namespace envoi::cpu {

/// Keeps the half-type temporaries around matmuls, convolutions and pools as float32, rounded to
/// the same values. Those kernels then read and write them directly, with no pass to convert them.
void widen_half_temporaries(bound::Schedule& schedule);

}  // namespace envoi::cpu
