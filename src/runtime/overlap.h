#pragma once

#include "runtime/array.h"

/// Whether elements share memory. The answers are exact, except that strides too tangled to decide
/// in about a millisecond count as overlapping.
namespace envoi::runtime {

bool overlap(const Array& left, const Array& right);
bool overlaps_itself(const Array& array);

}  // namespace envoi::runtime
