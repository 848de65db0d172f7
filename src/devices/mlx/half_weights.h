#pragma once

#include "ir/graph.h"

namespace envoi::mlx_device {

/// Replaces each float32 matrix of a Matmul that a half type holds exactly by a Cast of such a
/// matrix. A Gather from it reads the half type too, so a tied embedding stays one copy.
ir::Graph keep_half_weights(const ir::Graph& graph);

}  // namespace envoi::mlx_device
