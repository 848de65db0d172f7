#pragma once

#include <memory>

#include "devices/cuda/blueprint.h"
#include "devices/cuda/session.h"
#include "runtime/device.h"

namespace envoi::cuda {

/// Compiles and tunes a blueprint of literal sizes. It runs as a CUDA graph from the first call on.
std::unique_ptr<runtime::Plan> make_plan(Session& session, Blueprint blueprint);

/// Compiles every kernel of a blueprint of symbolic sizes. What it binds launches them one by one,
/// and as a CUDA graph once it has run a few times.
std::unique_ptr<runtime::RangePlan> make_range_plan(Session& session, Blueprint blueprint,
                                                    const ir::Bindings& example);

}  // namespace envoi::cuda
