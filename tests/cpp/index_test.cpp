#include "fusion/index.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <functional>
#include <limits>
#include <random>

#include "fusion/views.h"
#include "ir/value.h"

namespace envoi::fusion {
namespace {

using ir::Size;

/// The values of two symbols and of two loop variables.
struct Point {
  ir::Bindings sizes;
  std::array<std::int64_t, 2> variables;
};

/// Evaluates the atoms as they are, with no help from the simplifier.
template <class Number>
std::int64_t evaluate(const BasicIndex<Number>& index, const Point& point) {
  const auto number = [&](const Size& size) { return size.evaluate(point.sizes); };
  std::int64_t sum = number(index.constant());
  for (const BasicTerm<Number>& term : index.terms()) {
    const BasicAtom<Number>& atom = *term.atom;
    std::int64_t value = evaluate(atom.operand, point);
    if (atom.kind == AtomKind::Variable) {
      value = point.variables.at(atom.id);
    } else if (atom.kind == AtomKind::Clamp) {
      value = std::clamp(value, number(atom.min), number(atom.max));
    } else {
      EXPECT_GE(value, 0) << "C's division would round this the wrong way";
      value /= number(atom.divisor);
      value = atom.modulus == 0 ? value : value % number(atom.modulus);
    }
    sum += number(term.factor) * value;
  }
  return sum;
}

/// An index beside the plain arithmetic that it stands for. It is never negative.
struct Formula {
  Index index;
  std::function<std::int64_t(const Point&)> exact;
};

class RandomFormulas {
 public:
  /// They are positive.
  explicit RandomFormulas(std::vector<Size> numbers) : numbers_(std::move(numbers)) {}

  void expect_right(int rounds, int depth, const std::vector<ir::Bindings>& all_sizes) {
    for (int round = 0; round < rounds; ++round) {
      extents_ = {pick(), pick()};
      const Formula formula = make(depth);
      for (const ir::Bindings& sizes : all_sizes) {
        ASSERT_NO_FATAL_FAILURE(expect_right(formula, sizes)) << formula.index;
      }
    }
  }

 private:
  void expect_right(const Formula& formula, const ir::Bindings& sizes) const {
    const bound::Index bound = bound::bind(formula.index, sizes);
    const std::int64_t least = formula.index.min().evaluate(sizes);
    const std::int64_t most = formula.index.max().evaluate(sizes);
    const ir::Dims extents = ir::evaluate(extents_, sizes);
    const std::int64_t count = extents[0] * extents[1];
    for (std::int64_t flat = count - 1; flat >= 0; flat -= 1 + count / 32) {
      const Point point = {sizes, {flat / extents[1], flat % extents[1]}};
      const std::int64_t expected = formula.exact(point);
      ASSERT_EQ(evaluate(formula.index, point), expected);
      ASSERT_EQ(evaluate(bound, point), expected);
      ASSERT_LE(std::max(least, bound.min()), expected);
      ASSERT_GE(std::min(most, bound.max()), expected);
    }
  }

  Size pick() { return numbers_[random_() % numbers_.size()]; }

  Formula make(int depth) {
    if (depth == 0) {
      const int id = static_cast<int>(random_() % 2);
      return {variable(id, extents_[id]), [id](const Point& at) { return at.variables[id]; }};
    }
    const Formula inner = make(depth - 1);
    const Index& index = inner.index;
    const Size size = pick();
    // Gives `combine` the exact value and that of the size.
    const auto with = [exact = inner.exact](const Size& number, auto combine) {
      return [=](const Point& at) { return combine(exact(at), number.evaluate(at.sizes)); };
    };
    switch (random_() % 6) {
      case 0:
        return {divide(index, size), with(size, std::divides())};
      case 1:
        return {modulo(index, size), with(size, std::modulus())};
      case 2:
        return {clamp(index + -2, 0, size), with(size, [](std::int64_t x, std::int64_t high) {
                  return std::clamp<std::int64_t>(x - 2, 0, high);
                })};
      case 3:
        return {index * -1 + (index.max() + size),
                with(index.max() + size, [](std::int64_t x, std::int64_t top) { return top - x; })};
      default: {
        const Formula other = make(static_cast<int>(random_() % depth));
        const auto scaled = with(size, std::multiplies());
        return {index * size + other.index,
                [=](const Point& at) { return scaled(at) + other.exact(at); }};
      }
    }
  }

  std::vector<Size> numbers_;
  ir::Shape extents_;
  std::mt19937 random_{1};
};

TEST(Index, SimplifyingKeepsEveryValueAndItsBounds) {
  RandomFormulas({1, 2, 3, 4, 6, 7, 8, 12, 24}).expect_right(4000, 5, {{}});
}

TEST(Index, SoItDoesAtAnySizes) {
  const Size a = Size::bounded_symbol(0, 1, 1 << 20);
  const Size b = Size::bounded_symbol(1, 1, std::numeric_limits<std::int64_t>::max());
  const Size half = floor_divide(b + 1, 2);
  RandomFormulas(
      {1, 2, 4, 6, a, b, a * b, a * 4, a + 2, (a + 2) * b, half, half * a, minimum(a, 3)})
      .expect_right(1200, 4, {{1, 1}, {1, 4}, {2, 1}, {3, 3}, {5, 2}, {4, 9}});
}

TEST(Index, CoordinatesJoinAgain) {
  const Size n = Size::bounded_symbol(0, 1, 1000);
  for (const ir::Shape& dims : {ir::Shape{3, 1, 5, 7}, {n, 5, n + 1, floor_divide(n + 1, 2)}}) {
    const Index position = variable(0, product(dims));
    EXPECT_EQ(ravel(unravel(position, dims), dims), position);
  }
}

TEST(Index, HeadsOfAMergedProjectionAreStrides) {
  ir::Graph graph;
  const ir::Value merged = emit(graph, ir::Input{DType::Float32, {2, 5, 36}});
  const ir::Value key = slice(permute(reshape(merged, {2, 5, 3, 4, 3}), {2, 0, 3, 1, 4}), 0, 1, 1);
  const View view = strided_view(graph, key.id(), {2, 4, 5, 3}).value_or(View{});
  EXPECT_EQ(view.offset, 12);
  EXPECT_EQ(view.strides, (ir::Shape{180, 3, 36, 1}));
}

}  // namespace
}  // namespace envoi::fusion
