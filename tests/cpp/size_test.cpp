#include "ir/size.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <random>

#include "ir/bounds.h"
#include "ir/division.h"

namespace envoi::ir {
namespace {

constexpr std::int64_t kHighest = std::numeric_limits<std::int64_t>::max();

/// A size beside the plain arithmetic that it stands for.
struct Formula {
  Size size;
  std::function<std::int64_t(const Bindings&)> exact;
};

std::int64_t floored(std::int64_t number, std::int64_t divisor) {
  return (number - (number % divisor + divisor) % divisor) / divisor;
}

Formula random_formula(std::mt19937& random, int depth) {
  if (depth == 0) {
    const Shape symbols = {Size::bounded_symbol(0, 1, kHighest), Size::bounded_symbol(1, 2, 9),
                           Size::bounded_symbol(2, -kHighest, -1), Size::symbol(3)};
    const auto id = random() % 6;
    const std::int64_t literal = static_cast<std::int64_t>(random() % 12) - 3;
    if (id >= symbols.size()) {
      return {literal, [=](const Bindings& /*at*/) { return literal; }};
    }
    return {symbols[id], [=](const Bindings& at) { return at[id].value_or(0); }};
  }
  const Formula left = random_formula(random, depth - 1);
  const Formula right = random_formula(random, static_cast<int>(random() % depth));
  const auto with = [&](auto combine) {
    return [=](const Bindings& at) { return combine(left.exact(at), right.exact(at)); };
  };
  using Number = std::int64_t;
  const Number divisor = std::array{2, 3, 4, 8, -2}[random() % 5];
  switch (random() % 8) {
    case 0:
      return {left.size + right.size, with(std::plus())};
    case 1:
      return {left.size - right.size, with(std::minus())};
    case 2:
      return {minimum(left.size, right.size),
              with([](Number a, Number b) { return std::min(a, b); })};
    case 3:
      return {maximum(left.size, right.size),
              with([](Number a, Number b) { return std::max(a, b); })};
    case 4:
      return {floor_divide(left.size, maximum(right.size, 1)),
              with([](Number a, Number b) { return floored(a, std::max<Number>(b, 1)); })};
    case 5:
      return {floor_divide(left.size, divisor),
              with([=](Number a, Number /*b*/) { return floored(a, divisor); })};
    default:
      return {left.size * right.size, with(std::multiplies())};
  }
}

Size stored_and_read(const Size& size) {
  if (size.kind() == Size::Kind::Literal || size.kind() == Size::Kind::Symbol) {
    return size;
  }
  const auto [left, right] = size.operands();
  return Size::combine(size.kind(), stored_and_read(left), stored_and_read(right));
}

TEST(Size, SimplifyingKeepsEveryValueAndProvesNothingFalse) {
  std::mt19937 random(1);
  int proofs = 0;
  for (int round = 0; round < 6000; ++round) {
    const Formula first = random_formula(random, 3);
    const Formula second = random_formula(random, round % 3);
    const Size read = stored_and_read(first.size);
    const Interval range = range_of(first.size);
    const bool is_at_most = surely_at_most(first.size, second.size);
    const Size common = common_factor(first.size, second.size);
    proofs += is_at_most ? 1 : 0;
    for (int trial = 0; trial < 12; ++trial) {
      const auto below = [&](std::uint32_t count) {
        return static_cast<std::int64_t>(random() % count);
      };
      const Bindings at = {1 + below(1 + trial), 2 + below(8), -1 - below(1 + trial), below(9) - 4};
      const std::int64_t expected = first.exact(at);
      ASSERT_EQ(first.size.evaluate(at), expected) << first.size;
      ASSERT_EQ(read.evaluate(at), expected) << first.size;
      ASSERT_TRUE(range.low <= expected && expected <= range.high) << first.size;
      ASSERT_TRUE(!is_at_most || expected <= second.exact(at)) << first.size << " " << second.size;
      if (common != 0) {
        const std::int64_t factor = common.evaluate(at);
        ASSERT_TRUE(factor > 0 && expected % factor == 0 && second.exact(at) % factor == 0)
            << common;
      }
    }
  }
  EXPECT_GT(proofs, 500);
}

TEST(Size, EqualSizesAreOneExpression) {
  const Size a = Size::bounded_symbol(0, 1, kHighest);
  const Size b = Size::bounded_symbol(1, 1, 512);
  const auto strided = [](const Size& size) { return floor_divide(size - 1, 2) + 1; };
  EXPECT_EQ((a + 1) * (b + 2), b * a + a * 2 + b + 2);
  EXPECT_EQ(floor_divide((a + 1) * b * 12, (a + 1) * 4), b * 3);
  EXPECT_EQ(strided(strided(a)), floor_divide(a + 3, 4));
  EXPECT_EQ(minimum(b, 512), b);
  EXPECT_EQ(floor_divide(a * b - 1, b), a - 1);
  EXPECT_TRUE(surely_at_most(strided(a) * strided(b), a * b));
  EXPECT_FALSE(surely_at_most(a, b));
}

}  // namespace
}  // namespace envoi::ir
