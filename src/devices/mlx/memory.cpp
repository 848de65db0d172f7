#include "devices/mlx/memory.h"

#include <mlx/backend/metal/metal.h>
#include <mlx/device.h>
#include <mlx/memory.h>

#include <cstddef>
#include <mutex>

#include "devices/mlx/worker.h"

namespace envoi::mlx_device {
namespace {

namespace mx = ::mlx::core;

/// Freed memory may be one in so many bytes of MLX's limit.
constexpr std::size_t kFreedShare = 8;

struct Wiring {
  std::mutex mutex;
  int holders = 0;
  std::size_t earlier_limit = 0;
};

Wiring& wiring() {
  // Never destroyed, since a model may outlive it while the process exits.
  static auto* const state = new Wiring();
  return *state;
}

}  // namespace

void return_freed_memory() {
  if (is_original_process()) {
    mx::clear_cache();
  }
}

void bound_freed_memory() {
  if (mx::get_cache_memory() > mx::get_memory_limit() / kFreedShare) {
    mx::clear_cache();
  }
}

WiredMemory::WiredMemory() {
  const std::scoped_lock lock(wiring().mutex);
  if (wiring().holders == 0 && mx::metal::is_available()) {
    const auto& most = mx::device_info(mx::Device::gpu).at("max_recommended_working_set_size");
    wiring().earlier_limit = mx::set_wired_limit(std::get<std::size_t>(most));
  }
  ++wiring().holders;
}

WiredMemory::~WiredMemory() {
  if (!is_original_process()) {
    return;
  }
  const std::scoped_lock lock(wiring().mutex);
  if (--wiring().holders == 0 && mx::metal::is_available()) {
    mx::set_wired_limit(wiring().earlier_limit);
  }
}

}  // namespace envoi::mlx_device
