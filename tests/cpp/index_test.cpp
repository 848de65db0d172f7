#include "fusion/index.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <functional>
#include <random>

#include "fusion/views.h"
#include "ir/value.h"

namespace envoi::fusion {
namespace {

using Point = std::array<std::int64_t, 2>;

/// Evaluates the atoms as they are, with no help from the simplifier.
std::int64_t evaluate(const Index& index, const Point& point) {
  std::int64_t sum = index.constant();
  for (const Term& term : index.terms()) {
    const Atom& atom = *term.atom;
    std::int64_t value = evaluate(atom.operand, point);
    if (atom.kind == Atom::Kind::Variable) {
      value = point.at(atom.id);
    } else if (atom.kind == Atom::Kind::Clamp) {
      value = std::clamp(value, atom.min, atom.max);
    } else {
      EXPECT_GE(value, 0) << "C's division would round this the wrong way";
      value /= atom.divisor;
      value = atom.modulus == 0 ? value : value % atom.modulus;
    }
    sum += term.factor * value;
  }
  return sum;
}

/// An index beside the plain arithmetic that it stands for. It is never negative.
struct Formula {
  Index index;
  std::function<std::int64_t(const Point&)> exact;
};

Formula random_formula(std::mt19937& random, const Point& extents, int depth) {
  constexpr std::array<std::int64_t, 9> kNumbers = {1, 2, 3, 4, 6, 7, 8, 12, 24};
  const std::int64_t number = kNumbers[random() % kNumbers.size()];
  if (depth == 0) {
    const int id = static_cast<int>(random() % 2);
    return {variable(id, extents[id]), [id](const Point& at) { return at[id]; }};
  }
  const auto [index, exact] = random_formula(random, extents, depth - 1);
  switch (random() % 6) {
    case 0:
      return {divide(index, number), [=](const Point& at) { return exact(at) / number; }};
    case 1:
      return {modulo(index, number), [=](const Point& at) { return exact(at) % number; }};
    case 2:
      return {clamp(index + -2, 0, number),
              [=](const Point& at) { return std::clamp<std::int64_t>(exact(at) - 2, 0, number); }};
    case 3: {
      const std::int64_t top = index.max() + number;
      return {index * -1 + top, [=](const Point& at) { return top - exact(at); }};
    }
    default: {
      const Formula other = random_formula(random, extents, static_cast<int>(random() % depth));
      return {index * number + other.index,
              [=](const Point& at) { return exact(at) * number + other.exact(at); }};
    }
  }
}

TEST(Index, SimplifyingKeepsEveryValueAndItsBounds) {
  std::mt19937 random(1);
  for (int round = 0; round < 4000; ++round) {
    const Point extents = {1 + static_cast<int>(random() % 8), 1 + static_cast<int>(random() % 24)};
    const Formula formula = random_formula(random, extents, 5);
    for (std::int64_t flat = 0; flat < extents[0] * extents[1]; ++flat) {
      const Point point = {flat / extents[1], flat % extents[1]};
      const std::int64_t expected = formula.exact(point);
      ASSERT_EQ(evaluate(formula.index, point), expected) << formula.index;
      ASSERT_LE(formula.index.min(), expected) << formula.index;
      ASSERT_GE(formula.index.max(), expected) << formula.index;
    }
  }
}

TEST(Index, CoordinatesJoinAgain) {
  const ir::Dims dims = {3, 1, 5, 7};
  const Index position = variable(0, 105);
  EXPECT_EQ(ravel(unravel(position, dims), dims), position);
}

TEST(Index, HeadsOfAMergedProjectionAreStrides) {
  ir::Graph graph;
  const ir::Value merged = emit(graph, ir::Input{DType::Float32, {2, 5, 36}});
  const ir::Value key = slice(permute(reshape(merged, {2, 5, 3, 4, 3}), {2, 0, 3, 1, 4}), 0, 1, 1);
  const View view = strided_view(graph, key.id(), {2, 4, 5, 3}).value_or(View{});
  EXPECT_EQ(view.offset, 12);
  EXPECT_EQ(view.strides, (ir::Dims{180, 3, 36, 1}));
}

}  // namespace
}  // namespace envoi::fusion
