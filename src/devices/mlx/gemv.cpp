#include "devices/mlx/gemv.h"

#include <algorithm>
#include <bit>

#include "devices/mlx/kernel_source.h"
#include "devices/mlx/operators.h"

namespace envoi::mlx_device {
namespace {

constexpr int kLanes = 32;
constexpr int kWarps = 4;
/// What one warp computes: so many outputs, for at most so many rows.
constexpr int kOutputs = 4;
constexpr int kRowsOfWarp = 8;
/// Widening a half type first moves 10 bytes for each weight, and a pass of this kernel moves 2.
constexpr int kMostRowsToSpareExpanding = 4 * kRowsOfWarp;
/// Of a row and an expert. MLX's kernels would need the scales or the weights of all experts
/// converted.
constexpr int kMostPairs = 256;

// Places past the last row or output are read as the last one, and are not written. A code becomes
// a float by taking the exponent of 2^23, which is quicker than a conversion.
constexpr const char* kBody = R"(
  const int count = x_shape[0] * CHOICES;
  const int depth = x_shape[1];
  const int width = weights_shape[HAS_EXPERTS ? 1 : 0];
  const size_t first_line = HAS_EXPERTS ? size_t(experts[ROW_BLOCK]) * width : 0;
  const int lane = int(THREAD) % 32;
  const int first_output = int(THREAD) / 32 * OUTPUTS;
  const int first_row = int(ROW_BLOCK) * ROWS;
  const int runs = depth / 8;
  const int groups = depth / GROUP;

  float sums[ROWS][OUTPUTS];
  for (int row = 0; row < ROWS; ++row) {
    for (int output = 0; output < OUTPUTS; ++output) {
      sums[row][output] = 0.0f;
    }
  }
  #pragma unroll 4
  for (int run = lane; run < runs; run += 32) {
    float values[OUTPUTS][8];
    float factors[OUTPUTS];
    #pragma unroll
    for (int output = 0; output < OUTPUTS; ++output) {
      const int own = first_output + output < width ? first_output + output : width - 1;
      const size_t line = first_line + own;
      const size_t place = line * runs + run;
      unsigned int words[4] = {0u, 0u, 0u, 0u};
      if (BITS == 4) {
        words[0] = ((const GLOBAL unsigned int*)weights)[place];
      } else if (BITS == 8) {
        const uint2 loaded = ((const GLOBAL uint2*)weights)[place];
        words[0] = loaded.x;
        words[1] = loaded.y;
      } else {
        const uint4 loaded = ((const GLOBAL uint4*)weights)[place];
        words[0] = loaded.x;
        words[1] = loaded.y;
        words[2] = loaded.z;
        words[3] = loaded.w;
      }
      const size_t group = line * groups + run * 8 / GROUP;
      const float zero = HAS_ZEROS ? float(zeros[group]) : float(1 << (BITS - 1));
      factors[output] = BITS == 16 ? 1.0f : float(scales[group]);
      #pragma unroll
      for (int at = 0; at < 8; ++at) {
        const unsigned int code = (words[at * BITS / 32] >> (at * BITS % 32)) & ((1u << BITS) - 1u);
        if (BITS < 16) {
          values[output][at] = FLOAT_OF_BITS(code | 0x4b000000u) - (8388608.0f + zero);
        } else {
          values[output][at] = IS_BFLOAT ? FLOAT_OF_BITS(code << 16) : FLOAT_OF_HALF(code);
        }
      }
    }
    #pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      const int pair = first_row + row < count ? first_row + row : count - 1;
      const int start = pair / CHOICES * depth + run * 8;
      float inputs[8];
      #pragma unroll
      for (int at = 0; at < 8; ++at) {
        inputs[at] = float(x[start + at]);
      }
      #pragma unroll
      for (int output = 0; output < OUTPUTS; ++output) {
        float sum = 0.0f;
        #pragma unroll
        for (int at = 0; at < 8; ++at) {
          sum = fma(inputs[at], values[output][at], sum);
        }
        sums[row][output] = fma(sum, factors[output], sums[row][output]);
      }
    }
  }
  #pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    #pragma unroll
    for (int output = 0; output < OUTPUTS; ++output) {
      float sum = sums[row][output];
      for (int mask = 16; mask > 0; mask /= 2) {
        sum += FROM_LANE(sum, mask);
      }
      if (lane == 0 && first_row + row < count && first_output + output < width) {
        const size_t place = size_t(first_row + row) * width + first_output + output;
        result[place] = RESULT(HAS_ADDEND ? sum + float(addend[place]) : sum);
      }
    }
  }
)";

int divide_up(int count, int divisor) {
  return (count + divisor - 1) / divisor;
}

}  // namespace

bool has_gemv(std::int64_t rows, std::int64_t depth, std::int64_t bits, bool has_experts) {
  // Metal passes an array of fewer than 8 elements in another address space.
  const bool has_runs = depth % kGemvRun == 0 && depth * bits / 8 >= kGemvRun;
  const int most_rows = bits == 16 || on_cuda() ? kMostRowsToSpareExpanding : kRowsOfWarp;
  return can_compile_kernels() && has_runs && rows <= (has_experts ? kMostPairs : most_rows);
}

mx::array gemv(const GemvOperands& operands, mx::Dtype dtype) {
  static const mx::fast::CustomKernelFunction kernel =
      make_kernel("envoi_gemv", {"x", "weights", "scales", "zeros", "addend", "experts"}, kBody);
  const mx::array& weights = operands.weights;
  const int depth = operands.x.shape(-1);
  const int width = weights.shape(-2);
  const mx::array x = mx::reshape(operands.x, {-1, depth});
  const int choices = operands.experts ? operands.experts->shape(-1) : 1;
  const int rows_of_warp =
      operands.experts ? 1 : std::min<int>(std::bit_ceil<unsigned>(x.shape(0)), kRowsOfWarp);
  const KernelConstants constants = {
      {"ROWS", rows_of_warp},
      {"OUTPUTS", kOutputs},
      {"CHOICES", choices},
      {"BITS", operands.scales ? weights.shape(-1) * 8 / depth : 16},
      {"GROUP", operands.scales ? depth / operands.scales->shape(-1) : kGemvRun},
      {"IS_BFLOAT", weights.dtype() == mx::bfloat16},
      {"HAS_ZEROS", operands.zeros.has_value()},
      {"HAS_ADDEND", operands.addend.has_value()},
      {"HAS_EXPERTS", operands.experts.has_value()},
      {"RESULT", dtype}};
  const mx::array unused({0.0F});
  const mx::array experts = operands.experts ? flat_experts(*operands.experts, weights) : unused;
  const Arrays inputs = {x,
                         weights,
                         operands.scales.value_or(unused),
                         operands.zeros.value_or(unused),
                         operands.addend.value_or(unused),
                         experts};
  mx::Shape shape = operands.x.shape();
  if (operands.experts) {
    shape.insert(shape.end() - 1, choices);
  }
  shape.back() = width;
  const int threads = divide_up(width, kOutputs * kWarps) * kWarps * kLanes;
  return kernel(inputs, {shape}, {dtype},
                {threads, divide_up(x.shape(0) * choices, rows_of_warp), 1},
                {kWarps * kLanes, 1, 1}, constants, std::nullopt, false, {})[0];
}

}  // namespace envoi::mlx_device
