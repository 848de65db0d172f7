#pragma once

#include <cstdint>
#include <map>
#include <tuple>

#include "fusion/schedule.h"

namespace envoi::cuda {

/// Weights in the layouts that kernels want. Asking twice gives the same Weight, so that the plans
/// of a model share one copy on the GPU.
class PackedWeights {
 public:
  /// The elements of `view` of `weight` as a matrix, with a row for each entry of the first axis.
  /// Zeros pad the rows to `pitch` elements.
  ir::WeightPtr pack(const ir::WeightPtr& weight, const fusion::View& view, std::int64_t pitch);

 private:
  using Key = std::tuple<ir::WeightPtr, std::int64_t, ir::Dims, ir::Dims, std::int64_t>;

  std::map<Key, ir::WeightPtr> packed_;
};

}  // namespace envoi::cuda
