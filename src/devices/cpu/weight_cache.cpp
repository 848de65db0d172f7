#include "devices/cpu/weight_cache.h"

#include <utility>

#include "devices/cpu/memory.h"

namespace envoi::cpu {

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
  const auto memory = std::make_shared<Memory>(bytes);
  fill(memory->data(), source.get());
  entries_[std::move(key)] = {weight, ir::Bytes(memory, memory->data())};
  return memory->data();
}

void WeightCache::sweep() {
  std::erase_if(entries_, [](const auto& entry) { return entry.second.weight.expired(); });
}

}  // namespace envoi::cpu
