#include "runtime/interrupt.h"

#include <atomic>

namespace envoi::runtime {
namespace {

std::atomic<bool (*)()> interrupt_check = nullptr;

}  // namespace

void set_interrupt_check(bool (*should_stop)()) {
  interrupt_check = should_stop;
}

void check_interrupt() {
  if (const auto should_stop = interrupt_check.load(); should_stop != nullptr && should_stop()) {
    throw Interrupted();
  }
}

void poll_interrupt() {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point due;
  if (const Clock::time_point now = Clock::now(); now >= due) {
    due = now + kInterruptPeriod;
    check_interrupt();
  }
}

}  // namespace envoi::runtime
