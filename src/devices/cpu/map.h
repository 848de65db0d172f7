#pragma once

#include <memory>

#include "devices/cpu/plan.h"

namespace envoi::cpu {

/// Null unless the graph is one tile program.
std::unique_ptr<runtime::Map> make_map(const ir::Graph& graph, Resources& resources);

}  // namespace envoi::cpu
