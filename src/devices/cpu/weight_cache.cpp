#include "devices/cpu/weight_cache.h"

#include <algorithm>
#include <utility>

namespace envoi::cpu {
namespace {

// Weights that are smaller than a huge page share some, since on small pages they stream at half
// the speed. Only the part of a slab that is in use takes memory.
constexpr std::size_t kSmallestInSlab = std::size_t{64} << 10U;
constexpr std::size_t kLargestInSlab = std::size_t{16} << 20U;
constexpr std::size_t kSlabBytes = std::size_t{64} << 20U;
/// Reading a weight in a mapped file can make megabytes around it resident.
constexpr std::size_t kSmallestKeptMapped = std::size_t{256} << 10U;

}  // namespace

ir::Bytes WeightCache::find(const Key& key) const {
  const auto found = entries_.find(key);
  // A new weight may have the address of a dead one.
  return found != entries_.end() && !found->second.weight.expired() ? found->second.bytes : nullptr;
}

const std::byte* WeightCache::stored(const ir::WeightPtr& weight) {
  const Key key(weight.get(), Form::Stored, {});
  ir::Bytes bytes = find(key);
  if (!bytes) {
    bytes = weight->read();
    if (const std::size_t size = weight->type.bytes(); size < kSmallestKeptMapped) {
      const std::shared_ptr<std::byte> copy = allocate(size);
      std::copy_n(bytes.get(), size, copy.get());
      bytes = copy;
    }
    entries_[key] = {weight, bytes};
  }
  return bytes.get();
}

const std::byte* WeightCache::derived(const ir::WeightPtr& weight, Form form, ir::Dims details,
                                      std::size_t bytes, const Fill& fill) {
  Key key(weight.get(), form, std::move(details));
  if (const ir::Bytes known = find(key)) {
    return known.get();
  }
  // Read anew even if it is kept as stored, since letting go of it frees a mapped file's pages.
  const ir::Bytes source = weight->read();
  const std::shared_ptr<std::byte> memory = allocate(bytes);
  fill(memory.get(), source.get());
  entries_[std::move(key)] = {weight, memory};
  return memory.get();
}

std::shared_ptr<std::byte> WeightCache::allocate(std::size_t bytes) {
  if (bytes < kSmallestInSlab || bytes > kLargestInSlab) {
    const auto memory = std::make_shared<Memory>(bytes);
    return {memory, memory->data()};
  }
  std::shared_ptr<Memory> slab = slab_.lock();
  if (!slab || slab_parts_.bytes() + bytes > kSlabBytes) {
    slab_ = slab = std::make_shared<Memory>(kSlabBytes);
    slab_parts_ = {};
  }
  return {slab, slab->data() + slab_parts_.reserve(bytes)};
}

void WeightCache::sweep() {
  std::erase_if(entries_, [](const auto& entry) { return entry.second.weight.expired(); });
}

}  // namespace envoi::cpu
