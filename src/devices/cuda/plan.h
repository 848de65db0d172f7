#pragma once

#include <memory>

#include "devices/cuda/blueprint.h"
#include "devices/cuda/session.h"
#include "runtime/device.h"

namespace envoi::cuda {

/// Compiles a blueprint, places its memory and records it as one CUDA graph.
std::unique_ptr<runtime::Plan> make_plan(Session& session, const Blueprint& blueprint);

}  // namespace envoi::cuda
