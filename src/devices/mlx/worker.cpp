#include "devices/mlx/worker.h"

#include <mlx/config.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "ir/text.h"

namespace envoi::mlx_device {
namespace {

constexpr std::size_t kWorkerCount = 4;

void require_original_process() {
  if (!is_original_process()) {
    throw DeviceError("mlx: MLX's threads do not survive fork(); start this process with spawn");
  }
}

}  // namespace

bool is_original_process() {
  static const pid_t original = getpid();
  return getpid() == original;
}

Worker& Worker::next() {
  require_original_process();
  static std::mutex mutex;
  // Never destroyed, since a model may be in use while the process exits.
  static std::array<Worker*, kWorkerCount> workers = {};
  static std::size_t turn = 0;
  const std::lock_guard lock(mutex);
  Worker*& worker = workers[turn++ % kWorkerCount];
  if (worker == nullptr) {
    worker = new Worker();
  }
  return *worker;
}

Worker::Worker() {
  std::thread([this] { serve(); }).detach();
}

void Worker::run(const std::function<void()>& task) {
  require_original_process();
  std::future<void> done;
  {
    const std::lock_guard lock(mutex_);
    done = tasks_.emplace_back(std::cref(task)).get_future();
  }
  has_tasks_.notify_one();
  try {
    done.get();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw DeviceError(ir::text("mlx: ", error.what()));
  }
}

void Worker::serve() {
  // MLX would otherwise multiply float32 matrices in TF32 on the GPUs that can. On Metal it would
  // run large 3x3 convolutions by Winograd's method, which spreads a large value over its tile.
  // On CUDA it would throw once it has seen a few hundred shapes of attention or convolution.
  const auto settings = mlx::core::config::scoped_update(
      {{"MLX_ENABLE_TF32", 0}, {"MLX_CONV_WINOGRAD", 0}, {"MLX_ENABLE_CACHE_THRASHING_CHECK", 0}});
  while (true) {
    std::unique_lock lock(mutex_);
    has_tasks_.wait(lock, [this] { return !tasks_.empty(); });
    std::packaged_task<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace envoi::mlx_device
