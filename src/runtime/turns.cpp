#include "runtime/turns.h"

#include <pthread.h>

#include "envoi/error.h"
#include "runtime/interrupt.h"

namespace envoi::runtime {
namespace {

constexpr std::uint64_t kOneFork = std::uint64_t{1} << 32U;

/// The high half of `users_` in this process. It changes only while the process has one thread.
std::uint64_t generation = 0;

[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { generation += kOneFork; });

bool are_gone(std::uint64_t users) {
  const std::uint64_t count = users % kOneFork;
  return count > 0 && users - count != generation;
}

}  // namespace

void Turns::join_users() {
  std::uint64_t users = users_.load();
  do {
    if (are_gone(users)) {
      throw DeviceError(
          "this process was forked while another thread was inside a call, which can never end "
          "here; fork between calls, or start the process with spawn");
    }
  } while (!users_.compare_exchange_weak(users, generation + users % kOneFork + 1));
}

void Turns::lock() {
  join_users();
  mutex_.lock();
}

std::unique_lock<Turns> Turns::wait() {
  if (holder_ == std::this_thread::get_id()) {
    throw DeviceError("the model cannot be used by a signal's handler while it is being called");
  }
  join_users();
  try {
    while (!mutex_.try_lock() && !mutex_.try_lock_for(kInterruptPeriod)) {
      check_interrupt();
    }
  } catch (...) {
    --users_;
    throw;
  }
  holder_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  return {*this, std::adopt_lock};
}

void Turns::unlock() {
  holder_.store({}, std::memory_order_relaxed);
  mutex_.unlock();
  --users_;
}

bool Turns::is_abandoned() const {
  return are_gone(users_.load());
}

}  // namespace envoi::runtime
