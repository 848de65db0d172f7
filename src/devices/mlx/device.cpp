#include "runtime/device.h"

#include <mlx/device.h>
#include <mlx/memory.h>
#include <mlx/version.h>

#include <cstring>

#include "devices/mlx/operators.h"
#include "devices/mlx/plan.h"

namespace envoi::mlx_device {
namespace {

/// MLX keeps it for arrays of the same size, up to about all that the machine has.
void return_freed_memory() {
  if (is_original_process()) {
    mx::clear_cache();
  }
}

class Device final : public runtime::Device {
 public:
  ~Device() override {
    weights_ = nullptr;
    return_freed_memory();
  }

  [[nodiscard]] Space space() const override { return Space::Host; }

  ir::Graph optimize(ir::Graph graph, const passes::Evaluator& evaluate) override {
    graph = passes::optimize(graph, evaluate);
    require_float64_runs(graph);
    return graph;
  }

  std::unique_ptr<runtime::Plan> plan(const ir::Graph& graph,
                                      std::span<const runtime::Donation> donations) override {
    sweep();
    return std::make_unique<Plan>(graph, donations, *weights_, *worker_);
  }

  void sweep() override {
    if (weights_->sweep()) {
      return_freed_memory();
    }
  }

  runtime::BufferPtr allocate(std::size_t bytes, runtime::Stream /*stream*/) override {
    return ArrayBuffer::allocate(bytes);
  }

  void trim() override { return_freed_memory(); }

  void copy(runtime::Buffer& target, const runtime::Buffer& source,
            runtime::Stream /*stream*/) override {
    for (const runtime::Buffer* buffer : {&std::as_const(target), &source}) {
      if (const auto* ours = dynamic_cast<const ArrayBuffer*>(buffer)) {
        ours->require_contents();
      }
    }
    if (source.bytes() != 0) {
      std::memmove(target.data(), source.data(), source.bytes());
    }
  }

 private:
  Worker* worker_ = &Worker::next();
  std::unique_ptr<WeightCache> weights_ = std::make_unique<WeightCache>();
};

class Driver final : public runtime::Driver {
 public:
  bool probe(int /*index*/) override {
    // MLX has no stable ABI. Its version may go on with ".dev" and a date.
    const std::string wanted =
        ir::text(MLX_VERSION_MAJOR, ".", MLX_VERSION_MINOR, ".", MLX_VERSION_PATCH);
    const std::string found = mx::version();
    if (found != wanted && !found.starts_with(wanted + ".")) {
      throw DeviceError(ir::text("Envoi was built for MLX ", wanted, ", but found ", found,
                                 "; install it with: pip install 'envoi[mlx]'"));
    }
    return mx::is_available(mx::Device::gpu);
  }

  std::unique_ptr<runtime::Device> open(const runtime::DeviceOptions& /*options*/) override {
    return std::make_unique<Device>();
  }
};

}  // namespace
}  // namespace envoi::mlx_device

envoi::runtime::Driver* envoi_driver() {
  static envoi::mlx_device::Driver driver;
  return &driver;
}
