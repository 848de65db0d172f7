#include "fusion/placement.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <vector>

#include "fusion/views.h"
#include "ir/division.h"
#include "ir/rewrite.h"

namespace envoi::fusion {
namespace {

using ir::ValueId;

/// Enough for a bias, a residual, an activation and the views that interleave phases.
constexpr int kMaxVisits = 48;

/// Whether a convolution or a pool is among the nearest anchors that the value is computed from.
bool comes_from_windows(const ir::Graph& graph, ValueId value) {
  std::vector<ValueId> found = {value};
  for (std::size_t next = 0; next < found.size() && next < kMaxVisits; ++next) {
    const ir::Node& node = graph[found[next]];
    if (node.is<ir::Convolution, ir::Pool>()) {
      return true;
    }
    if (!node.traits().is_anchor() && !node.is<ir::Broadcast>()) {
      found.insert(found.end(), node.inputs.begin(), node.inputs.end());
    }
  }
  return false;
}

}  // namespace

Placements::Placements(const ir::Graph& graph, const Target& target, Grouping& grouping)
    : graph_(graph) {
  const auto is_output = [&](ValueId value) {
    return std::ranges::any_of(
        graph.outputs(), [&](ValueId output) { return skip_reshapes(graph, output) == value; });
  };
  // A Concat finds its own place before its operands do.
  for (const Group& group : grouping.groups | std::views::reverse) {
    const ir::Node& owner = graph[group.owner];
    if (!group.part || !target.holds_operands(graph, owner)) {
      continue;
    }
    const ValueId value = skip_reshapes(graph, owner.inputs[*group.part]);
    if (!grouping.stored[value] || graph[value].is<ir::Input, ir::Constant, ir::Scatter>() ||
        is_output(value) || places_.contains(value)) {
      continue;
    }
    places_.emplace(value, Place{group.owner, *group.part});
    if (!suits_anchors(value, target, grouping)) {
      places_.erase(value);
    }
  }
  std::erase_if(grouping.groups, [&](const Group& group) {
    if (!group.part || !graph[group.owner].is<ir::Concat>()) {
      return false;
    }
    const auto place = places_.find(skip_reshapes(graph, graph[group.owner].inputs[*group.part]));
    return place != places_.end() && place->second.concat == group.owner &&
           place->second.part == group.part;
  });
}

bool Placements::suits_anchors(ValueId value, const Target& target,
                               const Grouping& grouping) const {
  for (const Group& group : grouping.groups) {
    if (!group.anchor) {
      continue;
    }
    const ir::Node& anchor = graph_[*group.anchor];
    if (group.anchor == value && target.epilogue(graph_, anchor) == Epilogue::None) {
      return false;
    }
    std::size_t position = has_prologue(anchor) ? 1 : 0;
    for (const Operand& operand : group.operands) {
      if (operand.base == value) {
        const std::optional<View> view = locate(value, operand.view);
        if (!view || !target.reads(graph_, anchor, position, *view)) {
          return false;
        }
      }
      ++position;
    }
  }
  return true;
}

ValueId Placements::holder(ValueId value) const {
  while (places_.contains(value)) {
    value = places_.at(value).concat;
  }
  return value;
}

Index Placements::locate(ValueId value, Index position) const {
  while (places_.contains(value)) {
    const Place& place = places_.at(value);
    position = position_in_concat(graph_, graph_[place.concat], place.part, position);
    value = place.concat;
  }
  return position;
}

std::optional<View> Placements::locate(ValueId value, const View& view) const {
  if (!places_.contains(value)) {
    return view;
  }
  return view_at(locate(value, position_in(view)), view.dtype, view.dims);
}

bool joins_channels(const ir::Graph& graph, const ir::Node& node) {
  // Every operand must start at a whole pack of the narrowest float.
  constexpr std::int64_t kAlignment = 8;
  const auto is_aligned = [&](ValueId input) {
    return is_multiple(graph[input].type.shape.back(), kAlignment);
  };
  const auto is_picture = [&](ValueId input) { return comes_from_windows(graph, input); };
  const auto* concat = node.as<ir::Concat>();
  return concat != nullptr && concat->axis + 1 == std::ssize(node.type.shape) &&
         std::ranges::all_of(node.inputs, is_aligned) &&
         std::ranges::any_of(node.inputs, is_picture);
}

ir::Graph nest_concats(const ir::Graph& graph) {
  const auto may_nest = [&](const ir::Node& node) {
    return node.inputs.size() > 2 && joins_channels(graph, node);
  };
  if (std::ranges::none_of(graph, may_nest)) {
    return graph;
  }
  std::map<std::vector<ValueId>, ir::Value> by_operands;
  const auto rule = [&](ir::Graph& /*result*/, ValueId old,
                        ir::Values inputs) -> std::optional<ir::Value> {
    const ir::Node& node = graph[old];
    if (!joins_channels(graph, node)) {
      return std::nullopt;
    }
    for (std::vector<ValueId> prefix = node.inputs; prefix.size() > 2;) {
      prefix.pop_back();
      if (const auto earlier = by_operands.find(prefix); earlier != by_operands.end()) {
        inputs.erase(inputs.begin() + 1, inputs.begin() + std::ssize(prefix));
        inputs[0] = earlier->second;
        break;
      }
    }
    return by_operands.emplace(node.inputs, emit(node.op, inputs)).first->second;
  };
  return rewrite(graph, rule);
}

}  // namespace envoi::fusion
