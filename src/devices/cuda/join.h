#pragma once

#include "fusion/schedule.h"

namespace envoi::cuda {

/// Joins each Matvec with the norm that makes its vector and with the elementwise steps that go on
/// from its result, such as a rotation, the write to a cache or a gate. Such steps are far shorter
/// than a kernel's launch.
fusion::Schedule join_steps(fusion::Schedule schedule);

}  // namespace envoi::cuda
