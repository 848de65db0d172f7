#pragma once

#include <cstdint>
#include <vector>

#include "ir/graph.h"

namespace envoi::mlx_device {

/// When a node's result takes the node's type. A product in a half type should not be rounded
/// before its bias is added, since the two may cancel.
enum class Rounding : std::uint8_t {
  AtOnce,
  /// A product or a view of one, on its way to a sum. It stays as wide as MLX's kernel gave it.
  Later,
  /// A Matmul that the Add of which it is the first operand computes.
  InSum,
};

/// For each node.
std::vector<Rounding> choose_roundings(const ir::Graph& graph);

}  // namespace envoi::mlx_device
