#pragma once

#include <functional>
#include <optional>

#include "ir/value.h"

/// A group norm has no operator. For fusion it is a LayerNorm, with no weights, of a view that
/// makes a row of each group. A target may run that where the channels lie, last.
namespace envoi::fusion {

/// That form, for x [pictures, pixels, groups, channels of a group].
ir::Value normalize_groups(ir::Value x, double epsilon);

/// Whether a target runs the norm of such an x.
using TakesGroupNorm = std::function<bool(const ir::Type& grouped)>;

/// Gives that form to what scales and shifts a value by its own mean and variance, as
/// group and instance norms do. No pass may follow, since it would merge the views.
ir::Graph recognize_group_norms(const ir::Graph& graph, const TakesGroupNorm& takes);

/// If the node is a LayerNorm of that form, the Permute that brings each group together.
std::optional<ir::ValueId> find_grouping_view(const ir::Graph& graph, const ir::Node& node);

/// Whether the node is the Permute that puts such a norm's channels last again.
bool ends_group_norm(const ir::Graph& graph, const ir::Node& node);

}  // namespace envoi::fusion
