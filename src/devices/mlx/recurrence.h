#pragma once

#include "devices/mlx/call.h"

namespace envoi::mlx_device {

/// A Recurrence, or a PagedRecurrence, whose spans and slots it reads on the host.
mx::array recurrence(const ir::Node& node, Call& call);

}  // namespace envoi::mlx_device
