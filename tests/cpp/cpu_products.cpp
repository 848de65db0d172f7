// Matmul, convolution, pooling and attention against plain loops in double.

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu_support.h"

namespace envoi::cpu_test {
namespace {

using std::int64_t;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

ENVOI_CPU_SUITE(Products);

double tolerance_of(DType dtype) {
  return dtype == DType::Float32 ? 1e-5 : (dtype == DType::Float16 ? 1e-3 : 8e-3);
}

bool has_pairs(const std::string& instruction_set) {
  return instruction_set.find("bf16") != std::string::npos;
}

ir::Value clip(ir::Value x, double low, double high) {
  return ir::apply(ir::ElementOp::Clip, {x, ir::full_like(x, low), ir::full_like(x, high)});
}

TEST_P(Products, MatmulWithEachEpilogue) {
  // Ragged tiles, half panels, several blocks each way, and several slices of the depth.
  const int64_t shapes[][3] = {{1, 1, 1},
                               {1, 70, 100},
                               {7, 5, 8},
                               {13, 33, 24},
                               {4, 9, 41},
                               {300, 3, 17},
                               {5, 16, 300},
                               {11, 2400, 35},
                               {13, 6, 112},
                               // These fill the tiles of AMX, and leave some rows over.
                               {16, 32, 16},
                               {37, 64, 75},
                               {20, 1088, 33}};
  for (const auto [m, k, n] : shapes) {
    const Numbers a = random_numbers(m * k);
    const Numbers b = random_numbers(n * k);
    const Numbers bias = random_numbers(n);
    const Numbers residual = random_numbers(m * n);
    Numbers plain(m * n);
    Numbers clipped(m * n);
    Numbers curved(m * n);
    for (int64_t i = 0; i < m * n; ++i) {
      for (int64_t j = 0; j < k; ++j) {
        plain[i] += a[i / n * k + j] * b[i % n * k + j];
      }
      clipped[i] = std::clamp(plain[i] + bias[i % n] + residual[i], -1.0, 6.0);
      curved[i] = std::abs(plain[i] + bias[i % n]) * residual[i];
    }
    for (const DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
      for (const bool is_constant : {true, false}) {
        SCOPED_TRACE(ir::text(m, "x", k, "x", n, " ", dtype, " constant ", is_constant));
        clear();
        const ir::Value left = input(a, {m, k}, dtype);
        const ir::Value added = input(residual, {m, n}, dtype);
        const ir::Value right = is_constant ? constant(b, {n, k}, dtype) : input(b, {n, k}, dtype);
        const ir::Value y = ir::emit(ir::Matmul{}, {left, ir::permute(right, {1, 0})});
        EXPECT_TRUE(are_close(run(y), plain, tolerance_of(dtype)));
        const ir::Value biased = y + ir::broadcast(constant(bias, {n}, dtype), {m, n});
        EXPECT_TRUE(are_close(run(clip(biased + added, -1, 6)), clipped, tolerance_of(dtype)));
        EXPECT_TRUE(are_close(run(ir::apply(ir::ElementOp::Abs, {biased}) * added), curved,
                              tolerance_of(dtype)));
        EXPECT_EQ(std::ranges::count(kernels(), '\n'), 1) << kernels();
      }
    }
  }
}

TEST_P(Products, BatchedMatmulBroadcastsEitherSide) {
  const int64_t m = 5;
  const int64_t k = 7;
  const int64_t n = 19;
  const Numbers a = random_numbers(2 * m * k);
  const Numbers b = random_numbers(3 * k * n);
  Numbers expected(6 * m * n);
  for (int64_t i = 0; i < std::ssize(expected); ++i) {
    const int64_t batch = i / (m * n);
    for (int64_t j = 0; j < k; ++j) {
      expected[i] += a[(batch / 3 * m + i / n % m) * k + j] * b[(batch % 3 * k + j) * n + i % n];
    }
  }
  for (const bool is_constant : {true, false}) {
    clear();
    const ir::Value left = input(a, {2, 1, m, k});
    const ir::Value right = is_constant ? constant(b, {3, k, n}) : input(b, {3, k, n});
    const ir::Values operands = {ir::broadcast(left, {2, 3, m, k}),
                                 ir::broadcast(right, {2, 3, k, n})};
    EXPECT_TRUE(are_close(run(ir::emit(ir::Matmul{}, operands)), expected, 1e-6));
  }
}

TEST_P(Products, ClampKeepsNaN) {
  Numbers a(40, 1);
  a[0] = std::nan("");
  const ir::Value left = input(a, {2, 20});
  const Numbers y =
      run(clip(ir::emit(ir::Matmul{}, {left, constant(Numbers(700, 1), {20, 35})}), 0, 6));
  Numbers expected(70, 6);
  std::fill_n(expected.begin(), 35, std::nan(""));
  EXPECT_TRUE(are_close(y, expected));
}

struct Layer {
  int64_t height;
  int64_t width;
  int64_t channels;
  int64_t outputs;
  int64_t window;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t groups = 1;
  int64_t dilation = 1;
  int64_t input_dilation = 1;

  static constexpr int64_t kImages = 2;

  [[nodiscard]] int64_t size_after(int64_t size) const {
    return ((size - 1) * input_dilation + 2 * padding - (window - 1) * dilation) / stride + 1;
  }
  [[nodiscard]] int64_t pixels() const { return kImages * size_after(height) * size_after(width); }

  [[nodiscard]] ir::Convolution op() const {
    const ir::Shape sides(2, padding);
    return {{stride, stride},
            sides,
            sides,
            {dilation, dilation},
            {input_dilation, input_dilation},
            groups};
  }

  /// The input pixel under a tap of an output pixel, or -1.
  [[nodiscard]] int64_t source(int64_t pixel, int64_t tap) const {
    const int64_t line = pixel / size_after(width);
    const int64_t y = line % size_after(height) * stride + tap / window * dilation - padding;
    const int64_t x = pixel % size_after(width) * stride + tap % window * dilation - padding;
    const bool inside = y >= 0 && x >= 0 && y % input_dilation == 0 && x % input_dilation == 0 &&
                        y / input_dilation < height && x / input_dilation < width;
    const int64_t image = line / size_after(height);
    return inside ? (image * height + y / input_dilation) * width + x / input_dilation : -1;
  }

  [[nodiscard]] Numbers convolve(const Numbers& x, const Numbers& weights) const {
    const int64_t depth = channels / groups;
    Numbers y(pixels() * outputs);
    for (int64_t i = 0; i < std::ssize(y); ++i) {
      const int64_t first = i % outputs / (outputs / groups) * depth;
      for (int64_t tap = 0; tap < window * window; ++tap) {
        const int64_t pixel = source(i / outputs, tap);
        const double* from = x.data() + std::max<int64_t>(pixel, 0) * channels + first;
        const double* weight = &weights[(i % outputs * window * window + tap) * depth];
        for (int64_t c = 0; c < depth && pixel >= 0; ++c) {
          y[i] += from[c] * weight[c];
        }
      }
    }
    return y;
  }
};

TEST_P(Products, ConvolutionOfEachKind) {
  const Layer layers[] = {
      {9, 11, 3, 20, 7, 2, 3},         // Few channels, whose taps are joined.
      {6, 5, 40, 24, 1},               // Pointwise.
      {7, 7, 40, 9, 1, 2},             // Pointwise with a stride.
      {4, 3, 200, 18, 3, 1, 1},        // Several slices.
      {8, 9, 12, 18, 3, 1, 2, 3, 2},   // Groups, with dilation.
      {3, 4, 12, 6, 1, 1, 0, 2},       // Pointwise groups.
      {4, 5, 6, 5, 4, 1, 2, 1, 1, 2},  // Transposed.
      {9, 17, 44, 44, 3, 1, 1, 44},    // Depthwise.
      {9, 18, 32, 32, 3, 2, 1, 32},
      {6, 12, 3, 3, 5, 1, 4, 3, 2},
      {3, 4, 16, 16, 3, 1, 1, 16, 1, 2},
      {5, 23, 16, 16, 5, 1, 2, 16},  // Each window that has a kernel, with any padding.
      {6, 16, 53, 53, 5, 2, 0, 53},
      {3, 2, 24, 24, 7, 1, 9, 24},
      {8, 31, 80, 80, 7, 2, 3, 80},
      {4, 3, 300, 70, 3, 1, 1},  // Several slices of pairs.
      {5, 5, 32, 40, 3, 1, 1},
      {5, 6, 35, 17, 3, 1, 1},   // Channels that form no pairs.
      {5, 5, 4, 8, 3, 1, 1, 4},  // Two outputs for each channel.
  };
  for (const Layer& layer : layers) {
    const ir::Dims x_dims = {Layer::kImages, layer.height, layer.width, layer.channels};
    const ir::Dims w_dims = {layer.outputs, layer.window, layer.window,
                             layer.channels / layer.groups};
    const Numbers x = random_numbers(ir::product(x_dims));
    const Numbers w = random_numbers(ir::product(w_dims));
    const Numbers bias = random_numbers(layer.outputs);
    Numbers expected = layer.convolve(x, w);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      expected[i] = std::max(expected[i] + bias[i % layer.outputs], 0.0);
    }
    for (const DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
      for (const bool is_constant : {true, false}) {
        clear();
        const ir::Value image = input(x, x_dims, dtype);
        const ir::Value weight = is_constant ? constant(w, w_dims, dtype) : input(w, w_dims, dtype);
        ir::Value y = ir::emit(layer.op(), {image, weight});
        y = y + ir::broadcast(constant(bias, {layer.outputs}, dtype), y.shape());
        EXPECT_TRUE(are_close(run(clip(y, 0, kInfinity)), expected, tolerance_of(dtype)))
            << "layer " << &layer - layers << ": " << kernels();
      }
    }
  }
}

TEST_P(Products, WinogradKeepsItsDigitsAndDoesNotSpreadInfinities) {
  for (const Layer& layer : {Layer{15, 30, 16, 48, 3, 1, 1}, Layer{12, 13, 32, 16, 3}}) {
    const ir::Dims x_dims = {Layer::kImages, layer.height, layer.width, layer.channels};
    const ir::Dims w_dims = {layer.outputs, 3, 3, layer.channels};
    Numbers x = random_numbers(ir::product(x_dims));
    Numbers w = random_numbers(ir::product(w_dims));
    // A filter that adds up exactly would be summed directly, so each gets a tiny weight.
    for (std::size_t i = 0; i < w.size(); i += 9 * layer.channels) {
      w[i] = 0x1p-30;
    }
    const Numbers residual = random_numbers(layer.pixels() * layer.outputs);
    for (const double odd_one : {0.5, kInfinity}) {
      x[x.size() / 3] = odd_one;
      Numbers expected = layer.convolve(x, w);
      for (std::size_t i = 0; i < expected.size(); ++i) {
        expected[i] = std::max(expected[i] + residual[i], 0.0);
      }
      for (const DType dtype : {DType::Float32, DType::BFloat16}) {
        clear();
        const ir::Value image = input(x, x_dims, dtype);
        const ir::Value added = input(residual, {std::ssize(residual)}, dtype);
        const ir::Value y = ir::emit(layer.op(), {image, constant(w, w_dims, dtype)});
        const Numbers actual = run(clip(y + ir::reshape(added, y.shape()), 0, kInfinity));
        EXPECT_TRUE(are_close(actual, expected, tolerance_of(dtype)));
        const bool in_pairs = dtype == DType::BFloat16 && has_pairs(GetParam());
        EXPECT_NE(kernels().find(in_pairs ? "pairs" : "winograd"), std::string::npos) << kernels();
      }
    }
  }
}

TEST_P(Products, APipelineGivesWhatItsStepsGive) {
  const Layer expand{45, 40, 2, 80, 1};
  const Layer depthwise{45, 40, 80, 80, 3, 2, 1, 80};
  const Layer project{23, 20, 80, 3, 3, 1, 1};
  Numbers expected = random_numbers(expand.pixels() * 2);
  ir::Value y = input(expected, {Layer::kImages, 45, 40, 2});
  for (const Layer& layer : {expand, depthwise, project}) {
    const ir::Dims dims = {layer.outputs, layer.window, layer.window,
                           layer.channels / layer.groups};
    const Numbers w = random_numbers(ir::product(dims));
    expected = layer.convolve(expected, w);
    y = ir::emit(layer.op(), {y, constant(w, dims)});
  }
  EXPECT_TRUE(are_close(run(y), expected, 1e-5));
  EXPECT_NE(kernels().find("pipelined"), std::string::npos) << kernels();
}

TEST_P(Products, AHalfBetweenTwoProductsIsRounded) {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    clear();
    const ir::Value x = input({2048, 3}, {1, 2}, dtype);
    const ir::Value sums = ir::emit(ir::Matmul{}, {x, constant(Numbers(38, 1), {2, 19}, dtype)});
    const ir::Value first =
        ir::emit(ir::Matmul{}, {sums, constant(Numbers(19, 1), {19, 1}, dtype)});
    const double rounded = dtype == DType::Float16 ? 2052 : 2048;
    const ir::Value total = ir::cast(first - ir::full_like(first, 38912), DType::Float32);
    EXPECT_TRUE(are_close(run(total), {19 * rounded - 38912}));
  }
}

TEST_P(Products, ACastOfAProductRoundsBeforeTheResidual) {
  // Whole and ragged tiles, in one slice of the depth and in several.
  for (const int64_t k : {2, 2400}) {
    const int64_t n = 83;
    Numbers a(k);
    a.front() = 2048;
    a.back() = 3;
    clear();
    const ir::Value x = input(a, {1, k}, DType::BFloat16);
    const ir::Value residual = input(Numbers(n, -2047.5), {1, n});
    const ir::Value ones = constant(Numbers(k * n, 1), {k, n}, DType::BFloat16);
    const ir::Value y = ir::cast(ir::emit(ir::Matmul{}, {x, ones}), DType::Float32) + residual;
    EXPECT_TRUE(are_close(run(y), Numbers(n, 0.5)));
    EXPECT_EQ(kernels().find("pairs") != std::string::npos, has_pairs(GetParam()));
  }
}

TEST_P(Products, PoolingIgnoresPaddingAndKeepsNaN) {
  for (const Layer& layer : {Layer{9, 20, 21, 21, 3, 2, 1}, Layer{5, 6, 2, 2, 2, 1, 1, 1, 2}}) {
    const ir::Dims dims = {Layer::kImages, layer.height, layer.width, layer.channels};
    Numbers x = random_numbers(ir::product(dims));
    x[layer.channels * 7] = std::nan("");
    Numbers sums(layer.pixels() * layer.channels);
    Numbers maxima(sums.size(), -kInfinity);
    for (int64_t i = 0; i < std::ssize(sums); ++i) {
      for (int64_t tap = 0; tap < layer.window * layer.window; ++tap) {
        if (const int64_t pixel = layer.source(i / layer.channels, tap); pixel >= 0) {
          const double value = x[pixel * layer.channels + i % layer.channels];
          sums[i] += value;
          maxima[i] = std::isnan(value) ? value : std::max(maxima[i], value);
        }
      }
    }
    clear();
    const ir::Value image = input(x, dims);
    const ir::Shape padding(2, layer.padding);
    ir::Pool op{ir::Reduction::Sum,
                ir::Dims(2, layer.window),
                ir::Dims(2, layer.stride),
                padding,
                padding,
                ir::Dims(2, layer.dilation)};
    EXPECT_TRUE(are_close(run(ir::emit(op, {image})), sums));
    op.kind = ir::Reduction::Maximum;
    EXPECT_TRUE(are_close(run(ir::emit(op, {image})), maxima));
  }
}

struct Heads {
  int64_t queries;
  int64_t keys;
  bool causal;
  /// Int8 stands for no mask.
  DType mask;

  static constexpr int64_t kBatch = 2;
  static constexpr int64_t kHeads = 4;
  static constexpr int64_t kGroups = 2;
  static constexpr int64_t kDepth = 10;
  static constexpr int64_t kWidth = 19;
  static constexpr double kScale = 0.7;

  [[nodiscard]] Numbers attend(const Numbers& q, const Numbers& k, const Numbers& v,
                               const Numbers& addends) const {
    Numbers y(kBatch * queries * kHeads * kWidth);
    for (int64_t row = 0; row < kBatch * queries * kHeads; ++row) {
      const int64_t query = row / kHeads % queries;
      const int64_t seen = causal ? std::min(keys, query + 1) : keys;
      double total = 0;
      for (int64_t key = 0; key < seen; ++key) {
        const int64_t at = (row / kHeads / queries * keys + key) * kGroups + row % kHeads / 2;
        double score = 0;
        for (int64_t d = 0; d < kDepth; ++d) {
          score += q[row * kDepth + d] * k[at * kDepth + d];
        }
        const double weight = std::exp(score * kScale + addends[query * keys + key]);
        total += weight;
        for (int64_t e = 0; e < kWidth; ++e) {
          y[row * kWidth + e] += weight * v[at * kWidth + e];
        }
      }
      for (int64_t e = 0; e < kWidth && total > 0; ++e) {
        y[row * kWidth + e] /= total;
      }
    }
    return y;
  }
};

TEST_P(Products, AttentionWithEachMask) {
  for (const Heads& heads : {Heads{1, 37, false, DType::Int8}, Heads{80, 50, true, DType::Int8},
                             Heads{7, 21, true, DType::Bool}, Heads{9, 3, false, DType::Float32}}) {
    const ir::Dims q_dims = {Heads::kBatch, heads.queries, Heads::kHeads, Heads::kDepth};
    const ir::Dims k_dims = {Heads::kBatch, heads.keys, Heads::kGroups, Heads::kDepth};
    const ir::Dims v_dims = {Heads::kBatch, heads.keys, Heads::kGroups, Heads::kWidth};
    const Numbers q = random_numbers(ir::product(q_dims));
    const Numbers k = random_numbers(ir::product(k_dims));
    const Numbers v = random_numbers(ir::product(v_dims));
    Numbers mask = random_numbers(heads.queries * heads.keys);
    Numbers addends = heads.mask == DType::Int8 ? Numbers(mask.size()) : mask;
    for (std::size_t i = 0; i < mask.size() && heads.mask == DType::Bool; ++i) {
      mask[i] = i > 0 && mask[i] > -0.5 ? 1 : 0;
      addends[i] = std::log(mask[i]);
    }
    const Numbers expected = heads.attend(q, k, v, addends);
    for (const DType dtype : {DType::Float32, DType::BFloat16}) {
      clear();
      ir::Values operands = {input(q, q_dims, dtype), input(k, k_dims, dtype),
                             input(v, v_dims, dtype)};
      if (heads.mask != DType::Int8) {
        const DType mask_type = heads.mask == DType::Bool ? DType::Bool : dtype;
        operands.push_back(
            ir::broadcast(input(mask, {heads.queries, heads.keys}, mask_type),
                          {Heads::kBatch, Heads::kHeads, heads.queries, heads.keys}));
      }
      const ir::Value y = ir::emit(ir::Attention{Heads::kScale, heads.causal, true}, operands);
      EXPECT_TRUE(are_close(run(y), expected, tolerance_of(dtype))) << kernels();
    }
  }
}

}  // namespace
}  // namespace envoi::cpu_test
