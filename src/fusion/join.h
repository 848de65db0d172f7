#pragma once

#include "fusion/target.h"

namespace envoi::fusion {

/// Joins each GEMV that the target names with the norm that makes its vector and with the
/// elementwise steps that go on from its result, such as a rotation, the write to a cache or a
/// gate. Such steps are far shorter than a kernel's launch.
void join_steps(Schedule& schedule, const Target& target);

}  // namespace envoi::fusion
