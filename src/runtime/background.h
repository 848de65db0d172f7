#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "runtime/stage.h"

namespace envoi::runtime {

/// Lets planning end early once nobody wants its result.
class Cancellation {
 public:
  /// That of the BackgroundPlan that this thread is making. Any other thread's never comes.
  static Cancellation of_this_thread();

  /// Throws Interrupted if it has come. Any thread may ask, while the plan is being made.
  void check() const;

 private:
  const std::atomic<bool>* flag_ = nullptr;
};

/// A plan that is being made on a thread of its own. The process waits for it before it exits.
class BackgroundPlan {
 public:
  explicit BackgroundPlan(std::function<OwnPlan()> make);
  BackgroundPlan(const BackgroundPlan&) = delete;
  BackgroundPlan& operator=(const BackgroundPlan&) = delete;
  /// Cancels it, and waits.
  ~BackgroundPlan();

  [[nodiscard]] bool is_done() const;

  /// Waits for the plan. It has none if making it failed, as for want of memory.
  OwnPlan take();

  struct State;

 private:
  std::shared_ptr<State> state_;
};

}  // namespace envoi::runtime
