#include "fusion/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "fusion/memory.h"
#include "fusion/target.h"
#include "ir/value.h"
#include "passes/optimize.h"

namespace envoi::fusion {
namespace {

using ir::ElementOp;
using ir::Value;

class FusesEverything : public Target {
  [[nodiscard]] Epilogue epilogue(const ir::Graph&, const ir::Node&) const override {
    return Epilogue::Fused;
  }
  [[nodiscard]] bool reads(const ir::Graph&, const ir::Node&, std::size_t,
                           const View&) const override {
    return true;
  }
  [[nodiscard]] bool writes_in_parts(const ir::Node& node, bool /*is_stored*/) const override {
    return node.inputs.size() > 2;
  }
  [[nodiscard]] bool gathers_from_formulas() const override { return true; }
};

class ScheduleTest : public testing::Test {
 protected:
  Value input(const ir::Shape& shape, DType dtype = DType::Float32) {
    return emit(graph_, ir::Input{dtype, shape});
  }

  /// Planning never reads it.
  Value weight(const ir::Shape& shape) {
    const ir::Weight unread{{DType::Float32, shape}, nullptr};
    return emit(graph_, ir::Constant{std::make_shared<ir::Weight>(unread)});
  }

  Schedule schedule(const ir::Values& outputs, const std::vector<Reuse>& reuses = {}) {
    for (const Value output : outputs) {
      graph_.add_output(output.id());
    }
    return make_schedule(passes::optimize(graph_, nullptr), FusesEverything(), reuses);
  }

  static std::vector<std::string> summaries(const Schedule& schedule) {
    std::vector<std::string> lines(schedule.steps.size());
    std::ranges::transform(schedule.steps, lines.begin(), summary<ir::Size>);
    return lines;
  }

  ir::Graph graph_;
};

using Lines = std::vector<std::string>;

TEST_F(ScheduleTest, ViewsAndArithmeticAreOneKernel) {
  const Value x = input({6, 8});
  const Value sum = emit(ir::Roll{1, -5}, {emit(ir::Roll{0, 3}, {x})}) + slice(x, 1, 7, 8, -1);
  const Schedule fused =
      schedule({apply(ElementOp::Clip, {sum, full_like(x, 0), full_like(x, 6)})});
  ASSERT_EQ(summaries(fused), Lines{"map float32[6, 8] + add clip"});
  EXPECT_EQ(fused.steps[0].body.columns, 8);
}

TEST_F(ScheduleTest, AResidualJoinsTheProductRatherThanTheNorm) {
  const Value x = input({6, 8});
  const Value sum = emit(ir::Matmul{}, {x, weight({8, 8})}) + x;
  EXPECT_EQ(summaries(schedule({emit(ir::RmsNorm{}, {sum, weight({8})})})),
            (Lines{"matmul float32[6, 8] + add", "rms_norm float32[6, 8]"}));
}

TEST_F(ScheduleTest, OnlyTheRowsThatAreUsedAreComputed) {
  const Value x = input({2, 6, 8});
  const Value shared = emit(ir::Matmul{}, {x, weight({8, 8})});
  const Value sum = emit(ir::Matmul{}, {shared, weight({8, 8})}) + x;
  EXPECT_EQ(summaries(schedule({shared, slice(sum, 1, 5, 1)})),
            (Lines{"matmul float32[2, 6, 8]", "matmul float32[2, 1, 8] + add"}));
}

TEST_F(ScheduleTest, PermutesCancelAcrossMergedAxes) {
  const Value x = input({2, 3, 5, 4});
  const Value tokens = permute(reshape(permute(x, {0, 3, 1, 2}), {2, 4, 15}), {0, 2, 1});
  const Schedule fused = schedule({-tokens});
  ASSERT_EQ(summaries(fused), Lines{"map float32[2, 15, 4] + negate"});
  EXPECT_EQ(fused.steps[0].body.rows, 1);
}

TEST_F(ScheduleTest, ConvolutionsStayChannelsLastAndTakeTheirNorms) {
  const Value image = input({2, 4, 5, 5});
  const auto block = [&](Value x) {
    const ir::Convolution same{{1, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}};
    x = permute(emit(same, {permute(x, {0, 2, 3, 1}), weight({4, 3, 3, 4})}), {0, 3, 1, 2});
    const auto per_channel = [&] { return broadcast(weight({4, 1, 1}), x.shape()); };
    return apply(ElementOp::ScaleShift, {x, per_channel(), per_channel()});
  };
  const Value first = block(image);
  EXPECT_EQ(summaries(schedule({permute(block(first) + first, {0, 2, 3, 1})})),
            (Lines{"convolution float32[2, 5, 5, 4] + add",
                   "convolution float32[2, 5, 5, 4] + add add"}));
}

TEST_F(ScheduleTest, AnImageBecomesASequenceOfPatchesWithoutATranspose) {
  const Value image = permute(input({2, 3, 3, 8}), {0, 3, 1, 2});
  const Value patches = permute(reshape(image, {2, 8, 9}), {0, 2, 1});
  const Value sum = patches + emit(ir::Matmul{}, {patches, weight({8, 8})});
  EXPECT_EQ(summaries(schedule({sum})), Lines{"matmul float32[2, 9, 8] + add"});
}

TEST_F(ScheduleTest, ProjectionsOfOneValueAreOneMatmul) {
  const Value x = input({1, 5, 8});
  const auto heads = [&] {
    const Value product = emit(ir::Matmul{}, {x, permute(weight({8, 8}), {1, 0})});
    return reshape(product + broadcast(weight({8}), x.shape()), {1, 5, 2, 4});
  };
  EXPECT_EQ(summaries(schedule({emit(ir::Attention{}, {heads(), heads(), heads()})})),
            (Lines{"matmul float32[1, 5, 24] + add", "attention float32[1, 5, 2, 4]"}));
}

TEST_F(ScheduleTest, AWindowPartitionIsStoredByTheNormBeforeIt) {
  const Value x = input({4, 4, 8});
  const Value norm = emit(ir::RmsNorm{1e-5}, {x + x, weight({8})});
  const Value windows =
      permute(reshape(emit(ir::Roll{0, 1}, {norm}), {2, 2, 2, 2, 8}), {0, 2, 1, 3, 4});
  EXPECT_EQ(summaries(schedule({windows})), Lines{"rms_norm float32[4, 4, 8] of add"});
}

TEST_F(ScheduleTest, ACacheIsUpdatedInPlace) {
  const Value cache = input({16, 4});
  const Value row = input({1, 4});
  const Value position = input({1}, DType::Int64);
  const Schedule fused = schedule({emit(ir::Scatter{}, {cache, row, position})}, {{0, 0}});
  EXPECT_EQ(summaries(fused), Lines{"scatter float32[1, 4]"});
  EXPECT_EQ(fused.outputs, std::vector<BufferId>{0});
}

TEST_F(ScheduleTest, AStateThatDoesNotChangeIsNotCopied) {
  const Value state = input({16});
  const Schedule fused = schedule({state, state + state}, {{0, 0}});
  EXPECT_EQ(summaries(fused), Lines{"map float32[16] + add"});
  EXPECT_EQ(fused.outputs[0], 0);
}

TEST_F(ScheduleTest, AStateThatIsReadElsewhereIsNotOverwritten) {
  const Value state = input({16});
  const Schedule fused = schedule({emit(ir::Roll{0, 1}, {state}) + state}, {{0, 0}});
  EXPECT_EQ(fused.buffers[fused.outputs[0]].kind, Buffer::Kind::Output);
}

TEST_F(ScheduleTest, AChainNeedsTwoBuffersHoweverLongItIs) {
  Value x = input({16, 16});
  for (int layer = 0; layer < 9; ++layer) {
    x = emit(ir::Matmul{}, {x, weight({16, 16})});
  }
  Schedule fused = schedule({x});
  EXPECT_EQ(MemoryPlan(fused, 64).place().bytes, 2 * 1024);
  fused.steps[4].joins_previous = true;
  EXPECT_EQ(MemoryPlan(fused, 64).place().bytes, 3 * 1024);
}

}  // namespace
}  // namespace envoi::fusion
