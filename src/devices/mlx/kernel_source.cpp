#include "devices/mlx/kernel_source.h"

#include <mlx/backend/metal/metal.h>

#include "devices/mlx/operators.h"

namespace envoi::mlx_device {
namespace {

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

}  // namespace

bool can_compile_kernels() {
  return on_cuda() || (on_gpu() && mx::metal::is_available());
}

/// The dialect is part of the body, since that is where MLX looks for the names of Metal's indices.
mx::fast::CustomKernelFunction make_kernel(const std::string& name,
                                           const std::vector<std::string>& inputs,
                                           const char* body) {
  if (on_cuda()) {
    return mx::fast::cuda_kernel(name, inputs, {"result"}, std::string(kCudaDialect) + body);
  }
  return mx::fast::metal_kernel(name, inputs, {"result"}, std::string(kMetalDialect) + body);
}

}  // namespace envoi::mlx_device
