#pragma once

#include "devices/cpu/kernels.h"
#include "fusion/schedule.h"

namespace envoi::cpu {

/// Whether the step is a matmul or convolution whose kernel reads and writes bfloat16 itself.
bool reads_bfloat16(const bound::Step& step, const Kernels& kernels);

/// Keeps the half-type temporaries around other matmuls, convolutions and pools as float32, rounded
/// to the same values. Their kernels then use them directly, with no pass to convert them.
void widen_half_temporaries(bound::Schedule& schedule, const Kernels& kernels);

}  // namespace envoi::cpu
