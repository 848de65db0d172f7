#include "runtime/device.h"

#include <cstring>

#include "devices/cuda/plan.h"
#include "devices/cuda/system/compiler.h"
#include "devices/cuda/target.h"
#include "devices/cuda/tuner.h"

namespace envoi::cuda {
namespace {

using runtime::Buffer;

CUresult start_copy(Buffer& target, const Buffer& source, CUstream stream) {
  const std::size_t bytes = source.bytes();
  if (source.space() == Space::Host) {
    return driver().cuMemcpyHtoDAsync(address_of(target.data()), source.data(), bytes, stream);
  }
  if (target.space() == Space::Host) {
    return driver().cuMemcpyDtoHAsync(target.data(), address_of(source.data()), bytes, stream);
  }
  return driver().cuMemcpyDtoDAsync(address_of(target.data()), address_of(source.data()), bytes,
                                    stream);
}

/// Lets this thread allocate while another captures a graph of its own, as PyTorch does.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  RelaxedCaptureMode& operator=(const RelaxedCaptureMode&) = delete;
  ~RelaxedCaptureMode() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Pinned host memory, which has the same address on the GPU.
class MappedBuffer final : public Buffer {
 public:
  using Pinned = Owned<void*, &DriverApi::cuMemFreeHost>;

  MappedBuffer(Pinned memory, std::size_t bytes)
      : Buffer(memory.get(), bytes, Space::Cuda), memory_(std::move(memory)) {}

 private:
  Pinned memory_;
};

class EventFence final : public runtime::Fence {
 public:
  explicit EventFence(CUstream stream) {
    check(driver().cuEventRecord(event_.get(), stream), "record an event");
  }

  void wait() override { check(driver().cuEventSynchronize(event_.get()), "finish its work"); }

 private:
  OwnedEvent event_ = make_event(CU_EVENT_DISABLE_TIMING);
};

class CudaDevice final : public runtime::Device {
 public:
  CudaDevice(Gpu gpu, int index) : session_(std::move(gpu)), index_(index) {}

  [[nodiscard]] Space space() const override { return Space::Cuda; }
  [[nodiscard]] int index() const override { return index_; }
  [[nodiscard]] runtime::Planning planning() const override { return runtime::Planning::Compiling; }

  [[nodiscard]] bool multiplies_float8() const override { return session_.gpu.has_float8(); }

  ir::Graph optimize(ir::Graph graph, const passes::Evaluator& evaluate) override {
    return cuda::optimize(graph, evaluate);
  }

  std::unique_ptr<runtime::Plan> plan(const ir::Graph& graph,
                                      std::span<const runtime::Donation> donations) override {
    const ContextScope scope(session_.context);
    const RelaxedCaptureMode relaxed;
    ir::Conditions none;
    return make_plan(session_, draw(graph, donations, none));
  }

  std::unique_ptr<runtime::RangePlan> plan_range(const ir::Graph& graph,
                                                 std::span<const runtime::Donation> donations,
                                                 ir::Conditions& conditions) override {
    const ContextScope scope(session_.context);
    return make_range_plan(session_, draw(graph, donations, conditions), conditions.example());
  }

  void sweep() override {
    const ContextScope scope(session_.context);
    session_.sweep();
    const auto turn = session_.take_turn();
    session_.release_arena();
  }

  runtime::BufferPtr allocate(std::size_t bytes, runtime::Stream stream) override {
    const ContextScope scope(session_.context);
    return session_.allocator->allocate_buffer(bytes, static_cast<CUstream>(stream));
  }

  runtime::BufferPtr allocate_mapped(std::size_t bytes) override {
    const ContextScope scope(session_.context);
    void* memory = nullptr;
    check(driver().cuMemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_DEVICEMAP),
          "allocate host memory");
    return std::make_shared<MappedBuffer>(MappedBuffer::Pinned(memory), bytes);
  }

  std::unique_ptr<runtime::Fence> fence(runtime::Stream stream) override {
    const ContextScope scope(session_.context);
    return std::make_unique<EventFence>(static_cast<CUstream>(stream));
  }

  [[nodiscard]] std::optional<std::size_t> free_bytes() const override {
    const ContextScope scope(session_.context);
    std::size_t free = 0;
    std::size_t total = 0;
    check(driver().cuMemGetInfo(&free, &total), "measure its memory");
    return free;
  }

  void trim() override { session_.allocator->trim(); }

  void copy(Buffer& target, const Buffer& source, runtime::Stream on) override {
    if (source.bytes() == 0) {
      return;
    }
    if (source.space() == Space::Host && target.space() == Space::Host) {
      std::memcpy(target.data(), source.data(), source.bytes());
      return;
    }
    const ContextScope scope(session_.context);
    const auto turn = session_.take_turn();
    auto* const stream = static_cast<CUstream>(on);
    session_.begin_work(stream);
    check(start_copy(target, source, stream), "copy a tensor");
    session_.end_work(stream);
    if (source.space() == Space::Host || target.space() == Space::Host) {
      synchronize(stream);
    }
  }

 private:
  Blueprint draw(const ir::Graph& graph, std::span<const runtime::Donation> donations,
                 ir::Conditions& conditions) {
    session_.sweep();
    return make_blueprint(graph, donations, session_.gpu, tuning_effort(), session_.packed_weights,
                          conditions);
  }

  Session session_;
  int index_;
};

class CudaDriver final : public runtime::Driver {
 public:
  bool probe(int index) override {
    compiler_signature(find_gpu(index));
    return true;
  }

  std::unique_ptr<runtime::Device> open(const runtime::DeviceOptions& options) override {
    const ContextScope scope(primary_context(options.index));
    return std::make_unique<CudaDevice>(find_gpu(options.index), options.index);
  }
};

}  // namespace
}  // namespace envoi::cuda

envoi::runtime::Driver* envoi_driver() {
  static envoi::cuda::CudaDriver driver;
  return &driver;
}
