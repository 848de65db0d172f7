#pragma once

#include <optional>

#include "devices/mlx/call.h"

/// A paged cache on MLX, which has no kernel that follows a table. The host reads the table, so a
/// sequence whose pages are neighbours is attended to where it lies. Other keys are gathered first.
namespace envoi::mlx_device {

/// A pool operand of PagedAttention as [N, P, G, ...], if the graph has it in that form.
std::optional<ir::ValueId> positions_first(const ir::Graph& graph, ir::ValueId pool);

/// For a Scatter of rows by (page, offset) or by slot: the input that it updates, through any
/// earlier ones.
std::optional<ir::ValueId> written_input(const ir::Graph& graph, ir::ValueId id);

/// Does such a Scatter in the memory of `pool`. The result has its pages and rows as one axis.
mx::array write_rows(const ir::Node& node, const ArrayBuffer& pool, Call& call);

/// The result may be of a wider type than the node's.
mx::array paged_attention(const ir::Node& node, Call& call);

}  // namespace envoi::mlx_device
