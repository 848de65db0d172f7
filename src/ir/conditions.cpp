#include "ir/conditions.h"

#include <algorithm>

#include "ir/bounds.h"

namespace envoi::ir {

bool Conditions::assume_at_most(const Size& left, const Size& right) {
  if (left.evaluate(example_) > right.evaluate(example_)) {
    return false;
  }
  if (left.is_literal() && right.is_literal()) {
    return true;
  }
  const Size difference = right - left;
  if (settled_.insert(difference).second && !surely_at_most(0, difference)) {
    nonnegative_.push_back(difference);
  }
  return true;
}

bool Conditions::assume_equal(const Size& left, const Size& right) {
  if (left == right) {
    return true;
  }
  if (left.evaluate(example_) != right.evaluate(example_)) {
    return false;
  }
  if (const Size difference = right - left; std::ranges::count(zero_, difference) == 0) {
    zero_.push_back(difference);
  }
  return true;
}

std::int64_t Conditions::fix(const Size& size) {
  const std::int64_t value = size.evaluate(example_);
  assume_equal(size, value);
  return value;
}

bool Conditions::hold(const Bindings& bindings) const {
  const auto is_zero = [&](const Size& size) { return size.evaluate(bindings) == 0; };
  const auto is_negative = [&](const Size& size) { return size.evaluate(bindings) < 0; };
  try {
    return std::ranges::none_of(nonnegative_, is_negative) && std::ranges::all_of(zero_, is_zero);
  } catch (const GraphError&) {
    // A size overflows, or is divided by zero.
    return false;
  }
}

}  // namespace envoi::ir
