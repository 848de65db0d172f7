// Preloaded before libmlx, it makes the default device a GPU whose stream is one of MLX's CPU, and
// refuses float64 there as a real one does. The mlx device then builds the graphs of a GPU.

#include <mlx/primitives.h>
#include <mlx/stream.h>

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

namespace mlx::core {
namespace {

Stream gpu_stream() {
  thread_local const Stream stream = new_stream(Device::cpu);
  return stream;
}

}  // namespace

const Device& default_device() {
  static const Device device(Device::gpu);
  return device;
}

Stream default_stream(Device device) {
  thread_local const Stream cpu_stream = new_stream(Device::cpu);
  return device.type == Device::gpu ? gpu_stream() : cpu_stream;
}

std::optional<Stream> peek_default_stream(Device device) {
  return default_stream(device);
}

array::array(Shape shape, Dtype dtype, std::shared_ptr<Primitive> primitive,
             std::vector<array> inputs)
    : array_desc_(std::make_shared<ArrayDesc>(std::move(shape), dtype, std::move(primitive),
                                              std::move(inputs))) {
  const auto is_float64 = [](const array& x) { return x.dtype() == float64; };
  const bool is_on_gpu = has_primitive() && this->primitive().stream() == gpu_stream();
  if (is_on_gpu && (dtype == float64 || std::ranges::any_of(this->inputs(), is_float64))) {
    throw std::invalid_argument(std::string(this->primitive().name()) + " has float64 on the GPU");
  }
}

}  // namespace mlx::core
