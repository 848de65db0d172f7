#pragma once

#include <cstdint>

#include "fusion/schedule.h"
#include "runtime/weight_cache.h"

namespace envoi::cuda {

/// Weights in the layouts that kernels want. Asking twice gives the same Weight, so that the plans
/// of a model share one copy on the GPU.
class PackedWeights {
 public:
  /// The elements of `view` of `weight` as a matrix, with a row for each entry of the first axis.
  /// Zeros pad the rows to `pitch` elements. It can be read only while `weight` lives.
  ir::WeightPtr pack(const ir::WeightPtr& weight, const bound::View& view, std::int64_t pitch);

  /// A large float32 weight in the half type that holds it exactly, and null for any other. The
  /// first call reads `weight`, and the result can be read only while that lives.
  ir::WeightPtr narrow(const ir::WeightPtr& weight);

  /// Drops what was made of weights that no longer exist.
  void sweep();

 private:
  runtime::WeightCache<ir::WeightPtr> narrowed_;
  runtime::WeightCache<ir::WeightPtr> packed_;
};

}  // namespace envoi::cuda
