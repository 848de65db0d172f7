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
  std::map<ir::WeightPtr, std::size_t> offsets;
  std::size_t total = 0;
  for (const fusion::BufferId id : used) {
    const ir::WeightPtr& weight = schedule.buffers[id].weight;
    if (!constants_.contains(weight) && offsets.emplace(weight, total).second) {
      total += aligned(weight->type.bytes());
    }
  }
  if (!offsets.empty()) {
    const std::shared_ptr<const std::byte> memory = allocator->allocate(total);
    for (const auto& [weight, offset] : offsets) {
      const std::shared_ptr<const std::byte> copy(memory, memory.get() + offset);
      const ir::Bytes bytes = weight->read();
      check(driver().cuMemcpyHtoDAsync(address_of(copy.get()), bytes.get(), weight->type.bytes(),
                                       own_stream.get()),
            "upload a weight");
      synchronize(own_stream.get());
      constants_.emplace(weight, copy);
    }
  }
  for (const fusion::BufferId id : used) {
    book.constants.push_back(constants_.at(schedule.buffers[id].weight));
    book.buffers[id] = address_of(book.constants.back().get());
  }
}

void Session::sweep() {
  // Packed weights are among the constants, and go with those that they were made of.
  packed_weights.sweep();
  std::erase_if(constants_, [](const auto& entry) { return entry.first.expired(); });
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
