#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <thread>

namespace envoi::runtime {

/// A mutex that knows about fork(). A child has none of its parent's other threads, so what one of
/// them was in the middle of would stay locked and half changed forever.
class Turns {
 public:
  /// Throws DeviceError if it is abandoned.
  void lock();
  void unlock();

  /// As `lock`, for a turn that may never come. The wait can end in Interrupted. Throws DeviceError
  /// if this thread has the turn already, as when a signal's handler runs in the middle of a call.
  [[nodiscard]] std::unique_lock<Turns> wait();

  /// Whether a thread held or wanted it when this process was forked.
  [[nodiscard]] bool is_abandoned() const;

 private:
  void join_users();

  std::timed_mutex mutex_;
  /// The thread that got the mutex through `wait`, if one has it.
  std::atomic<std::thread::id> holder_;
  /// The low half counts the threads that hold or want the mutex. The high half tells their
  /// process from its children.
  std::atomic<std::uint64_t> users_ = 0;
};

}  // namespace envoi::runtime
