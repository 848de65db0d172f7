#pragma once

#include <unordered_set>
#include <utility>
#include <vector>

#include "ir/size.h"

namespace envoi::ir {

/// What a plan for a range of sizes relies on and cannot prove. A call that breaks one of these
/// gets another plan.
class Conditions {
 public:
  /// `example` has the values of the call for which the plan is made.
  explicit Conditions(Bindings example = {}) : example_(std::move(example)) {}

  [[nodiscard]] const Bindings& example() const { return example_; }

  /// Each tells whether it holds for the example, and if so requires it of every call.
  bool assume_at_most(const Size& left, const Size& right);
  bool assume_equal(const Size& left, const Size& right);
  /// The size's value in the example, which every call must then have.
  std::int64_t fix(const Size& size);

  [[nodiscard]] bool hold(const Bindings& bindings) const;

  /// The sizes that must not be negative, and those that must be zero.
  [[nodiscard]] const std::vector<Size>& nonnegative() const { return nonnegative_; }
  [[nodiscard]] const std::vector<Size>& zero() const { return zero_; }

 private:
  Bindings example_;
  std::vector<Size> nonnegative_;
  std::vector<Size> zero_;
  /// The differences that `assume_at_most` has found to hold, proved or not.
  std::unordered_set<Size, SizeHash> settled_;
};

}  // namespace envoi::ir
