#pragma once

#include "ir/graph.h"

namespace envoi::mlx_device {

/// Metal's convolutions are told only the padding before each axis, and a depthwise one reads past
/// the end if there is more after it. That excess becomes a Pad.
ir::Graph pad_convolutions(const ir::Graph& graph);

}  // namespace envoi::mlx_device
