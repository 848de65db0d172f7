#include "devices/cuda/session.h"

#include <algorithm>
#include <map>

namespace envoi::cuda {
namespace {

/// An arena above this shrinks once so many calls in a row have needed under a quarter of it.
constexpr std::size_t kMaxIdleArenaBytes = std::size_t{1} << 30U;
constexpr int kCallsToShrink = 256;

}  // namespace

Session::Session(Gpu target)
    : gpu(std::move(target)),
      flags_(allocator->allocate_zeros(kCounterBytes + sizeof(int), idle_stream_.get())) {}

std::vector<UploadedWeight> Session::upload_constants(const fusion::Schedule& schedule) {
  std::map<ir::WeightPtr, std::vector<fusion::BufferId>> users;
  for (const fusion::Step& step : schedule.steps) {
    for (const fusion::BufferId id : step.sources()) {
      if (schedule.buffers[id].kind == fusion::BufferKind::Constant) {
        users[schedule.buffers[id].weight].push_back(id);
      }
    }
  }
  // One allocation for all, since the driver rounds each large one up to 2 MiB.
  std::size_t total = 0;
  for (const auto& [weight, ids] : users) {
    total += constants_.find({{weight}}) ? 0 : aligned(weight->type.bytes());
  }
  const UploadedWeight memory = total == 0 ? nullptr : allocator->allocate(total);
  const OwnedStream stream = total == 0 ? nullptr : make_stream();
  std::size_t offset = 0;
  const auto upload = [&](const ir::Weight& weight) {
    UploadedWeight copy(memory, memory.get() + offset);
    offset += aligned(weight.type.bytes());
    const ir::Bytes bytes = weight.read();
    check(driver().cuMemcpyHtoDAsync(address_of(copy.get()), bytes.get(), weight.type.bytes(),
                                     stream.get()),
          "upload a weight");
    synchronize(stream.get());
    return copy;
  };

  std::vector<UploadedWeight> copies(schedule.buffers.size());
  for (const auto& entry : users) {
    const UploadedWeight copy =
        constants_.find_or_make({{entry.first}}, [&] { return upload(*entry.first); });
    for (const fusion::BufferId id : entry.second) {
      copies[id] = copy;
    }
  }
  return copies;
}

ModulePtr Session::find_module(const std::string& source) {
  const std::scoped_lock lock(modules_mutex_);
  const auto found = modules_.find(source);
  return found == modules_.end() ? nullptr : found->second.lock();
}

void Session::add_module(const std::string& source, const ModulePtr& module) {
  const std::scoped_lock lock(modules_mutex_);
  modules_[source] = module;
}

void Session::sweep() {
  // Packed weights are among the constants, and go with those that they were made of.
  packed_weights.sweep();
  constants_.sweep();
  const std::scoped_lock lock(modules_mutex_);
  std::erase_if(modules_, [](const auto& entry) { return entry.second.expired(); });
}

std::unique_lock<std::mutex> Session::take_turn() {
  const std::scoped_lock place(queue_);
  return std::unique_lock(turn_);
}

CUdeviceptr Session::reserve_arena(std::size_t bytes) {
  const bool is_small = arena_bytes_ > kMaxIdleArenaBytes && bytes < arena_bytes_ / 4;
  small_calls_ = is_small ? small_calls_ + 1 : 0;
  if (bytes > arena_bytes_ || small_calls_ == kCallsToShrink) {
    // Growing in strides keeps ever longer inputs from waiting for a new arena each time.
    const std::size_t stride = std::min(arena_bytes_ / 2, kMaxIdleArenaBytes);
    std::size_t wanted = is_small ? bytes : std::max(bytes, arena_bytes_ + stride);
    release_arena();
    try {
      arena_ = allocator->allocate(wanted);
    } catch (const DeviceError&) {
      // The call may fit where the room to grow does not.
      wanted = bytes;
      arena_ = allocator->allocate(wanted);
    }
    arena_bytes_ = wanted;
  }
  return address_of(arena_.get());
}

void Session::release_arena() {
  if (arena_ != nullptr) {
    await_work();
    arena_ = nullptr;
    arena_bytes_ = 0;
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
  const ContextScope scope(context);
  mark_default_stream();
  driver().cuEventSynchronize(work_done_.get());
}

}  // namespace envoi::cuda
