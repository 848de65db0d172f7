#include "devices/cuda/system/memory.h"

#include <algorithm>
#include <bit>
#include <iterator>

namespace envoi::cuda {
namespace {

constexpr std::size_t kMaxKeptBytes = std::size_t{1} << 30U;

/// There are eight sizes between two powers of two, so that similar shapes share buffers.
std::size_t size_class(std::size_t bytes) {
  const std::size_t step = std::max(kAlignment, std::bit_floor(bytes) / 8);
  return bytes > kMaxKeptBytes ? bytes : (bytes + step - 1) / step * step;
}

}  // namespace

class Allocator::PooledBuffer final : public runtime::Buffer {
 public:
  PooledBuffer(std::shared_ptr<Allocator> allocator, Key key, Memory memory, std::size_t bytes)
      : Buffer(memory.get(), bytes, Space::Cuda),
        allocator_(std::move(allocator)),
        key_(std::move(key)),
        memory_(std::move(memory)) {}

  ~PooledBuffer() override { allocator_->keep(key_, std::move(memory_)); }

 private:
  std::shared_ptr<Allocator> allocator_;
  Key key_;
  Memory memory_;
};

void MemoryDeleter::operator()(std::byte* memory) const {
  const ContextScope scope(context);
  driver().cuMemFree(address_of(memory));
}

void clear(const Memory& memory, std::size_t bytes, CUstream stream) {
  check(driver().cuMemsetD8Async(address_of(memory.get()), 0, bytes, stream), "clear memory");
  synchronize(stream);
}

Memory Allocator::allocate(std::size_t bytes) {
  CUdeviceptr address = 0;
  const auto attempt = [&] { return driver().cuMemAlloc(&address, std::max(bytes, kAlignment)); };
  CUresult result = attempt();
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    trim();
    result = attempt();
  }
  check(result, ir::text("allocate ", bytes, " bytes on the GPU"));
  return Memory(pointer_to(address));
}

Memory Allocator::allocate_zeros(std::size_t bytes, CUstream stream) {
  Memory memory = allocate(bytes);
  clear(memory, bytes, stream);
  return memory;
}

runtime::BufferPtr Allocator::allocate_buffer(std::size_t bytes, CUstream stream) {
  Key key{stream_id(stream), size_class(bytes)};
  Memory memory = take(key);
  if (memory == nullptr) {
    memory = allocate(key.second);
  }
  return std::make_shared<PooledBuffer>(shared_from_this(), key, std::move(memory), bytes);
}

void Allocator::trim() {
  const std::scoped_lock lock(mutex_);
  kept_.clear();
  kept_bytes_ = 0;
}

Memory Allocator::take(Key& key) {
  const std::scoped_lock lock(mutex_);
  // Sizes that keep changing would otherwise leave a buffer in every class.
  const auto smallest = kept_.lower_bound(key);
  if (smallest == kept_.end() || smallest->first > Key{key.first, key.second / 2 * 3}) {
    return nullptr;
  }
  key = smallest->first;
  // The latest kept is the likeliest to be where a plan's last call had it.
  const auto entry = std::prev(kept_.upper_bound(key));
  kept_bytes_ -= key.second;
  return std::move(kept_.extract(entry).mapped());
}

void Allocator::keep(const Key& key, Memory memory) {
  const std::scoped_lock lock(mutex_);
  if (key.second > kMaxKeptBytes) {
    return;
  }
  if (kept_bytes_ + key.second > kMaxKeptBytes) {
    kept_.clear();
    kept_bytes_ = 0;
  }
  kept_bytes_ += key.second;
  kept_.emplace(key, std::move(memory));
}

std::uint64_t stream_id(CUstream stream) {
  if (stream == nullptr) {
    return kDefaultStreamId;
  }
  unsigned long long id = 0;
  check(driver().cuStreamGetId(stream, &id), "identify the caller's stream");
  return id;
}

}  // namespace envoi::cuda
