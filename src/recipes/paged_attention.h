#pragma once

#include <functional>

#include "ir/value.h"

namespace envoi::recipes {

using DenseAttention = std::function<ir::Value(const ir::Attention&, const ir::Values&)>;

/// Cuts the spans into tiles of their mean length, and gathers the pages of each. `attend` applies
/// the soft cap.
ir::Value paged_attention(const ir::PagedAttention& op, const ir::Values& inputs,
                          const DenseAttention& attend);

}  // namespace envoi::recipes
