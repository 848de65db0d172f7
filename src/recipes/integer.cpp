#include "recipes/integer.h"

#include "ir/literal.h"
#include "recipes/formula.h"

namespace envoi::recipes::integer {
namespace {

int width(Value x) {
  return 8 * static_cast<int>(dtype_size(x.dtype()));
}

bool is_signed(Value x) {
  return ir::is_signed_integer(x.dtype());
}

/// Whether truncating the quotient rounded it up.
Value rounded_up(Value rest, Value divisor) {
  const Value zero = full_like(rest, 0);
  return not_equal(rest, zero) & ((rest ^ divisor) < zero);
}

Value is_valid_count(Value count) {
  const Value wrapped = cast(count, ir::unsigned_type(count.dtype()));
  return wrapped < full_like(wrapped, width(count));
}

std::optional<std::int64_t> known_value(Value x) {
  while (x.node().is<ir::Broadcast, ir::Reshape>()) {
    x = x.input(0);
  }
  const auto* literal = x.node().as<ir::Literal>();
  return literal == nullptr ? std::nullopt : std::optional(to_integer(*literal));
}

Value pow_by_known(Value base, std::int64_t exponent) {
  Value result = full_like(base, 1);
  for (; exponent > 0; exponent /= 2) {
    result = exponent % 2 == 1 ? result * base : result;
    base = base * base;
  }
  return result;
}

}  // namespace

Value trunc_divide(Value dividend, Value divisor) {
  if (known_value(divisor).value_or(0) > 0) {
    return apply(ElementOp::RawQuotient, {dividend, divisor});
  }
  // Select evaluates both arms, so the divisors that trap are replaced before dividing. Both of
  // them give their result when multiplied instead.
  const Value traps = is_signed(divisor) ? is(divisor, 0) | is(divisor, -1) : is(divisor, 0);
  const Value safe = select(traps, full_like(divisor, 1), divisor);
  return select(traps, dividend * divisor, apply(ElementOp::RawQuotient, {dividend, safe}));
}

Value fmod(Value dividend, Value divisor) {
  return select(is(divisor, 0), divisor, dividend - trunc_divide(dividend, divisor) * divisor);
}

Value floor_divide(Value dividend, Value divisor) {
  const Value quotient = trunc_divide(dividend, divisor);
  if (!is_signed(dividend)) {
    return quotient;
  }
  return quotient - cast(rounded_up(fmod(dividend, divisor), divisor), quotient.dtype());
}

Value remainder(Value dividend, Value divisor) {
  const Value rest = fmod(dividend, divisor);
  return is_signed(rest) ? select(rounded_up(rest, divisor), rest + divisor, rest) : rest;
}

Value shift_left(Value x, Value count) {
  const Value safe = count & full_like(count, width(x) - 1);
  return select(is_valid_count(count), apply(ElementOp::RawShiftLeft, {x, safe}), full_like(x, 0));
}

Value shift_right(Value x, Value count) {
  const Value valid = is_valid_count(count);
  const Value safe = select(valid, count, full_like(count, width(x) - 1));
  const Value shifted = apply(ElementOp::RawShiftRight, {x, safe});
  return is_signed(x) ? shifted : select(valid, shifted, full_like(x, 0));
}

Value pow(Value base, Value exponent) {
  if (const std::int64_t known = known_value(exponent).value_or(-1); known >= 0) {
    return pow_by_known(base, known);
  }
  const Value zero = full_like(base, 0);
  const Value one = full_like(base, 1);
  Value result = one;
  Value square = base;
  Value bits = exponent;
  for (int bit = 0; bit < width(base); ++bit) {
    result = select(equal(bits & one, one), result * square, result);
    square = square * square;
    bits = apply(ElementOp::RawShiftRight, {bits, one});
  }
  if (!is_signed(base)) {
    return result;
  }
  // The loop is right for 1 and -1 whatever the sign, since only the lowest bit matters to them.
  return select((zero <= exponent) | is(base, 1) | is(base, -1), result, zero);
}

}  // namespace envoi::recipes::integer
