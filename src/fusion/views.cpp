#include "fusion/views.h"

#include "ir/bounds.h"
#include "ir/value.h"

namespace envoi::fusion {
namespace {

/// Past this many views, simplifying an index costs more than copying is likely to.
constexpr int kMaxStridedViews = 8;

/// Any literal can then be negated.
ir::Size within_one_turn(const ir::Size& shift, const ir::Size& size) {
  return shift.is_literal() && size.is_literal() ? shift.value() % size.value() : shift;
}

Index roll(const Index& position, const ir::Shape& dims, std::int64_t axis, const ir::Size& shift) {
  const AxisPosition at(position, dims, axis);
  const ir::Size& size = dims[axis];
  // A remainder that is proved to be one makes the simpler index.
  const bool is_short = surely_at_most(0, shift + size) && surely_at_most(shift, size);
  const ir::Size forward = is_short ? shift + size : ir::modulo(shift, size);
  return at.moved_to(modulo(at.coordinate + forward, size), size);
}

}  // namespace

std::vector<Index> unravel(const Index& position, const ir::Shape& dims) {
  const ir::Shape strides = ir::row_major_strides(dims);
  std::vector<Index> coordinates(dims.size());
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    if (dims[axis] != 1) {
      coordinates[axis] = modulo(divide(position, strides[axis]), dims[axis]);
    }
  }
  return coordinates;
}

Index ravel(const std::vector<Index>& coordinates, const ir::Shape& dims) {
  Index position;
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    position = position * dims[axis] + coordinates[axis];
  }
  return position;
}

AxisPosition::AxisPosition(const Index& position, const ir::Shape& dims, std::int64_t axis)
    : stride(ir::product(std::span(dims).subspan(axis + 1))),
      before(divide(position, stride * dims[axis])),
      coordinate(modulo(divide(position, stride), dims[axis])),
      after(modulo(position, stride)) {}

Index AxisPosition::moved_to(const Index& target, const ir::Size& size) const {
  return (before * size + target) * stride + after;
}

bool is_plain_view(const ir::Node& node) {
  return node.traits().role == ir::Role::View;
}

Index source_position(const ir::Graph& graph, const ir::Node& view, const Index& position) {
  if (view.is<ir::Reshape>()) {
    return position;
  }
  const ir::Shape& dims = view.type.shape;
  const ir::Shape& source = graph[view.inputs[0]].type.shape;
  if (const auto* op = view.as<ir::Slice>()) {
    const AxisPosition at(position, dims, op->axis);
    return at.moved_to(at.coordinate * op->step + op->start, source[op->axis]);
  }
  if (const auto* op = view.as<ir::Roll>()) {
    return roll(position, dims, op->axis, 0 - within_one_turn(op->shift, dims[op->axis]));
  }

  ir::Shape strides = ir::row_major_strides(source);
  Index result;
  if (const auto* permute = view.as<ir::Permute>()) {
    strides = ir::permuted(strides, permute->axes);
  } else if (const auto* strided = view.as<ir::Strided>()) {
    strides = strided->strides;
    result = strided->offset;
  }
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    const bool repeats = view.is<ir::Broadcast>() && source[axis] == 1;
    if (!repeats && dims[axis] != 1) {
      const ir::Size inner = ir::product(std::span(dims).subspan(axis + 1));
      result = result + modulo(divide(position, inner), dims[axis]) * strides[axis];
    }
  }
  return result;
}

Index target_position(const ir::Graph& graph, const ir::Node& view, const Index& position) {
  const ir::Shape& source = graph[view.inputs[0]].type.shape;
  if (const auto* op = view.as<ir::Roll>()) {
    return roll(position, source, op->axis, within_one_turn(op->shift, source[op->axis]));
  }
  return ravel(ir::permuted(unravel(position, source), view.as<ir::Permute>()->axes),
               view.type.shape);
}

Index position_in_concat(const ir::Graph& graph, const ir::Node& concat, std::size_t part,
                         const Index& position) {
  const std::int64_t axis = concat.as<ir::Concat>()->axis;
  ir::Size start = 0;
  for (const ir::ValueId earlier : std::span(concat.inputs).first(part)) {
    start = start + graph[earlier].type.shape[axis];
  }
  const AxisPosition at(position, graph[concat.inputs[part]].type.shape, axis);
  return at.moved_to(at.coordinate + start, concat.type.shape[axis]);
}

Index position_in(const View& view) {
  Index position = view.offset;
  for (int axis = 0; axis < std::ssize(view.dims); ++axis) {
    position = position + variable(axis, view.dims[axis]) * view.strides[axis];
  }
  return position;
}

std::optional<View> view_at(const Index& position, DType dtype, const ir::Shape& dims) {
  if (!position.is_affine()) {
    return std::nullopt;
  }
  View view = dense_view(dtype, dims);
  view.offset = position.constant();
  ir::Size dense = 1;
  for (int axis = static_cast<int>(dims.size()) - 1; axis >= 0; --axis) {
    view.strides[axis] = dims[axis] == 1 ? dense : position.stride(axis).value_or(0);
    if (!surely_at_most(0, view.strides[axis])) {
      return std::nullopt;
    }
    dense = view.strides[axis] * dims[axis];
  }
  return view;
}

ir::ValueId skip_reshapes(const ir::Graph& graph, ir::ValueId value) {
  while (graph[value].is<ir::Reshape>()) {
    value = graph[value].inputs[0];
  }
  return value;
}

ir::ValueId skip_plain_views(const ir::Graph& graph, ir::ValueId value) {
  while (is_plain_view(graph[value])) {
    value = graph[value].inputs[0];
  }
  return value;
}

std::optional<View> strided_view(const ir::Graph& graph, ir::ValueId value, const ir::Shape& dims) {
  View view = dense_view(graph[value].type.dtype, dims);
  value = skip_reshapes(graph, value);
  if (!is_plain_view(graph[value])) {
    return view;
  }
  Index position = position_in(view);
  for (int count = 0; is_plain_view(graph[value]); ++count) {
    if (count == kMaxStridedViews) {
      return std::nullopt;
    }
    position = source_position(graph, graph[value], position);
    value = skip_reshapes(graph, graph[value].inputs[0]);
  }
  return view_at(position, view.dtype, dims);
}

ir::Shape operand_shape(const ir::Graph& graph, const ir::Node& anchor, std::size_t position) {
  const ir::Shape& shape = graph[anchor.inputs[position]].type.shape;
  const bool has_rows = anchor.is<ir::GatherMatmul>()
                            ? position == 0 || position + 1 == anchor.inputs.size()
                            : anchor.is<ir::Matmul, ir::QuantizedMatmul, ir::Distance>() &&
                                  graph[anchor.inputs[1]].type.rank() == 2;
  if (has_rows) {
    return {ir::product(std::span(shape).first(shape.size() - 1)), shape.back()};
  }
  return shape;
}

}  // namespace envoi::fusion
