#include "runtime/background.h"

#include <unistd.h>

#include <cstdlib>
#include <exception>
#include <future>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "runtime/interrupt.h"

namespace envoi::runtime {

struct BackgroundPlan::State {
  std::function<OwnPlan()> make;
  OwnPlan plan;
  std::atomic<bool> is_cancelled = false;
  std::atomic<bool> is_done = false;
  std::shared_future<void> thread_ended;
  pid_t process = ::getpid();

  /// A forked process does not have the thread.
  void wait() const {
    if (process == ::getpid()) {
      thread_ended.wait();
    }
  }

  void cancel() {
    is_cancelled = true;
    wait();
  }
};

namespace {

using State = BackgroundPlan::State;

thread_local const std::atomic<bool>* cancellation_flag = nullptr;

/// The plans that are being made. A compiler that ran on while the process exits would find its own
/// static objects destroyed.
class Running {
 public:
  static Running& all() {
    static auto* running = new Running;
    return *running;
  }

  void add(const std::shared_ptr<State>& state) {
    const std::scoped_lock lock(mutex_);
    if (process_.exchange(::getpid()) == 0) {
      std::atexit([] { all().cancel(); });
    }
    std::erase_if(states_, [](const auto& known) { return known.expired(); });
    states_.push_back(state);
  }

  void cancel() {
    if (process_ != ::getpid()) {
      return;
    }
    const std::scoped_lock lock(mutex_);
    for (const std::weak_ptr<State>& known : states_) {
      if (const std::shared_ptr<State> state = known.lock()) {
        state->cancel();
      }
    }
  }

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<State>> states_;
  std::atomic<pid_t> process_ = 0;
};

/// An exiting thread's own objects go before any handler of `atexit` runs, even one that a library
/// registered after ours. The thread that loads Envoi is nearly always the one that exits.
struct ExitGuard {
  ~ExitGuard() { Running::all().cancel(); }
};

[[maybe_unused]] const bool kHasExitGuard = [] {
  thread_local const ExitGuard guard;
  return true;
}();

}  // namespace

Cancellation Cancellation::of_this_thread() {
  Cancellation cancellation;
  cancellation.flag_ = cancellation_flag;
  return cancellation;
}

void Cancellation::check() const {
  if (flag_ != nullptr && *flag_) {
    throw Interrupted();
  }
}

BackgroundPlan::BackgroundPlan(std::function<OwnPlan()> make) : state_(std::make_shared<State>()) {
  std::promise<void> ended;
  state_->make = std::move(make);
  state_->thread_ended = ended.get_future();
  std::thread([state = state_.get(), ended = std::move(ended)]() mutable {
    cancellation_flag = &state->is_cancelled;
    ended.set_value_at_thread_exit();
    try {
      state->plan = state->make();
    } catch (const std::exception&) {
      state->plan = {};
    }
    state->is_done = true;
  }).detach();
  Running::all().add(state_);
}

BackgroundPlan::~BackgroundPlan() {
  state_->cancel();
  state_->plan = {};
}

bool BackgroundPlan::is_done() const {
  return state_->is_done;
}

OwnPlan BackgroundPlan::take() {
  state_->wait();
  return std::move(state_->plan);
}

}  // namespace envoi::runtime
