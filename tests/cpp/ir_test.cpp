#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "ir/literal.h"
#include "ir/value.h"
#include "passes/specialize.h"

namespace envoi::ir {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Size, DividesAsPythonDoes) {
  const Size n = Size::symbol(0);
  EXPECT_EQ(floor_divide(n, 4).evaluate({-7}), -2);
  EXPECT_EQ(modulo(n, 4).evaluate({-7}), 1);
  EXPECT_EQ(modulo(n, -4).evaluate({7}), -1);
  EXPECT_EQ(solve(n * 2 + 1, 9), 4);
}

TEST(Size, OverflowIsAnError) {
  const Size lowest = std::numeric_limits<std::int64_t>::min();
  EXPECT_THROW(lowest * 2, GraphError);
  EXPECT_THROW(floor_divide(lowest, -1), GraphError);
  EXPECT_THROW(floor_divide(1, 0), GraphError);
}

TEST(Literal, EveryHalfValueSurvivesADouble) {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    for (std::uint64_t bits = 0; bits <= 0xffff; ++bits) {
      const double value = to_double({dtype, bits});
      ASSERT_TRUE(std::isnan(value) || make_literal(dtype, value).bits == bits) << bits;
    }
  }
}

TEST(Literal, HalvesRoundToNearestEven) {
  EXPECT_EQ(make_literal(DType::Float16, 1).bits, 0x3c00);
  EXPECT_EQ(make_literal(DType::Float16, 2049).bits, 0x6800);
  EXPECT_EQ(make_literal(DType::Float16, 2051).bits, 0x6802);
  EXPECT_EQ(make_literal(DType::Float16, 65519).bits, 0x7bff);
  EXPECT_EQ(make_literal(DType::Float16, 65520).bits, 0x7c00);
  EXPECT_EQ(make_literal(DType::Float16, 0x1p-25).bits, 0);
  EXPECT_EQ(make_literal(DType::BFloat16, -1).bits, 0xbf80);
}

TEST(Graph, ARuleThatIsBrokenNamesTheOperator) {
  Graph graph;
  const Value x = emit(graph, Input{DType::Float32, {2, 3}});
  const auto refuses = [](const char* reason) {
    return ThrowsMessage<GraphError>(HasSubstr(reason));
  };
  EXPECT_THAT([&] { return x + reshape(x, {3, 2}); }, refuses("add: the shapes [2, 3] and [3, 2]"));
  EXPECT_THAT([&] { return ~x; }, refuses("invert: not defined for float32"));
  EXPECT_THAT([&] { return slice(x, 1, 1, 3, -1); }, refuses("slice: elements 1 to -1"));
  EXPECT_THAT([&] { return graph.add(Softmax{}, {99}); }, refuses("not an earlier node"));
}

TEST(Graph, ARuleThatSymbolsLeaveOpenIsCheckedOnSpecializing) {
  Graph graph;
  const Value x = emit(graph, Input{DType::Float32, {Size::symbol(0)}});
  graph.add_output(slice(x, 0, 2, 3).id());
  const auto with_length = [&](std::int64_t length) {
    return passes::specialize(graph, {length}, std::vector<passes::Layout>{{{length}}});
  };
  EXPECT_EQ(with_length(5)[0].type.count(), 5);
  EXPECT_THROW(with_length(4), GraphError);
}

}  // namespace
}  // namespace envoi::ir
