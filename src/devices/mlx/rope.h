#pragma once

#include <map>
#include <optional>

#include "devices/mlx/storage.h"
#include "ir/value.h"

namespace envoi::mlx_device {

/// The angles of a rotary embedding (RoPE), in the form that MLX's kernel takes.
struct Angles {
  /// An int32 for each token. The matcher adds this node to the end of the graph.
  ir::ValueId positions;
  /// The reciprocal of the angle by which one position turns each pair.
  mx::array periods;
};

/// It pairs the two halves of each head.
struct Rope {
  /// Its elements are in the order of [tokens, heads, size].
  ir::ValueId x;
  Angles angles;
};

/// Finds what `passes::recognize_rope` leaves. Only a half type qualifies, since MLX's kernel
/// divides by periods and takes Metal's fast sines, which are short of float32's accuracy.
class RopeMatcher {
 public:
  std::optional<Rope> match(ir::Value value);

 private:
  /// By the tables of cosines and sines and the size of a head. Layers share the tables.
  std::map<ir::Dims, std::optional<Angles>> angles_;
};

/// Gives [tokens, heads, 1, size].
mx::array rope(const mx::array& x, const mx::array& positions, const mx::array& periods);

}  // namespace envoi::mlx_device
