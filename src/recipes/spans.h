#pragma once

#include <cstdint>

#include "ir/value.h"

/// For graphs that look things up by the spans of a flat batch of tokens.
namespace envoi::recipes {

/// The columns of the spans of PagedAttention.
enum SpanField : std::uint8_t { kFirstToken, kCount, kFirstPosition };

inline ir::Value take(ir::Value rows, ir::Value numbers) {
  return emit(ir::Gather{}, {rows, numbers});
}

/// Repeats each element of a value along the further axes of `shape`.
inline ir::Value spread(ir::Value x, const ir::Shape& shape) {
  ir::Shape aligned = x.shape();
  aligned.resize(shape.size(), 1);
  return broadcast(reshape(x, aligned), shape);
}

}  // namespace envoi::recipes
