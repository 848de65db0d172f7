#include "devices/cpu/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <utility>

#include "devices/cpu/kernels.h"
#include "ir/text.h"

namespace envoi::cpu {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20U;
/// The heap would not give these back to the system when they are freed.
constexpr std::size_t kSmallestMapped = std::size_t{256} << 10U;
constexpr std::size_t kSlack = kBlock * sizeof(double);

// The heap reuses small blocks well enough.
constexpr std::size_t kSmallestPooled = std::size_t{64} << 10U;
constexpr std::size_t kMostIdleBytes = std::size_t{512} << 20U;
constexpr std::size_t kMostIdleBuffers = 64;

/// The start of `bytes` in the mapping that are backed by huge pages, if the system has any.
void* take_huge_pages(void* mapping, std::size_t mapped, std::size_t bytes) {
  void* data = std::align(kHugePage, bytes, mapping, mapped);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return data;
}

/// Linux grants more memory than it has, and kills the process that goes on to use it.
std::atomic<std::size_t> mapped_in_all = 0;

std::size_t machine_bytes() {
  static const std::size_t kBytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return kBytes;
}

/// Null if that would be more than the machine has.
void* map_pages(std::size_t bytes) {
  if (mapped_in_all.fetch_add(bytes) + bytes <= machine_bytes()) {
    void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages != MAP_FAILED) {
      return pages;
    }
  }
  mapped_in_all -= bytes;
  return nullptr;
}

class PooledBuffer : public runtime::Buffer {
 public:
  PooledBuffer(Memory memory, std::size_t bytes, std::weak_ptr<BufferPool> pool)
      : Buffer(memory.data(), bytes, Space::Host),
        memory_(std::move(memory)),
        pool_(std::move(pool)) {}

  ~PooledBuffer() override {
    if (const auto pool = pool_.lock()) {
      pool->give_back(std::move(memory_));
    }
  }

 private:
  Memory memory_;
  std::weak_ptr<BufferPool> pool_;
};

}  // namespace

void require_room(std::size_t bytes) {
  if (bytes > machine_bytes()) {
    throw DeviceError(ir::text("cpu: out of memory: ", bytes,
                               " bytes are needed, and the machine has ", machine_bytes()));
  }
}

Memory::Memory(std::size_t bytes) : bytes_(bytes) {
  if (bytes < kSmallestMapped) {
    void* data = std::aligned_alloc(kAlignment, round_up(bytes + kSlack, kAlignment));
    data_ = {static_cast<std::byte*>(data), Release{nullptr, 0}};
  } else {
    require_room(bytes);
    const std::size_t padding = bytes < kHugePage ? 0 : kHugePage;
    const std::size_t mapped = bytes + kSlack + padding;
    if (void* mapping = map_pages(mapped)) {
      void* data = padding == 0 ? mapping : take_huge_pages(mapping, mapped, bytes);
      data_ = {static_cast<std::byte*>(data), Release{mapping, mapped}};
    }
  }
  if (!data_) {
    throw DeviceError(ir::text("cpu: out of memory while allocating ", bytes, " bytes"));
  }
}

void Memory::Release::operator()(std::byte* data) const {
  if (mapping != nullptr) {
    munmap(mapping, mapped_bytes);
    mapped_in_all -= mapped_bytes;
  } else {
    std::free(data);
  }
}

std::size_t Layout::reserve(std::size_t bytes) {
  require_room(bytes);
  const std::size_t offset = bytes_;
  bytes_ += round_up(bytes, kAlignment);
  return offset;
}

runtime::BufferPtr BufferPool::allocate(std::size_t bytes) {
  if (bytes < kSmallestPooled) {
    return std::make_shared<PooledBuffer>(Memory(bytes), bytes, std::weak_ptr<BufferPool>());
  }
  return std::make_shared<PooledBuffer>(take(bytes), bytes, weak_from_this());
}

// Neither of these waits: in a forked child, the thread that holds the lock may be gone.
Memory BufferPool::take(std::size_t bytes) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    return Memory(bytes);
  }
  const auto fits = [bytes](const Memory& memory) {
    return memory.bytes() >= bytes && memory.bytes() / 2 < bytes;
  };
  const auto found = std::find_if(idle_.rbegin(), idle_.rend(), fits);
  if (found != idle_.rend()) {
    Memory memory = std::move(*found);
    idle_.erase(std::next(found).base());
    idle_bytes_ -= memory.bytes();
    return memory;
  }
  // Making room first keeps the pool from raising the peak.
  for (std::size_t freed = 0; freed < bytes && !idle_.empty();) {
    freed += drop_oldest();
  }
  return Memory(bytes);
}

void BufferPool::give_back(Memory memory) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    return;
  }
  idle_bytes_ += memory.bytes();
  idle_.push_back(std::move(memory));
  while (idle_bytes_ > kMostIdleBytes || idle_.size() > kMostIdleBuffers) {
    drop_oldest();
  }
}

std::size_t BufferPool::drop_oldest() {
  const std::size_t bytes = idle_.front().bytes();
  idle_.pop_front();
  idle_bytes_ -= bytes;
  return bytes;
}

}  // namespace envoi::cpu
