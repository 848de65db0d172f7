#pragma once

#include <functional>

#include "ir/value.h"

namespace envoi::recipes {

using Multiply = std::function<ir::Value(ir::Value left, ir::Value right)>;

/// Blocked, right-looking Gaussian elimination, written out for a matrix of known sizes.
ir::Value eliminate(const ir::Eliminate& op, ir::Value x, const Multiply& multiply);

}  // namespace envoi::recipes
