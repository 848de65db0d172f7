#pragma once

#include <limits>

#include "ir/value.h"

/// Shorthand that lets a recipe read like its formula. A number takes the type of the value beside
/// it.
namespace envoi::recipes {

using ir::ElementOp;
using ir::Value;

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

inline Value operator+(Value x, double number) {
  return x + full_like(x, number);
}
inline Value operator-(Value x, double number) {
  return x - full_like(x, number);
}
inline Value operator-(double number, Value x) {
  return full_like(x, number) - x;
}
inline Value operator*(double number, Value x) {
  return full_like(x, number) * x;
}
inline Value operator<(Value x, double number) {
  return x < full_like(x, number);
}
inline Value operator>(Value x, double number) {
  return full_like(x, number) < x;
}
inline Value is(Value x, double number) {
  return equal(x, full_like(x, number));
}

inline Value select(Value condition, double if_true, Value if_false) {
  return select(condition, full_like(if_false, if_true), if_false);
}

inline Value widen(Value x) {
  return cast(x, ir::compute_type(x.dtype()));
}
inline Value abs(Value x) {
  return apply(ElementOp::Abs, {x});
}
inline Value sqrt(Value x) {
  return apply(ElementOp::Sqrt, {x});
}
inline Value exp(Value x) {
  return apply(ElementOp::Exp, {x});
}
inline Value log(Value x) {
  return apply(ElementOp::Log, {x});
}
inline Value log1p(Value x) {
  return apply(ElementOp::Log1p, {x});
}
inline Value sin(Value x) {
  return apply(ElementOp::Sin, {x});
}
inline Value cos(Value x) {
  return apply(ElementOp::Cos, {x});
}
inline Value atan2(Value y, Value x) {
  return apply(ElementOp::Atan2, {y, x});
}
inline Value larger(Value x, Value y) {
  return apply(ElementOp::Maximum, {x, y});
}
inline Value smaller(Value x, Value y) {
  return apply(ElementOp::Minimum, {x, y});
}

inline Value is_nan(Value x) {
  return not_equal(x, x);
}
inline Value is_infinite(Value x) {
  return is(abs(x), kInfinity);
}
inline Value is_finite(Value x) {
  return abs(x) < kInfinity;
}

}  // namespace envoi::recipes
