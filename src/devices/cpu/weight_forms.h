#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "devices/cpu/memory.h"
#include "runtime/weight_cache.h"

namespace envoi::cpu {

/// The weights that a device's plans share, each in the forms that kernels want.
class WeightForms {
 public:
  enum class Form : std::uint8_t {
    Float,
    Panels,
    PairPanels,
    Depthwise,
    Winograd,
    WinogradGuard,
    Quantized,
    IntegerPanels,
    IsFinite
  };
  using Measure = std::function<std::size_t(const std::byte* stored)>;
  using Fill = std::function<void(std::byte* to, const std::byte* stored)>;

  /// The weight as it is. Like every result here, it is valid as long as the weight lives.
  const std::byte* stored(const ir::WeightPtr& weight);

  /// `bytes` that `fill` makes of the weight, once for each form and `details`.
  const std::byte* derived(const ir::WeightPtr& weight, Form form, ir::Dims details,
                           std::size_t bytes, const Fill& fill,
                           std::vector<ir::WeightPtr> other_sources = {});

  /// The same, where the size depends on the weight's contents.
  const std::byte* derived(const ir::WeightPtr& weight, Form form, ir::Dims details,
                           const Measure& measure, const Fill& fill,
                           std::vector<ir::WeightPtr> other_sources = {});

  /// Frees what was made of weights that no longer exist.
  void sweep() { cache_.sweep(); }

 private:
  std::shared_ptr<std::byte> allocate(std::size_t bytes);

  runtime::WeightCache<ir::Bytes> cache_;
  std::weak_ptr<Memory> slab_;
  Layout slab_parts_;
};

}  // namespace envoi::cpu
