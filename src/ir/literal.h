#pragma once

#include <cstdint>

#include "ir/ops.h"

namespace envoi::ir {

/// The nearest value of a real `dtype`. An integer type wraps, and takes only whole doubles.
Literal make_literal(DType dtype, double value);
Literal make_integer_literal(DType dtype, std::int64_t value);

/// Exact for every float type.
double to_double(const Literal& literal);
/// For integers and bool. A uint64 wraps.
std::int64_t to_integer(const Literal& literal);

/// The value that leaves any other unchanged under Sum, Product, Minimum or Maximum.
Literal identity_of(Reduction kind, DType dtype);

}  // namespace envoi::ir
