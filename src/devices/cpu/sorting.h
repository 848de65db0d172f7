#pragma once

#include <cstddef>
#include <cstdint>

#include "envoi/tensor.h"

namespace envoi::cpu {

/// Asks for the places from `start` to `start + count - 1` of a row's stable order.
struct Ranking {
  std::int64_t length = 0;
  std::int64_t start = 0;
  std::int64_t count = 0;

  [[nodiscard]] std::size_t scratch_bytes() const;
};

using Rank = void (*)(std::int64_t* positions, const void* values, const Ranking& ranking,
                      void* scratch);

/// For the dtypes that `wide_type` gives.
Rank find_rank(DType dtype, bool descending);

}  // namespace envoi::cpu
