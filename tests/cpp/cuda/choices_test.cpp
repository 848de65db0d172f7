#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <random>

#include "devices/cuda/plan.h"
#include "devices/cuda/system/compiler.h"
#include "ir/value.h"
#include "recipes/float8.h"
#include "runtime/drivers.h"

// A model runs only the fastest of a step's kernels, and which that is depends on the GPU. These
// tests run every one of them, beside the cpu device.
namespace envoi::cuda {
namespace {

using ir::Value;
using runtime::BufferPtr;

bool has_gpu() {
  try {
    find_gpu();
    return true;
  } catch (const DeviceError&) {
    return false;
  }
}

class ChoicesTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!has_gpu()) {
      GTEST_SKIP() << "there is no GPU";
    }
  }

  /// Random halves of either sign, from 0.125 to 1 in size.
  Value constant(const ir::Shape& shape) {
    const ir::Type type{DType::Float16, shape};
    const auto bits = std::make_shared<std::vector<std::uint16_t>>(type.count());
    for (std::uint16_t& element : *bits) {
      element = (random_() & 0x8000) | (0x3000 + random_() % 0xc00);
    }
    const auto read = [bits] { return ir::Bytes(bits, std::as_bytes(std::span(*bits)).data()); };
    return ir::emit(graph_, ir::Constant{std::make_shared<ir::Weight>(ir::Weight{type, read})});
  }

  /// A value that an earlier kernel computes.
  Value computed(const ir::Shape& shape) { return -constant(shape); }

  /// Random float32 numbers that fill their digits.
  Value single(const ir::Shape& shape) {
    const Value wide = ir::cast(constant(shape), DType::Float32);
    return wide * wide * wide;
  }

  Value bytes(const ir::Shape& shape, DType dtype) {
    return ir::cast(ir::bitcast(constant(shape), DType::Int16), dtype);
  }

  /// As an operand of an integer product.
  static Value widened(Value bytes) {
    const Value wide = ir::cast(bytes, DType::Int32);
    return bytes.dtype() == DType::UInt8 ? wide - ir::full_like(wide, 0) : wide;
  }

  /// With its depth innermost in memory, as a product wants its right operand.
  static Value transposed(Value x) { return ir::permute(x, {1, 0}); }

  Value float8_codes(const ir::Shape& shape) {
    return ir::apply(ir::ElementOp::ToE4M3, {ir::cast(constant(shape), DType::Float32)});
  }

  static Value decoded(Value codes) {
    return ir::cast(ir::apply(ir::ElementOp::FromE4M3, {codes}), DType::BFloat16);
  }

  void expect_every_choice_agrees(Value result, double tolerance = 4e-3) {
    graph_.add_output(ir::cast(result, DType::Float32).id());
    const auto cpu = runtime::open_device("cpu", {});
    const BufferPtr expected =
        cpu->plan(recipes::expand_float8_codes(graph_), {})->run({}, nullptr).at(0);

    const ContextScope scope(primary_context());
    ir::Conditions none;
    Session session(find_gpu());
    Blueprint blueprint =
        make_blueprint(graph_, {}, session.gpu, {.choices = 1000}, session.packed_weights, none);
    const Choices choices = blueprint.tasks.back().choices;
    ASSERT_GT(choices.size(), 1);
    std::vector<std::string_view> sources;
    for (const Launch& launch : choices) {
      sources.emplace_back(launch.source);
      variants_ += launch.variant + "\n";
    }
    compile(sources, session.gpu, session.cache);

    // Keeping the results means that no kernel finds an earlier one's in its buffer.
    std::vector<BufferPtr> results;
    for (const Launch& launch : choices) {
      blueprint.tasks.back().choices = {launch};
      results.push_back(make_plan(session, blueprint)->run({}, nullptr).at(0));
      EXPECT_LE(largest_error(*results.back(), *expected), tolerance) << launch.variant;
    }
  }

  [[nodiscard]] bool has_run(std::string_view variant) const {
    return variants_.find(variant) != std::string::npos;
  }

 private:
  /// Relative to the largest expected value.
  static double largest_error(const runtime::Buffer& on_gpu, const runtime::Buffer& expected) {
    std::vector<float> actual(expected.bytes() / sizeof(float));
    check(driver().cuMemcpyDtoHAsync(actual.data(), address_of(on_gpu.data()), expected.bytes(),
                                     nullptr),
          "copy a result");
    synchronize(nullptr);
    const auto* wanted = static_cast<const float*>(expected.data());
    float error = 0;
    float scale = 0;
    for (std::size_t i = 0; i < actual.size(); ++i) {
      error = std::isnan(actual[i]) ? INFINITY : std::max(error, std::abs(actual[i] - wanted[i]));
      scale = std::max(scale, std::abs(wanted[i]));
    }
    return error / scale;
  }

  ir::Graph graph_;
  std::mt19937 random_{1};
  std::string variants_;
};

TEST_F(ChoicesTest, MatmulWithRaggedEdgesAndEpilogue) {
  const Value product = ir::emit(ir::Matmul{}, {computed({197, 1960}), constant({1960, 296})});
  const Value bias = ir::broadcast(constant({296}), product.shape());
  expect_every_choice_agrees(product + bias + constant(product.shape()));
}

TEST_F(ChoicesTest, MatmulWhoseDepthClustersShare) {
  const Value product = ir::emit(ir::Matmul{}, {computed({197, 7640}), constant({7640, 296})});
  const Value bias = ir::broadcast(constant({296}), product.shape());
  expect_every_choice_agrees(product + bias + constant(product.shape()));
  EXPECT_EQ(has_run("streamed by 2, split 3"), find_gpu().has_wgmma());
}

TEST_F(ChoicesTest, ShallowMatmulOfSeveralTilesForEachBlock) {
  const Value product = ir::emit(ir::Matmul{}, {computed({120001, 40}), constant({40, 72})});
  const Value bias = ir::broadcast(constant({72}), product.shape());
  expect_every_choice_agrees(product + bias + constant(product.shape()));
  EXPECT_TRUE(has_run("shallow"));
}

TEST_F(ChoicesTest, ShallowConvolutionToThreeChannels) {
  const ir::Convolution op{{2, 1}, {1, 2}, {0, 3}, {1, 2}, {1, 1}};
  expect_every_choice_agrees(ir::emit(op, {computed({9, 58, 43, 24}), computed({3, 3, 2, 24})}));
  EXPECT_TRUE(has_run("shallow"));
}

TEST_F(ChoicesTest, ShallowConvolutionOfVolumes) {
  const ir::Convolution op{{1, 2, 1}, {1, 0, 2}, {2, 1, 1}, {2, 1, 1}, {1, 1, 1}};
  const Value result = ir::emit(op, {computed({3, 9, 14, 17, 5}), constant({14, 2, 3, 4, 5})});
  expect_every_choice_agrees(result + constant(result.shape()));
  EXPECT_TRUE(has_run("shallow"));
}

TEST_F(ChoicesTest, PaddedStridedConvolution) {
  const ir::Convolution op{{2, 1}, {1, 2}, {0, 2}, {1, 2}, {1, 1}};
  expect_every_choice_agrees(ir::emit(op, {computed({3, 17, 13, 40}), computed({70, 3, 3, 40})}));
}

TEST_F(ChoicesTest, MatmulOfSeveralTilesForEachBlock) {
  const Value product = ir::emit(ir::Matmul{}, {computed({30001, 200}), constant({200, 288})});
  const Value bias = ir::broadcast(constant({288}), product.shape());
  expect_every_choice_agrees(product + bias + constant(product.shape()));
}

TEST_F(ChoicesTest, ConvolutionOfWholeTilesOfChannels) {
  const ir::Convolution op{{2, 1}, {1, 2}, {0, 3}, {1, 2}, {1, 1}};
  expect_every_choice_agrees(ir::emit(op, {computed({9, 18, 13, 128}), constant({96, 3, 2, 128})}));
}

TEST_F(ChoicesTest, ConvolutionWithRaggedTapsAndStrips) {
  const ir::Convolution op{{1, 2}, {1, 0}, {1, 1}, {1, 1}, {1, 1}};
  const Value result = ir::emit(op, {computed({3, 18, 13, 88}), constant({168, 3, 2, 88})});
  expect_every_choice_agrees(result + constant(result.shape()));
}

TEST_F(ChoicesTest, ConvolutionOfSequences) {
  const ir::Convolution op{{2}, {3}, {1}, {2}, {1}};
  expect_every_choice_agrees(ir::emit(op, {computed({5, 701, 72}), constant({96, 3, 72})}));
  EXPECT_EQ(has_run("streamed"), find_gpu().has_wgmma());
}

TEST_F(ChoicesTest, ConvolutionOfThreeChannels) {
  const ir::Convolution op{{2, 2}, {3, 3}, {3, 3}, {1, 1}, {1, 1}};
  expect_every_choice_agrees(ir::emit(op, {computed({2, 38, 38, 3}), constant({64, 7, 7, 3})}));
  EXPECT_TRUE(has_run("shallow"));
}

TEST_F(ChoicesTest, ConvolutionOfNarrowGroups) {
  const ir::Convolution op{{2, 1}, {1, 1}, {0, 1}, {1, 1}, {1, 1}, 9};
  expect_every_choice_agrees(ir::emit(op, {computed({11, 57, 43, 36}), constant({72, 3, 3, 4})}));
}

TEST_F(ChoicesTest, ConvolutionOfWideGroups) {
  const ir::Convolution op{{1, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}, 3};
  const Value result = ir::emit(op, {computed({2, 13, 11, 168}), constant({108, 3, 3, 56})});
  expect_every_choice_agrees(result + ir::broadcast(constant({108}), result.shape()));
}

/// Without wgmma, a library multiplies float32.
class SplitChoicesTest : public ChoicesTest {
 protected:
  void SetUp() override {
    if (!has_gpu() || !find_gpu().has_wgmma()) {
      GTEST_SKIP() << "there is no GPU with wgmma";
    }
  }
};

TEST_F(SplitChoicesTest, Matmul) {
  const Value product =
      ir::emit(ir::Matmul{}, {single({397, 1000}), transposed(single({288, 1000}))});
  const Value residual = ir::cast(constant(product.shape()), DType::Float32);
  expect_every_choice_agrees(product + residual, 2e-6);
}

TEST_F(SplitChoicesTest, ConvolutionOfSeveralTilesForEachBlock) {
  const ir::Convolution op{{2, 1}, {1, 2}, {0, 3}, {1, 2}, {1, 1}};
  expect_every_choice_agrees(ir::emit(op, {single({9, 90, 53, 32}), single({96, 3, 2, 32})}), 2e-6);
}

TEST_F(ChoicesTest, MatmulOfIntegers) {
  const Value weights = widened(transposed(bytes({288, 1200}, DType::Int8)));
  expect_every_choice_agrees(
      ir::emit(ir::Matmul{}, {widened(bytes({397, 1200}, DType::UInt8)), weights}), 0);
}

TEST_F(ChoicesTest, ConvolutionOfIntegers) {
  const ir::Convolution op{{2, 1}, {1, 2}, {0, 3}, {1, 2}, {1, 1}};
  expect_every_choice_agrees(ir::emit(op, {widened(bytes({9, 18, 13, 128}, DType::UInt8)),
                                           widened(bytes({96, 3, 2, 128}, DType::Int8))}),
                             0);
}

TEST_F(ChoicesTest, MatmulOfFloat8InSeveralRuns) {
  if (!find_gpu().has_float8()) {
    GTEST_SKIP() << "the GPU has no FP8";
  }
  const Value weights = decoded(transposed(float8_codes({288, 2512})));
  expect_every_choice_agrees(ir::emit(ir::Matmul{}, {decoded(float8_codes({397, 2512})), weights}),
                             8e-3);
}

TEST_F(ChoicesTest, MaskedAttention) {
  const Value mask = ir::broadcast(constant({2, 1, 70, 328}), {2, 4, 70, 328});
  const ir::Values operands = {computed({2, 70, 4, 40}), computed({2, 328, 2, 40}),
                               computed({2, 328, 2, 72}), mask};
  expect_every_choice_agrees(ir::emit(ir::Attention{.scale = 0.5}, operands));
}

TEST_F(ChoicesTest, AttentionOfSeveralTilesForEachBlock) {
  const Value mask = ir::broadcast(constant({9, 1, 1, 450}), {9, 16, 300, 450});
  const ir::Values operands = {computed({9, 300, 16, 40}), computed({9, 450, 4, 40}),
                               computed({9, 450, 4, 40}), mask};
  expect_every_choice_agrees(ir::emit(ir::Attention{.scale = 0.5}, operands));
}

TEST_F(ChoicesTest, Float32Attention) {
  const auto operand = [&] { return ir::cast(computed({2, 197, 3, 40}), DType::Float32); };
  expect_every_choice_agrees(
      ir::emit(ir::Attention{.scale = 0.25}, {operand(), operand(), operand()}));
}

TEST_F(ChoicesTest, CausalAttention) {
  const ir::Shape shape = {1, 197, 3, 64};
  expect_every_choice_agrees(ir::emit(ir::Attention{.scale = 0.25, .causal = true},
                                      {computed(shape), computed(shape), computed(shape)}));
}

}  // namespace
}  // namespace envoi::cuda
