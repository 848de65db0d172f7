#include "devices/mlx/gemv.h"

#include <mlx/backend/metal/metal.h>
#include <mlx/fast.h>

#include <algorithm>
#include <bit>

#include "devices/mlx/operators.h"

namespace envoi::mlx_device {
namespace {

constexpr int kLanes = 32;
constexpr int kWarps = 4;
/// What one warp computes: so many outputs, for at most so many rows.
constexpr int kOutputs = 4;
constexpr int kRowsOfWarp = 8;
/// Widening a half type first moves 10 bytes for each weight, and a pass of this kernel moves 2.
constexpr int kMostRowsOfHalves = 4 * kRowsOfWarp;

constexpr const char* kCudaDialect = R"(
#define GLOBAL
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)
#define ROW_BLOCK blockIdx.y
#define FLOAT_OF_BITS(bits) __uint_as_float(bits)
#define FLOAT_OF_HALF(bits) __half2float(__ushort_as_half((unsigned short)(bits)))
#define FROM_LANE(value, mask) __shfl_xor_sync(0xffffffffu, value, mask)
)";

constexpr const char* kMetalDialect = R"(
#define GLOBAL device
#define THREAD thread_position_in_grid.x
#define ROW_BLOCK thread_position_in_grid.y
#define FLOAT_OF_BITS(bits) as_type<float>(uint(bits))
#define FLOAT_OF_HALF(bits) float(as_type<half>(ushort(bits)))
#define FROM_LANE(value, mask) simd_shuffle_xor(value, ushort(mask))
)";

// Places past the last row or output are read as the last one, and are not written. A code becomes
// a float by taking the exponent of 2^23, which is quicker than a conversion.
constexpr const char* kBody = R"(
  const int count = x_shape[0];
  const int depth = x_shape[1];
  const int width = weights_shape[0];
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
      const size_t line = size_t(first_output + output < width ? first_output + output : width - 1);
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
      const int start = (first_row + row < count ? first_row + row : count - 1) * depth + run * 8;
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

/// The dialect is part of the body, since that is where MLX looks for the names of Metal's indices.
mx::fast::CustomKernelFunction make_kernel() {
  const std::vector<std::string> inputs = {"x", "weights", "scales", "zeros", "addend"};
  if (on_cuda()) {
    return mx::fast::cuda_kernel("envoi_gemv", inputs, {"result"},
                                 std::string(kCudaDialect) + kBody);
  }
  return mx::fast::metal_kernel("envoi_gemv", inputs, {"result"},
                                std::string(kMetalDialect) + kBody);
}

int divide_up(int count, int divisor) {
  return (count + divisor - 1) / divisor;
}

}  // namespace

bool has_gemv(std::int64_t rows, std::int64_t depth, std::int64_t bits) {
  // Metal passes an array of fewer than 8 elements in another address space.
  const bool has_runs = depth % kGemvRun == 0 && depth * bits / 8 >= kGemvRun;
  const bool has_compiler = on_cuda() || (on_gpu() && mx::metal::is_available());
  return has_compiler && has_runs && rows <= (bits == 16 ? kMostRowsOfHalves : kRowsOfWarp);
}

mx::array gemv(const GemvOperands& operands, mx::Dtype dtype) {
  static const mx::fast::CustomKernelFunction kernel = make_kernel();
  const mx::array& weights = operands.weights;
  const int depth = operands.x.shape(-1);
  const int width = weights.shape(0);
  const mx::array x = mx::reshape(operands.x, {-1, depth});
  const int rows_of_warp = std::min<int>(std::bit_ceil<unsigned>(x.shape(0)), kRowsOfWarp);
  const std::vector<std::pair<std::string, mx::fast::TemplateArg>> constants = {
      {"ROWS", rows_of_warp},
      {"OUTPUTS", kOutputs},
      {"BITS", operands.scales ? weights.shape(1) * 8 / depth : 16},
      {"GROUP", operands.scales ? depth / operands.scales->shape(1) : kGemvRun},
      {"IS_BFLOAT", weights.dtype() == mx::bfloat16},
      {"HAS_ZEROS", operands.zeros.has_value()},
      {"HAS_ADDEND", operands.addend.has_value()},
      {"RESULT", dtype}};
  const mx::array unused({0.0F});
  const Arrays inputs = {x, weights, operands.scales.value_or(unused),
                         operands.zeros.value_or(unused), operands.addend.value_or(unused)};
  mx::Shape shape = operands.x.shape();
  shape.back() = width;
  const int threads = divide_up(width, kOutputs * kWarps) * kWarps * kLanes;
  return kernel(inputs, {shape}, {dtype}, {threads, divide_up(x.shape(0), rows_of_warp), 1},
                {kWarps * kLanes, 1, 1}, constants, std::nullopt, false, {})[0];
}

}  // namespace envoi::mlx_device
