#include "generation/embeddings.h"

#include <algorithm>

namespace envoi::generation {

std::vector<float> embeddings_of(std::span<const Span> spans, std::int64_t width) {
  std::vector<float> rows;
  for (const Span& span : spans) {
    const std::size_t start = rows.size();
    rows.resize(start + span.tokens.size() * width);
    if (span.request->embeddings == nullptr) {
      continue;
    }
    const auto& [positions, given] = *span.request->embeddings;
    const auto first = std::ranges::lower_bound(positions, span.first_position);
    const auto end = std::ranges::lower_bound(positions, span.end_position());
    for (auto position = first; position != end; ++position) {
      std::copy_n(&given[(position - positions.begin()) * width], width,
                  &rows[start + (*position - span.first_position) * width]);
    }
  }
  return rows;
}

}  // namespace envoi::generation
