#pragma once

#include <string>

#include "ir/program.h"

namespace envoi::ir {

/// The operator and its attributes, such as "roll(axis=1, shift=-2)".
std::string to_string(const Op& op);
std::string to_string(const Graph& graph);
std::string to_string(const Program& program);

}  // namespace envoi::ir
