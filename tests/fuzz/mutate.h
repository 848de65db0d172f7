#pragma once

#include "dice.h"
#include "ir/program.h"

namespace envoi::fuzz {

/// Changes one method, and converts operands where the change would break a later node. It may
/// graft in a node of `donor`. Throws GraphError if the change cannot be made to fit.
void mutate(ir::Program& program, const ir::Program& donor, Dice& dice);

}  // namespace envoi::fuzz
