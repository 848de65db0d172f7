#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <tuple>

#include "devices/cpu/memory.h"
#include "ir/weight.h"

namespace envoi::cpu {

/// The weights that a device's plans share, each in the forms that kernels want.
class WeightCache {
 public:
  enum class Form : std::uint8_t {
    Stored,
    Float,
    Panels,
    Depthwise,
    Winograd,
    WinogradGuard,
    Quantized,
    IsFinite
  };
  using Fill = std::function<void(std::byte* to, const std::byte* stored)>;

  /// The weight as it is. Like every result here, it is valid as long as the weight lives.
  const std::byte* stored(const ir::WeightPtr& weight);

  /// `bytes` that `fill` makes of the weight, once for each form and `details`.
  const std::byte* derived(const ir::WeightPtr& weight, Form form, ir::Dims details,
                           std::size_t bytes, const Fill& fill);

  /// Frees what was made of weights that no longer exist.
  void sweep();

 private:
  struct Entry {
    std::weak_ptr<const ir::Weight> weight;
    ir::Bytes bytes;
  };
  using Key = std::tuple<const ir::Weight*, Form, ir::Dims>;

  [[nodiscard]] ir::Bytes find(const Key& key) const;
  std::shared_ptr<std::byte> allocate(std::size_t bytes);

  std::map<Key, Entry> entries_;
  std::weak_ptr<Memory> slab_;
  Layout slab_parts_;
};

}  // namespace envoi::cpu
