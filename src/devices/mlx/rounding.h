#pragma once

#include <vector>

#include "ir/graph.h"

namespace envoi::mlx_device {

/// Whether each node stays as wide as MLX's kernel gave it. Those that do are products in a half
/// type, or views of them, on their way to a bias with which they may cancel.
std::vector<bool> find_unrounded(const ir::Graph& graph);

}  // namespace envoi::mlx_device
