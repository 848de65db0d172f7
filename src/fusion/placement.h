#pragma once

#include <optional>
#include <unordered_map>

#include "fusion/grouping.h"

namespace envoi::fusion {

/// The operands of a Concat that lie inside it. Their steps write there, and their readers read
/// there, so nothing is copied.
class Placements {
 public:
  /// Drops the groups that would have copied those operands.
  Placements(const ir::Graph& graph, const Target& target, Grouping& grouping);

  /// The value whose buffer holds this one. Most hold themselves.
  [[nodiscard]] ir::ValueId holder(ir::ValueId value) const;
  /// Where in that buffer an element lies, or a view of the value.
  [[nodiscard]] Index locate(ir::ValueId value, Index position) const;
  [[nodiscard]] std::optional<View> locate(ir::ValueId value, const View& view) const;

 private:
  struct Place {
    ir::ValueId concat;
    std::size_t part;
  };

  /// Whether every kernel can reach the value where it now lies.
  [[nodiscard]] bool suits_anchors(ir::ValueId value, const Target& target,
                                   const Grouping& grouping) const;

  const ir::Graph& graph_;
  std::unordered_map<ir::ValueId, Place> places_;
};

/// Whether a Concat joins the channels of pictures, of which a convolution or a pool gives one.
bool joins_channels(const ir::Graph& graph, const ir::Node& node);

/// Where such a Concat begins with all the operands of an earlier one, as in a DenseNet, it takes
/// that one instead. Each can then lie inside the next.
ir::Graph nest_concats(const ir::Graph& graph);

}  // namespace envoi::fusion
