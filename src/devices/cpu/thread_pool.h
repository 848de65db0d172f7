#pragma once

#include <cstdint>
#include <optional>

namespace envoi::cpu {

inline constexpr int kMaxThreads = 1023;

/// The cores that this process may use, given its affinity and its cgroup's quota.
int available_cores();

struct Job;

/// One thread's share in a parallel loop. It takes a stretch of consecutive tasks in order, so that
/// its caches serve from one loop to the next, and then helps the other threads from their ends.
class Tasks {
 public:
  Tasks(Job& job, int thread) : job_(&job), thread_(thread), victim_(thread) {}

  /// Less than the loop's number of threads, and 0 for the caller.
  [[nodiscard]] int thread() const { return thread_; }
  std::optional<std::int64_t> next();

 private:
  Job* job_;
  int thread_;
  int victim_;
  std::int64_t next_ = 0;
  std::int64_t end_ = 0;
};

void run_parallel(int threads, std::int64_t count, void (*work)(const void*, Tasks&),
                  const void* context);

/// Calls `work(tasks)` on up to `threads` threads, which between them take the tasks 0 to count
/// - 1. `work` must not throw. The process has one pool; while that is busy, a caller works alone.
template <class Work>
void parallel(int threads, std::int64_t count, const Work& work) {
  const auto call = [](const void* context, Tasks& tasks) {
    (*static_cast<const Work*>(context))(tasks);
  };
  run_parallel(threads, count, call, &work);
}

}  // namespace envoi::cpu
