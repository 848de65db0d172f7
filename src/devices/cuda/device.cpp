#include "runtime/device.h"

#include <cstring>

#include "devices/cuda/plan.h"
#include "devices/cuda/system/compiler.h"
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

class CudaDevice final : public runtime::Device {
 public:
  explicit CudaDevice(Gpu gpu) : session_(std::move(gpu)) {}

  [[nodiscard]] Space space() const override { return Space::Cuda; }

  ir::Graph optimize(ir::Graph graph, const passes::Evaluator& evaluate) override {
    return passes::optimize(passes::widen_scatters(graph), evaluate);
  }

  std::unique_ptr<runtime::Plan> plan(const ir::Graph& graph,
                                      std::span<const runtime::Donation> donations) override {
    const ContextScope scope;
    session_.sweep();
    std::vector<fusion::Reuse> reuses;
    for (const runtime::Donation& donation : donations) {
      reuses.emplace_back(donation.input, donation.output);
    }
    return make_plan(session_, make_blueprint(graph, reuses, session_.gpu, tuning_effort(),
                                              session_.packed_weights));
  }

  void sweep() override { session_.sweep(); }

  runtime::BufferPtr allocate(std::size_t bytes, runtime::Stream stream) override {
    const ContextScope scope;
    return session_.allocator->allocate_buffer(bytes, static_cast<CUstream>(stream));
  }

  void copy(Buffer& target, const Buffer& source, runtime::Stream on) override {
    if (source.bytes() == 0) {
      return;
    }
    if (source.space() == Space::Host && target.space() == Space::Host) {
      std::memcpy(target.data(), source.data(), source.bytes());
      return;
    }
    const ContextScope scope;
    auto* const stream = static_cast<CUstream>(on);
    session_.begin_work(stream);
    check(start_copy(target, source, stream), "copy a tensor");
    session_.end_work(stream);
    if (source.space() == Space::Host || target.space() == Space::Host) {
      synchronize(stream);
    }
  }

 private:
  Session session_;
};

class CudaDriver final : public runtime::Driver {
 public:
  bool probe() override {
    compiler_signature(find_gpu());
    return true;
  }

  std::unique_ptr<runtime::Device> open(const runtime::DeviceOptions& options) override {
    const ContextScope scope;
    Gpu gpu = find_gpu();
    gpu.any_size = options.any_size;
    return std::make_unique<CudaDevice>(std::move(gpu));
  }
};

}  // namespace
}  // namespace envoi::cuda

envoi::runtime::Driver* envoi_driver() {
  static envoi::cuda::CudaDriver driver;
  return &driver;
}
