#include "devices/cpu/weight_forms.h"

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

const std::byte* WeightForms::stored(const ir::WeightPtr& weight) {
  const auto read = [&]() -> ir::Bytes {
    ir::Bytes bytes = weight->read();
    const std::size_t size = weight->type.bytes();
    if (size >= kSmallestKeptMapped) {
      return bytes;
    }
    const std::shared_ptr<std::byte> copy = allocate(size);
    std::copy_n(bytes.get(), size, copy.get());
    return copy;
  };
  return cache_.find_or_make({{weight}}, read).get();
}

const std::byte* WeightForms::derived(const ir::WeightPtr& weight, Form form, ir::Dims details,
                                      std::size_t bytes, const Fill& fill,
                                      std::vector<ir::WeightPtr> other_sources) {
  const Measure measure = [bytes](const std::byte* /*stored*/) { return bytes; };
  return derived(weight, form, std::move(details), measure, fill, std::move(other_sources));
}

const std::byte* WeightForms::derived(const ir::WeightPtr& weight, Form form, ir::Dims details,
                                      const Measure& measure, const Fill& fill,
                                      std::vector<ir::WeightPtr> other_sources) {
  const auto make = [&]() -> ir::Bytes {
    // Read anew even if it is kept as stored, since letting go of it frees a mapped file's pages.
    const ir::Bytes source = weight->read();
    const std::shared_ptr<std::byte> memory = allocate(measure(source.get()));
    fill(memory.get(), source.get());
    return memory;
  };
  other_sources.push_back(weight);
  details.push_back(static_cast<std::int64_t>(form));
  return cache_.find_or_make({std::move(other_sources), std::move(details)}, make).get();
}

std::shared_ptr<std::byte> WeightForms::allocate(std::size_t bytes) {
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

}  // namespace envoi::cpu
