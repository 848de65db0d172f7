#pragma once

#include <span>

#include "ir/value.h"

namespace envoi::recipes {

/// `parts` are the codes, the scales and maybe the zeros.
ir::Value dequantize(const ir::Dequantize& op, std::span<const ir::Value> parts);

}  // namespace envoi::recipes
