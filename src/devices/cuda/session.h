#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "devices/cuda/kernel_call.h"
#include "devices/cuda/packed_weights.h"
#include "devices/cuda/system/disk_cache.h"
#include "devices/cuda/system/memory.h"

namespace envoi::cuda {

/// What the plans of one model share. The context must be current whenever it is used.
class Session {
 public:
  explicit Session(Gpu target) : gpu(std::move(target)) {}

  const Gpu gpu;
  const DiskCache cache = DiskCache::for_user();
  const std::shared_ptr<Allocator> allocator = std::make_shared<Allocator>();
  /// For making plans.
  const OwnedStream own_stream = make_stream();
  PackedWeights packed_weights;
  /// The kernels that some plan holds, by their source.
  std::unordered_map<std::string, std::weak_ptr<const Module>> modules;

  /// Sets the address of each constant that a step reads, and uploads those that are new.
  void place_constants(const fusion::Schedule& schedule, AddressBook& book);

  /// Lets go of the copies of weights that no longer exist. Each is freed with its last plan.
  void sweep();

  /// Calls share memory, so each must run after the last, also if it is on another stream. These
  /// two go around the work of a call.
  void begin_work(CUstream stream);
  void end_work(CUstream stream);
  /// Waits for all of that work. It never throws, so a destructor can call it.
  void await_work() const;

 private:
  /// The default stream is never destroyed, so the end of its work can be marked when that matters.
  CUresult mark_default_stream() const;

  /// Each copy shares the ownership of the allocation in which it lies.
  ByWeight<std::shared_ptr<const std::byte>> constants_;
  OwnedEvent work_done_ = make_event(CU_EVENT_DISABLE_TIMING);
  std::optional<std::uint64_t> last_stream_;
};

}  // namespace envoi::cuda
