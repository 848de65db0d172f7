#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "devices/cuda/system/memory.h"

namespace envoi::cuda {

/// A flag in host memory for each of a schedule's messages, which kernels set.
class Faults {
 public:
  explicit Faults(std::vector<std::string> messages) : messages_(std::move(messages)) {
    if (!messages_.empty()) {
      void* flags = nullptr;
      check(driver().cuMemHostAlloc(&flags, messages_.size() * sizeof(int),
                                    CU_MEMHOSTALLOC_DEVICEMAP),
            "allocate host memory");
      flags_.reset(flags);
      clear();
    }
  }

  [[nodiscard]] CUdeviceptr address() const { return address_of(flags_.get()); }

  /// Marks the point in a stream after which no kernel can fail.
  void mark(CUstream stream) {
    check(driver().cuEventRecord(checked_.get(), stream), "record an event");
  }

  /// Waits for that point, if any kernel can fail, and gives the first failure's message, or null.
  const std::string* await() {
    if (messages_.empty()) {
      return nullptr;
    }
    check(driver().cuEventSynchronize(checked_.get()), "finish its work");
    const std::size_t first = std::ranges::find(flags(), 1) - flags().begin();
    return first < messages_.size() ? &messages_[first] : nullptr;
  }

  void clear() { std::ranges::fill(flags(), 0); }

 private:
  std::span<int> flags() { return {static_cast<int*>(flags_.get()), messages_.size()}; }

  std::vector<std::string> messages_;
  Owned<void*, &DriverApi::cuMemFreeHost> flags_;
  OwnedEvent checked_ = make_event(CU_EVENT_DISABLE_TIMING);
};

}  // namespace envoi::cuda
