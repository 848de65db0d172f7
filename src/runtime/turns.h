#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

namespace envoi::runtime {

/// A mutex that knows about fork(). A child has none of its parent's other threads, so what one of
/// them was in the middle of would stay locked and half changed forever.
class Turns {
 public:
  /// Throws DeviceError if it is abandoned.
  void lock();
  void unlock();

  /// Whether a thread held or wanted it when this process was forked.
  [[nodiscard]] bool is_abandoned() const;

 private:
  std::mutex mutex_;
  /// The low half counts the threads that hold or want the mutex. The high half tells their
  /// process from its children.
  std::atomic<std::uint64_t> users_ = 0;
};

}  // namespace envoi::runtime
