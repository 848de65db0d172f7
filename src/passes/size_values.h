#pragma once

#include <optional>

#include "ir/value.h"

namespace envoi::passes {

/// The size that every element of an int64 or bool value equals, if it is a size or is made of
/// sizes by comparisons and logic. True is 1.
std::optional<ir::Size> as_size(ir::Value value);

}  // namespace envoi::passes
