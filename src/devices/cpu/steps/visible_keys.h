#pragma once

#include <algorithm>
#include <cstdint>

#include "devices/cpu/step.h"

namespace envoi::cpu {

/// Which keys each query of a CachedAttention sees.
class VisibleKeys {
 public:
  explicit VisibleKeys(const bound::Step& step)
      : positions_(&step.operands[3]),
        keys_(step.operands[1].dims[1]),
        window_(anchor_of<ir::CachedAttention>(step).window) {}

  [[nodiscard]] Range of(const Call& call, std::int64_t batch, std::int64_t query) const {
    const ir::Dims& strides = positions_->strides;
    const std::int64_t position = call.buffer<std::int64_t>(
        positions_->buffer)[positions_->offset + batch * strides[0] + query * strides[1]];
    if (position < 0) {
      return {};
    }
    const std::int64_t end = std::min(position, keys_ - 1) + 1;
    return {window_ == 0 ? 0 : std::clamp<std::int64_t>(position - window_ + 1, 0, end), end};
  }

  /// From the first key that any of the queries sees to the last.
  [[nodiscard]] Range of(const Call& call, std::int64_t batch, Range queries) const {
    Range all = of(call, batch, queries.begin);
    for (std::int64_t query = queries.begin + 1; query < queries.end; ++query) {
      const Range one = of(call, batch, query);
      all = {std::min(all.begin, one.begin), std::max(all.end, one.end)};
    }
    return all;
  }

 private:
  const bound::View* positions_;
  std::int64_t keys_;
  std::int64_t window_;
};

}  // namespace envoi::cpu
