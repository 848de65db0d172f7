#pragma once

#include "devices/cpu/step.h"

namespace envoi::cpu {

/// Where a model both looks up rows of a weight and multiplies by it, as with a tied embedding, has
/// the lookups read the packed copy. The weight is then in memory once. `planner` is for
/// `schedule`.
void look_up_in_panels(bound::Schedule& schedule, Planner planner);

}  // namespace envoi::cpu
