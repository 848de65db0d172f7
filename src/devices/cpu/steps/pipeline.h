#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "devices/cpu/step.h"
#include "fusion/memory.h"

/// Steps that hand a large value from one to the next, such as a pointwise convolution and the
/// depthwise one after it, run together on a band of rows at a time. The value then stays in the
/// cache of one core, and never exists as a whole.
namespace envoi::cpu {

using StepRun = std::span<const bound::Step>;

/// Cuts the schedule into runs. Those of more than one step are pipelines.
std::vector<StepRun> find_runs(const bound::Schedule& schedule, const Planner& planner);

/// Leaves out the values inside pipelines, and keeps what a pipeline reads until it ends.
fusion::Arena plan_temporaries(const bound::Schedule& schedule, std::span<const StepRun> runs);

/// `parts` are the steps of `run`, planned with the same planner.
StepPtr plan_pipeline(StepRun run, std::vector<StepPtr> parts, Planner& planner);

}  // namespace envoi::cpu
