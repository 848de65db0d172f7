#pragma once

#include <chrono>

#include "envoi/error.h"

/// Lets the language that embeds Envoi stop a call which may never end: one that is in a loop, or
/// waits for a model that is. Other calls never look.
namespace envoi::runtime {

/// Short enough to feel immediate, and long enough that taking Python's lock costs nothing.
inline constexpr std::chrono::milliseconds kInterruptPeriod(50);

#pragma GCC visibility push(default)
class Interrupted : public Error {
 public:
  Interrupted() : Error("the call was interrupted") {}
};
#pragma GCC visibility pop

/// `should_stop` serves the whole process. It is asked on the thread that made the call.
void set_interrupt_check(bool (*should_stop)());

/// Throws Interrupted if the check says so.
void check_interrupt();

/// Checks once in each period, however often it is polled. It is for a thread as a whole, so that
/// many short loops in a row count as one long one.
void poll_interrupt();

}  // namespace envoi::runtime
