#include "generation/affine.h"

#include <algorithm>
#include <cstdlib>

#include "ir/literal.h"

namespace envoi::generation {
namespace {

using ir::ElementOp;
using ir::Value;

/// These keep a hostile file from overflowing a sum, and from taking exponential time.
constexpr std::int64_t kLargest = std::int64_t{1} << 30;
constexpr int kMaxVisits = 512;

std::optional<Affine> combined(const Affine& left, const Affine& right, std::int64_t factor) {
  const Affine sum{left.constant + right.constant * factor, left.token + right.token * factor,
                   left.position + right.position * factor, left.index + right.index * factor};
  for (const std::int64_t coefficient : {sum.constant, sum.token, sum.position, sum.index}) {
    if (std::abs(coefficient) > kLargest) {
      return std::nullopt;
    }
  }
  return sum;
}

bool is_constant(const Affine& form) {
  return form == Affine{.constant = form.constant};
}

/// Whether the node has its first operand's elements in their order, or repeats its only one.
bool keeps_order(Value value) {
  if (!value.node().is<ir::Reshape, ir::Broadcast, ir::Check>()) {
    return false;
  }
  const std::int64_t count = value.input(0).node().type.count();
  return count == 1 || count == value.node().type.count();
}

class Reader {
 public:
  explicit Reader(std::optional<Branch> branch = std::nullopt) : branch_(branch) {}

  std::optional<Affine> sum(Value value) {
    const ir::Node& node = value.node();
    if (value.dtype() != DType::Int64 || ++visits_ > kMaxVisits) {
      return std::nullopt;
    }
    if (value.id() == kTokenInput || value.id() == kPositionInput) {
      return value.id() == kTokenInput ? Affine{.token = 1} : Affine{.position = 1};
    }
    if (const auto* literal = node.as<ir::Literal>()) {
      const std::int64_t number = to_integer(*literal);
      const bool is_small = -kLargest <= number && number <= kLargest;
      return is_small ? std::optional(Affine{.constant = number}) : std::nullopt;
    }
    if (node.is<ir::Iota>()) {
      return Affine{.index = node.type.count() == 1 ? 0 : 1};
    }
    if (keeps_order(value)) {
      return sum(value.input(0));
    }
    if (branch_ && branch_->select == value.id()) {
      return sum(value.input(branch_->operand));
    }
    if (node.is(ElementOp::Select) && is_never_true(value.input(0))) {
      return sum(value.input(2));
    }
    return node.is<ir::Elementwise>() && node.inputs.size() == 2 ? binary(value) : std::nullopt;
  }

  bool add_conditions(Value value, std::vector<Affine>& conditions) {
    const ir::Node& node = value.node();
    if (value.dtype() != DType::Bool || ++visits_ > kMaxVisits) {
      return false;
    }
    if (const auto* literal = node.as<ir::Literal>()) {
      return literal->bits != 0;
    }
    if (keeps_order(value)) {
      return add_conditions(value.input(0), conditions);
    }
    if (node.is(ElementOp::BitAnd)) {
      return add_conditions(value.input(0), conditions) &&
             add_conditions(value.input(1), conditions);
    }
    if (!node.is(ElementOp::Less) && !node.is(ElementOp::LessEqual)) {
      return false;
    }
    const std::optional<Affine> smaller = sum(value.input(0));
    const std::optional<Affine> larger = sum(value.input(1));
    std::optional<Affine> gap = smaller && larger ? combined(*larger, *smaller, -1) : std::nullopt;
    if (gap) {
      gap->constant -= node.is(ElementOp::Less) ? 1 : 0;
      conditions.push_back(*gap);
    }
    return gap.has_value();
  }

 private:
  /// As the test for a negative index is, since no token, position or index is negative.
  bool is_never_true(Value value) {
    std::vector<Affine> conditions;
    const auto is_negative = [](const Affine& gap) {
      return gap.constant < 0 && std::max({gap.token, gap.position, gap.index}) <= 0;
    };
    return add_conditions(value, conditions) && std::ranges::any_of(conditions, is_negative);
  }

  std::optional<Affine> binary(Value value) {
    const ir::Node& node = value.node();
    const std::optional<Affine> left = sum(value.input(0));
    const std::optional<Affine> right = sum(value.input(1));
    if (!left || !right) {
      return std::nullopt;
    }
    if (node.is(ElementOp::Add) || node.is(ElementOp::Subtract)) {
      return combined(*left, *right, node.is(ElementOp::Add) ? 1 : -1);
    }
    if (node.is(ElementOp::Multiply) && is_constant(*right)) {
      return combined({}, *left, right->constant);
    }
    if (node.is(ElementOp::Multiply) && is_constant(*left)) {
      return combined({}, *right, left->constant);
    }
    return std::nullopt;
  }

  std::optional<Branch> branch_;
  int visits_ = 0;
};

}  // namespace

std::optional<Affine> affine_form(Value value) {
  return Reader().sum(value);
}

std::optional<std::vector<Affine>> conditions_of(Value value, std::optional<Branch> branch) {
  std::vector<Affine> conditions;
  return Reader(branch).add_conditions(value, conditions) ? std::optional(conditions)
                                                          : std::nullopt;
}

}  // namespace envoi::generation
