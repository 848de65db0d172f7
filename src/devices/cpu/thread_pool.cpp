#include "devices/cpu/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "devices/cpu/kernels.h"

namespace envoi::cpu {
namespace {

/// Long enough to bridge the serial steps of a model, and the gap between two calls in a loop.
constexpr auto kSpinTime = std::chrono::microseconds(500);

/// The groups of tasks that a thread has left: the first in the low half, the end in the high one.
struct alignas(128) Stretch {
  std::atomic<std::uint64_t> bounds = 0;

  std::optional<std::int64_t> take(bool from_front) {
    constexpr std::uint64_t kOneEnd = std::uint64_t{1} << 32U;
    std::uint64_t seen = bounds.load(std::memory_order_relaxed);
    while (seen % kOneEnd < seen / kOneEnd) {
      if (bounds.compare_exchange_weak(seen, from_front ? seen + 1 : seen - kOneEnd,
                                       std::memory_order_relaxed)) {
        return from_front ? seen % kOneEnd : seen / kOneEnd - 1;
      }
    }
    return std::nullopt;
  }
};

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace

struct Job {
  void (*work)(const void*, Tasks&);
  const void* context;
  std::int64_t count;
  int threads = 1;
  /// Tasks are handed out so many at a time.
  std::int64_t group = 1;
  /// Null where the caller works alone.
  Stretch* stretches = nullptr;
};

std::optional<std::int64_t> Tasks::next() {
  if (job_->stretches == nullptr) {
    end_ = job_->count;
  }
  while (next_ == end_) {
    if (job_->stretches == nullptr || victim_ == thread_ + job_->threads) {
      return std::nullopt;
    }
    if (const auto group = job_->stretches[victim_ % job_->threads].take(victim_ == thread_)) {
      next_ = *group * job_->group;
      end_ = std::min(next_ + job_->group, job_->count);
    } else {
      ++victim_;
    }
  }
  return next_++;
}

namespace {

/// Workers join a job only while it is open, and the caller waits only for those that joined. So a
/// worker that is asleep, or has lost its core, delays nobody.
class Pool {
 public:
  /// False if another job is running.
  bool try_run(Job& job) {
    if (busy_.exchange(true, std::memory_order_acquire)) {
      return false;
    }
    hire(job.threads);
    job.threads = std::min(job.threads, workers_ + 1);
    job.group = divide_up(job.count, std::int64_t{256} * job.threads);
    job.stretches = stretches_.data();
    const auto groups = static_cast<std::uint64_t>(divide_up(job.count, job.group));
    for (int i = 0; i < job.threads; ++i) {
      const std::uint64_t first = groups * i / job.threads;
      const std::uint64_t end = groups * (i + 1) / job.threads;
      stretches_[i].bounds.store(end << 32U | first, std::memory_order_relaxed);
    }
    job_ = &job;
    state_.store(++epoch_ * kOneEpoch + job.threads * kOneSeat);
    if (first_sleeper_.load() < job.threads) {
      wake();
    }

    Tasks tasks(job, 0);
    job.work(job.context, tasks);

    state_.fetch_sub(job.threads * kOneSeat);
    for (int spins = 0; state_.load(std::memory_order_acquire) % kOneSeat != 0; ++spins) {
      spins < 4096 ? relax() : std::this_thread::yield();
    }
    busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  // The state holds the job's number, its threads (0 once it is closed), and the workers inside it.
  static constexpr std::uint64_t kOneSeat = kMaxThreads + 1;
  static constexpr std::uint64_t kOneEpoch = kOneSeat * kOneSeat;

  static bool invites(std::uint64_t state, int thread, std::uint64_t last_epoch) {
    return state / kOneEpoch != last_epoch &&
           static_cast<int>(state % kOneEpoch / kOneSeat) > thread;
  }

  void hire(int threads) {
    try {
      for (; workers_ + 1 < threads; ++workers_) {
        std::thread([this, thread = workers_ + 1] { serve(thread); }).detach();
      }
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The system allows no more threads, so those that there are do the work.
    }
  }

  void wake() {
    {
      const std::lock_guard lock(mutex_);
      first_sleeper_.store(kMaxThreads);
    }
    wakeup_.notify_all();
  }

  [[noreturn]] void serve(int thread) {
    std::uint64_t last_epoch = 0;
    while (true) {
      std::uint64_t state = spin(thread, last_epoch);
      if (!invites(state, thread, last_epoch)) {
        sleep(thread, last_epoch);
      } else if (state_.compare_exchange_strong(state, state + 1)) {
        last_epoch = state / kOneEpoch;
        Tasks tasks(*job_, thread);
        job_->work(job_->context, tasks);
        state_.fetch_sub(1, std::memory_order_release);
      }
    }
  }

  [[nodiscard]] std::uint64_t spin(int thread, std::uint64_t last_epoch) const {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 1;; ++spins) {
      const std::uint64_t state = state_.load(std::memory_order_relaxed);
      if (invites(state, thread, last_epoch)) {
        return state;
      }
      relax();
      if (spins % 512 == 0) {
        if (std::chrono::steady_clock::now() > deadline) {
          return state;
        }
        std::this_thread::yield();
      }
    }
  }

  void sleep(int thread, std::uint64_t last_epoch) {
    std::unique_lock lock(mutex_);
    first_sleeper_.store(std::min(first_sleeper_.load(), thread));
    if (!invites(state_.load(), thread, last_epoch)) {
      wakeup_.wait(lock);  // NOLINT(bugprone-spuriously-wake-up-functions): the caller loops.
    }
  }

  alignas(128) std::atomic<std::uint64_t> state_ = 0;
  Job* job_ = nullptr;
  alignas(128) std::atomic<bool> busy_ = false;
  std::uint64_t epoch_ = 0;
  int workers_ = 0;
  std::vector<Stretch> stretches_ = std::vector<Stretch>(kMaxThreads);
  std::atomic<int> first_sleeper_ = kMaxThreads;
  std::mutex mutex_;
  std::condition_variable wakeup_;
};

/// Never destroyed, since its threads may be in use until the process ends.
std::atomic<Pool*> shared_pool = nullptr;

/// A forked child has none of the threads, so it starts a pool of its own.
const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { shared_pool = nullptr; });

Pool& pool() {
  Pool* current = shared_pool.load();
  if (current == nullptr) {
    auto fresh = std::make_unique<Pool>();
    if (shared_pool.compare_exchange_strong(current, fresh.get())) {
      current = fresh.release();
    }
  }
  return *current;
}

}  // namespace

void run_parallel(int threads, std::int64_t count, void (*work)(const void*, Tasks&),
                  const void* context) {
  Job job{work, context, count};
  job.threads = static_cast<int>(std::min<std::int64_t>({threads, count, kMaxThreads}));
  if (job.threads <= 1 || !pool().try_run(job)) {
    Tasks tasks(job, 0);
    work(context, tasks);
  }
}

}  // namespace envoi::cpu
