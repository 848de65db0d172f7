#include "runtime/device.h"

#include <mlx/device.h>
#include <mlx/transforms.h>
#include <mlx/version.h>

#include <algorithm>
#include <cstring>

#include "devices/mlx/half_weights.h"
#include "devices/mlx/memory.h"
#include "devices/mlx/operators.h"
#include "devices/mlx/plan.h"

namespace envoi::mlx_device {
namespace {

class Fence final : public runtime::Fence {
 public:
  explicit Fence(std::vector<Completion> work) : work_(std::move(work)) {}

  void wait() override { std::ranges::for_each(work_, &Completion::wait); }

 private:
  std::vector<Completion> work_;
};

bool decodes(const ir::Graph& graph) {
  const auto reads_cache = [](const ir::Node& node) {
    return node.is<ir::PagedAttention, ir::CachedAttention, ir::PagedRecurrence, ir::Recurrence>();
  };
  return std::any_of(graph.begin(), graph.end(), reads_cache);
}

/// MLX updates in place only memory that is little larger than its array, which what it takes from
/// its cache may not be. Memory that does not fit is held meanwhile, or the cache would give it
/// again.
mx::array join_in_fitting_memory(const Arrays& parts) {
  constexpr std::size_t kMostExcess = 16384;
  constexpr std::size_t kTries = 8;
  Arrays tries;
  while (true) {
    tries.push_back(parts.size() > 1 ? mx::concatenate(parts, 0) : mx::contiguous(parts[0]));
    mx::array& whole = tries.back();
    whole.eval();
    if (whole.buffer_size() <= whole.nbytes() + kMostExcess || tries.size() == kTries) {
      return whole;
    }
    return_freed_memory();
  }
}

class Device final : public runtime::Device {
 public:
  Device() {
    session_->worker->run([&] { is_gpu_ = on_gpu(); });
  }

  ~Device() override {
    session_ = nullptr;
    return_freed_memory();
  }

  [[nodiscard]] Space space() const override { return Space::Host; }
  [[nodiscard]] bool is_gpu() const override { return is_gpu_; }
  [[nodiscard]] bool wants_positions_first() const override { return true; }

  ir::Graph optimize(ir::Graph graph, const passes::Evaluator& evaluate) override {
    graph = passes::optimize(graph, evaluate);
    require_float64_runs(graph);
    if (!is_gpu_ || !decodes(graph)) {
      return graph;
    }
    if (!wired_) {
      wired_.emplace();
    }
    // Many rows have to widen such weights first, which only decoding pays back.
    return keep_half_weights(graph);
  }

  std::unique_ptr<runtime::Plan> plan(const ir::Graph& graph,
                                      std::span<const runtime::Donation> donations) override {
    sweep();
    return std::make_unique<Plan>(graph, donations, *session_);
  }

  void sweep() override {
    if (session_->weights.sweep()) {
      return_freed_memory();
    }
  }

  runtime::BufferPtr allocate(std::size_t bytes, runtime::Stream /*stream*/) override {
    return ArrayBuffer::allocate(bytes);
  }

  /// MLX does the copying, since on CUDA the host's access would move both buffers off the GPU.
  runtime::BufferPtr enlarge(const runtime::Buffer* smaller, std::size_t bytes,
                             std::size_t unit) override {
    const auto shape_of = [&](std::size_t size) {
      return to_mlx(
          ir::Shape{static_cast<std::int64_t>(size / unit), static_cast<std::int64_t>(unit)});
    };
    runtime::BufferPtr larger;
    session_->worker->run([&] {
      Arrays parts;
      if (smaller != nullptr) {
        parts.push_back(
            dynamic_cast<const ArrayBuffer&>(*smaller).view(shape_of(smaller->bytes()), mx::uint8));
      }
      const std::size_t added = bytes - (smaller != nullptr ? smaller->bytes() : 0);
      parts.push_back(mx::broadcast_to(mx::array(0, mx::uint8), shape_of(added)));
      larger = std::make_shared<ArrayBuffer>(join_in_fitting_memory(parts), bytes);
    });
    return larger;
  }

  std::unique_ptr<runtime::Fence> fence(runtime::Stream /*stream*/) override {
    return std::make_unique<Fence>(session_->latest);
  }

  void trim() override { return_freed_memory(); }

  void copy(runtime::Buffer& target, const runtime::Buffer& source,
            runtime::Stream /*stream*/) override {
    void* const destination = target.data();
    const void* const origin = source.data();
    if (source.bytes() != 0) {
      std::memmove(destination, origin, source.bytes());
    }
  }

 private:
  std::optional<WiredMemory> wired_;
  std::unique_ptr<Session> session_ = std::make_unique<Session>();
  bool is_gpu_ = false;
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
