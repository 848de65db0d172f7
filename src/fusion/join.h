#pragma once

#include "fusion/target.h"

namespace envoi::fusion {

/// Where the target allows, joins a GEMV with the norm that makes its vector, and a product or a
/// norm with its followers: the elementwise steps that go on from its result, such as a rotation,
/// the write to a cache or a gate. A GEMV's kernel may end with trailers: norms of its result that
/// feed no other GEMV, such as those of each head. They run when all of that result is stored.
void join_steps(Schedule& schedule, const Target& target);

}  // namespace envoi::fusion
