#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <tuple>

#include "fusion/schedule.h"

namespace envoi::cuda {

/// A map that keeps no weight alive. A dead key never equals a new weight at the same address.
template <class Value>
using ByWeight = std::map<std::weak_ptr<const ir::Weight>, Value, std::owner_less<>>;

/// Weights in the layouts that kernels want. Asking twice gives the same Weight, so that the plans
/// of a model share one copy on the GPU.
class PackedWeights {
 public:
  /// The elements of `view` of `weight` as a matrix, with a row for each entry of the first axis.
  /// Zeros pad the rows to `pitch` elements. It can be read only while `weight` lives.
  ir::WeightPtr pack(const ir::WeightPtr& weight, const fusion::View& view, std::int64_t pitch);

  /// Drops what was made of weights that no longer exist.
  void sweep();

 private:
  /// A view's offset, sizes and strides, and the pitch.
  using Layout = std::tuple<std::int64_t, ir::Dims, ir::Dims, std::int64_t>;

  ByWeight<std::map<Layout, ir::WeightPtr>> packed_;
};

}  // namespace envoi::cuda
