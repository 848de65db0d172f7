#include "devices/cuda/session.h"

#include <set>

namespace envoi::cuda {

void Session::place_constants(const fusion::Schedule& schedule, AddressBook& book) {
  std::set<fusion::BufferId> used;
  for (const fusion::Step& step : schedule.steps) {
    for (const fusion::BufferId id : step.sources()) {
      if (schedule.buffers[id].kind == fusion::Buffer::Kind::Constant) {
        used.insert(id);
      }
    }
  }

  // One allocation for all, since the driver rounds each large one up to 2 MiB.
  std::map<ir::WeightPtr, CUdeviceptr> added;
  std::size_t total = 0;
  for (const fusion::BufferId id : used) {
    const ir::WeightPtr& weight = schedule.buffers[id].weight;
    if (!constants_.contains(weight) && added.emplace(weight, total).second) {
      total += aligned(weight->type.bytes());
    }
  }
  if (!added.empty()) {
    Memory memory = allocator->allocate(total);
    for (auto& [weight, address] : added) {
      address += address_of(memory.get());
      const ir::Bytes bytes = weight->read();
      check(
          driver().cuMemcpyHtoDAsync(address, bytes.get(), weight->type.bytes(), own_stream.get()),
          "upload a weight");
      synchronize(own_stream.get());
    }
    constant_memory_.push_back(std::move(memory));
    constants_.merge(added);
  }
  for (const fusion::BufferId id : used) {
    book.buffers[id] = constants_.at(schedule.buffers[id].weight);
  }
}

void Session::begin_work(CUstream stream) {
  const std::uint64_t id = stream_id(stream);
  if (last_stream_ && last_stream_ != id) {
    check(mark_default_stream(), "order two streams");
    check(driver().cuStreamWaitEvent(stream, work_done_.get(), 0), "order two streams");
  }
  last_stream_ = id;
}

void Session::end_work(CUstream stream) {
  if (stream != nullptr) {
    check(driver().cuEventRecord(work_done_.get(), stream), "order two streams");
  }
}

CUresult Session::mark_default_stream() const {
  return last_stream_ == kDefaultStreamId ? driver().cuEventRecord(work_done_.get(), nullptr)
                                          : CUDA_SUCCESS;
}

void Session::await_work() const {
  const ContextScope scope;
  mark_default_stream();
  driver().cuEventSynchronize(work_done_.get());
}

}  // namespace envoi::cuda
