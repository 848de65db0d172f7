#include "passes/matrix_stacks.h"

#include <algorithm>
#include <utility>

#include "passes/matching.h"

namespace envoi::passes {
namespace {

using ir::Value;

ir::Dims transposing_axes(std::int64_t rank) {
  ir::Dims axes = ir::identity_axes(rank);
  std::swap(axes[rank - 2], axes[rank - 1]);
  return axes;
}

bool is_transpose(Value x) {
  const auto* permute = x.node().as<ir::Permute>();
  return permute != nullptr && permute->axes == transposing_axes(x.rank());
}

/// If x is a broadcast along its last leading axis alone.
std::optional<Repetition> broadcast_repetition(Value x) {
  if (!x.node().is<ir::Broadcast>() || x.rank() < 3) {
    return std::nullopt;
  }
  ir::Shape single = x.shape();
  const ir::Size copies = std::exchange(single[x.rank() - 3], 1);
  if (x.input(0).shape() != single || !copies.is_literal() || copies.value() < 2) {
    return std::nullopt;
  }
  single.erase(single.end() - 3);
  return Repetition{reshape_once(x.input(0), single), copies.value()};
}

}  // namespace

ir::Shape stack_shape(ir::Shape leading, Value x) {
  leading.insert(leading.end(), x.shape().end() - 2, x.shape().end());
  return leading;
}

ir::Shape leading_sizes(Value x) {
  return {x.shape().begin(), x.shape().end() - 2};
}

Value before_restacking(Value x) {
  for (int skipped = 0; skipped < kMaxSkipped && x.node().is<ir::Reshape>(); ++skipped) {
    const Value source = x.input(0);
    if (source.rank() < 2 || stack_shape({}, source) != stack_shape({}, x)) {
      break;
    }
    x = source;
  }
  return x;
}

Value transpose_matrices(Value x) {
  return permute_once(x, transposing_axes(x.rank()));
}

std::optional<Repetition> find_repetition(Value x) {
  x = before_restacking(x);
  if (!is_transpose(x)) {
    return broadcast_repetition(x);
  }
  std::optional<Repetition> found = broadcast_repetition(before_restacking(x.input(0)));
  if (found) {
    found->distinct = transpose_matrices(found->distinct);
  }
  return found;
}

}  // namespace envoi::passes
