#pragma once

#include "ir/value.h"

/// Integer operators that hardware leaves undefined for some operands, or lacks.
namespace envoi::recipes::integer {

using ir::Value;

Value trunc_divide(Value dividend, Value divisor);
Value floor_divide(Value dividend, Value divisor);
Value fmod(Value dividend, Value divisor);
Value remainder(Value dividend, Value divisor);
Value shift_left(Value x, Value count);
Value shift_right(Value x, Value count);
/// A negative exponent gives the exact power, truncated: 0 unless the base is 1 or -1.
Value pow(Value base, Value exponent);

}  // namespace envoi::recipes::integer
