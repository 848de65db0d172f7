#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "ir/type.h"
#include "runtime/device.h"

namespace envoi::generation {

/// Buffers on a device that grow together, each with a part of every page or of every slot.
class Pools {
 public:
  /// What each pool holds of one item.
  explicit Pools(std::vector<ir::Type> types) : types_(std::move(types)), buffers_(types_.size()) {}

  [[nodiscard]] std::size_t item_bytes() const;
  [[nodiscard]] std::int64_t capacity() const { return capacity_; }
  [[nodiscard]] std::size_t allocated_bytes() const { return capacity_ * item_bytes(); }
  [[nodiscard]] std::vector<runtime::BufferPtr>& buffers() { return buffers_; }

  /// Makes sure that the items below `wanted` exist. There will never be more than `most`.
  /// `is_for_spares` says that there would be room for all that are held.
  void reserve(runtime::Device& device, std::int64_t wanted, std::int64_t most, bool is_for_spares);
  /// After a failure, which ends every reply.
  void forget() { capacity_ = 0; }

 private:
  std::vector<ir::Type> types_;
  std::vector<runtime::BufferPtr> buffers_;
  std::int64_t capacity_ = 0;
};

}  // namespace envoi::generation
