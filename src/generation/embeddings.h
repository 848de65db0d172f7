#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "generation/batch.h"

namespace envoi::generation {

/// For each token of the spans, `width` floats: what its request gives it, or else zeros.
std::vector<float> embeddings_of(std::span<const Span> spans, std::int64_t width);

}  // namespace envoi::generation
