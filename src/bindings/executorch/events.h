#pragma once

#include <executorch/runtime/core/event_tracer.h>

#include "envoi/profile.h"

namespace envoi::delegate {

/// Logs an event for each kernel, which the Inspector maps to the kernel's main node, and one that
/// takes no time for each of its other nodes.
void log_kernels(const Profile& profile, ::executorch::runtime::EventTracer& tracer);

}  // namespace envoi::delegate
