#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>

namespace envoi::mlx_device {

/// False in a forked process, which lacks MLX's threads.
bool is_original_process();

/// A thread that lives as long as the process and makes MLX calls for others.
///
/// MLX ties streams, settings and compiled graphs to the thread that made them, and never frees a
/// stream. A model may be called from any thread, so it keeps one worker instead.
class Worker {
 public:
  /// One of a few workers, in turn, so that different models can run at the same time.
  static Worker& next();

  /// Waits for `task`. An exception from MLX comes back as a DeviceError.
  void run(const std::function<void()>& task);

 private:
  Worker();
  [[noreturn]] void serve();

  std::mutex mutex_;
  std::condition_variable has_tasks_;
  std::deque<std::packaged_task<void()>> tasks_;
};

}  // namespace envoi::mlx_device
