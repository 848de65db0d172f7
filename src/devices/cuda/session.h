#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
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

/// It shares the ownership of the allocation in which it lies.
using UploadedWeight = std::shared_ptr<const std::byte>;

/// What the plans of one model share. Its context must be current whenever it is made or used. A
/// plan may be made on one thread while another runs plans.
class Session {
 public:
  explicit Session(Gpu target);

  const Gpu gpu;
  const CUcontext context = current_context();
  const DiskCache cache = DiskCache::for_user();
  const std::shared_ptr<Allocator> allocator = std::make_shared<Allocator>();
  PackedWeights packed_weights;

  /// For each buffer, its copy if it is a constant that a step reads. Those that are new are
  /// uploaded.
  std::vector<UploadedWeight> upload_constants(const fusion::Schedule& schedule);

  /// The kernels that some plan holds, by their source. Null if none holds this one.
  ModulePtr find_module(const std::string& source);
  void add_module(const std::string& source, const ModulePtr& module);

  /// Lets go of the copies of weights that no longer exist. Each is freed with its last plan.
  void sweep();

  /// Calls and trials take turns, and all that follows needs the turn. A thread that waits gets the
  /// next, so that a loop of calls cannot starve the trials.
  [[nodiscard]] std::unique_lock<std::mutex> take_turn();

  /// The start of so many bytes for a call's temporaries. They move when the arena has to grow, and
  /// hold nothing between calls.
  CUdeviceptr reserve_arena(std::size_t bytes);
  void release_arena();
  [[nodiscard]] CUdeviceptr counters() const { return address_of(flags_.get()); }
  [[nodiscard]] CUdeviceptr failed() const { return counters() + kCounterBytes; }
  /// For capturing a library's call.
  [[nodiscard]] CUstream idle_stream() const { return idle_stream_.get(); }

  /// Calls share memory, so each must run after the last, also if it is on another stream. These
  /// two go around the work of a call.
  void begin_work(CUstream stream);
  void end_work(CUstream stream);
  /// Waits for all of that work. It never throws, so a destructor can call it.
  void await_work() const;

 private:
  /// The default stream is never destroyed, so the end of its work can be marked when that matters.
  CUresult mark_default_stream() const;

  runtime::WeightCache<UploadedWeight> constants_;
  std::mutex modules_mutex_;
  std::unordered_map<std::string, std::weak_ptr<const Module>> modules_;
  std::mutex queue_;
  std::mutex turn_;
  OwnedStream idle_stream_ = make_stream();
  Memory flags_;
  Memory arena_;
  std::size_t arena_bytes_ = 0;
  /// How many calls in a row have needed little of a large arena.
  int small_calls_ = 0;
  OwnedEvent work_done_ = make_event(CU_EVENT_DISABLE_TIMING);
  std::optional<std::uint64_t> last_stream_;
};

}  // namespace envoi::cuda
