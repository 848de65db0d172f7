#include "runtime/turns.h"

#include <pthread.h>

#include "envoi/error.h"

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

void Turns::lock() {
  std::uint64_t users = users_.load();
  do {
    if (are_gone(users)) {
      throw DeviceError(
          "this process was forked while another thread was inside a call, which can never end "
          "here; fork between calls, or start the process with spawn");
    }
  } while (!users_.compare_exchange_weak(users, generation + users % kOneFork + 1));
  mutex_.lock();
}

void Turns::unlock() {
  mutex_.unlock();
  --users_;
}

bool Turns::is_abandoned() const {
  return are_gone(users_.load());
}

}  // namespace envoi::runtime
