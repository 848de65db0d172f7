#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "devices/cuda/system/driver.h"
#include "runtime/device.h"

namespace envoi::cuda {

/// Every allocation starts at a multiple of this.
inline constexpr std::size_t kAlignment = 256;

constexpr std::size_t aligned(std::size_t bytes) {
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

inline CUdeviceptr address_of(const void* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

inline std::byte* pointer_to(CUdeviceptr address) {
  return reinterpret_cast<std::byte*>(address);
}

struct MemoryDeleter {
  CUcontext context = current_context();

  void operator()(std::byte* memory) const;
};
/// Memory on the GPU. Freeing it waits for the GPU to be idle.
using Memory = std::unique_ptr<std::byte, MemoryDeleter>;

/// Zeroes the first `bytes` of it, and waits for that.
void clear(const Memory& memory, std::size_t bytes, CUstream stream);

/// Allocates a device's memory, and keeps freed buffers for later calls. A kept buffer goes only to
/// work on the stream that it was allocated for, which runs after whatever still uses it there.
class Allocator : public std::enable_shared_from_this<Allocator> {
 public:
  /// These throw DeviceError if the GPU is out of memory.
  Memory allocate(std::size_t bytes);
  /// The zeros are there on return.
  Memory allocate_zeros(std::size_t bytes, CUstream stream);
  runtime::BufferPtr allocate_buffer(std::size_t bytes, CUstream stream);
  /// Frees the kept buffers.
  void trim();

 private:
  /// A stream's id, which unlike its handle is never used again, and a size.
  using Key = std::pair<std::uint64_t, std::size_t>;
  class PooledBuffer;

  /// It may be of a somewhat larger size, which `key` then gets.
  Memory take(Key& key);
  void keep(const Key& key, Memory memory);

  std::mutex mutex_;
  std::multimap<Key, Memory> kept_;
  std::size_t kept_bytes_ = 0;
};

inline constexpr std::uint64_t kDefaultStreamId = std::numeric_limits<std::uint64_t>::max();

std::uint64_t stream_id(CUstream stream);

}  // namespace envoi::cuda
