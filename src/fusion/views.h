#pragma once

#include <optional>
#include <vector>

#include "fusion/schedule.h"

/// What views do to the row-major position of an element.
namespace envoi::fusion {

std::vector<Index> unravel(const Index& position, const ir::Shape& dims);
Index ravel(const std::vector<Index>& coordinates, const ir::Shape& dims);

/// A position as (before, coordinate, after) around one axis.
struct AxisPosition {
  AxisPosition(const Index& position, const ir::Shape& dims, std::int64_t axis);

  /// The position with another coordinate, along an axis of another size.
  [[nodiscard]] Index moved_to(const Index& target, const ir::Size& size) const;

  ir::Size stride;
  Index before;
  Index coordinate;
  Index after;
};

/// Whether each element of the node's result is one of its only operand's.
bool is_plain_view(const ir::Node& node);

/// Where in its operand a plain view finds the element at `position`.
Index source_position(const ir::Graph& graph, const ir::Node& view, const Index& position);

/// Where a Permute or Roll puts its operand's element at `position`.
Index target_position(const ir::Graph& graph, const ir::Node& view, const Index& position);

/// Where a Concat puts the element at `position` of its operand `part`.
Index position_in_concat(const ir::Graph& graph, const ir::Node& concat, std::size_t part,
                         const Index& position);

/// The position of a view's element, whose coordinate along each axis is the variable of that id.
Index position_in(const View& view);
/// The reverse. Nothing if no strides give the position. The view's buffer is not set.
std::optional<View> view_at(const Index& position, DType dtype, const ir::Shape& dims);

ir::ValueId skip_reshapes(const ir::Graph& graph, ir::ValueId value);
ir::ValueId skip_plain_views(const ir::Graph& graph, ir::ValueId value);

/// `value`, taken in the shape `dims`, as strides over `skip_plain_views(value)`. Nothing if no
/// strides give it. The view's buffer is not set.
std::optional<View> strided_view(const ir::Graph& graph, ir::ValueId value, const ir::Shape& dims);

/// The shape in which an anchor takes an operand. A product by a matrix has one axis of rows.
ir::Shape operand_shape(const ir::Graph& graph, const ir::Node& anchor, std::size_t position);

inline View dense_view(DType dtype, const ir::Shape& dims) {
  return {-1, dtype, 0, dims, ir::row_major_strides(dims)};
}

}  // namespace envoi::fusion
