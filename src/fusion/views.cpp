#include "fusion/views.h"

#include "ir/value.h"

namespace envoi::fusion {
namespace {

/// Past this many views, simplifying an index costs more than copying is likely to.
constexpr int kMaxStridedViews = 8;

Index roll(const Index& position, const ir::Dims& dims, std::int64_t axis, std::int64_t shift) {
  const AxisPosition at(position, dims, axis);
  const std::int64_t size = dims[axis];
  return at.moved_to(modulo(at.coordinate + (shift % size + size), size), size);
}

}  // namespace

std::vector<Index> unravel(const Index& position, const ir::Dims& dims) {
  const ir::Dims strides = ir::row_major_strides(dims);
  std::vector<Index> coordinates(dims.size());
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    if (dims[axis] > 1) {
      coordinates[axis] = modulo(divide(position, strides[axis]), dims[axis]);
    }
  }
  return coordinates;
}

Index ravel(const std::vector<Index>& coordinates, const ir::Dims& dims) {
  Index position;
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    position = position * dims[axis] + coordinates[axis];
  }
  return position;
}

AxisPosition::AxisPosition(const Index& position, const ir::Dims& dims, std::int64_t axis)
    : stride(ir::product(std::span(dims).subspan(axis + 1))),
      before(divide(position, stride * dims[axis])),
      coordinate(modulo(divide(position, stride), dims[axis])),
      after(modulo(position, stride)) {}

Index AxisPosition::moved_to(const Index& target, std::int64_t size) const {
  return (before * size + target) * stride + after;
}

bool is_plain_view(const ir::Node& node) {
  return node.traits().role == ir::Role::View;
}

Index source_position(const ir::Graph& graph, const ir::Node& view, const Index& position) {
  if (view.is<ir::Reshape>()) {
    return position;
  }
  const ir::Dims dims = view.type.dims();
  const ir::Dims source = graph[view.inputs[0]].type.dims();
  if (const auto* op = view.as<ir::Slice>()) {
    const AxisPosition at(position, dims, op->axis);
    return at.moved_to(at.coordinate * op->step + op->start.value(), source[op->axis]);
  }
  if (const auto* op = view.as<ir::Roll>()) {
    return roll(position, dims, op->axis, -(op->shift.value() % dims[op->axis]));
  }

  ir::Dims strides = ir::row_major_strides(source);
  Index result;
  if (const auto* permute = view.as<ir::Permute>()) {
    strides = ir::permuted(strides, permute->axes);
  } else if (const auto* strided = view.as<ir::Strided>()) {
    strides = ir::to_dims(strided->strides);
    result = strided->offset.value();
  }
  for (std::size_t axis = 0; axis < dims.size(); ++axis) {
    const bool repeats = view.is<ir::Broadcast>() && source[axis] == 1;
    if (!repeats && dims[axis] > 1) {
      const std::int64_t inner = ir::product(std::span(dims).subspan(axis + 1));
      result = result + modulo(divide(position, inner), dims[axis]) * strides[axis];
    }
  }
  return result;
}

Index target_position(const ir::Graph& graph, const ir::Node& view, const Index& position) {
  const ir::Dims source = graph[view.inputs[0]].type.dims();
  if (const auto* op = view.as<ir::Roll>()) {
    return roll(position, source, op->axis, op->shift.value());
  }
  return ravel(ir::permuted(unravel(position, source), view.as<ir::Permute>()->axes),
               view.type.dims());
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

std::optional<View> strided_view(const ir::Graph& graph, ir::ValueId value, const ir::Dims& dims) {
  View view{-1, graph[value].type.dtype, 0, dims, ir::row_major_strides(dims)};
  value = skip_reshapes(graph, value);
  if (!is_plain_view(graph[value])) {
    return view;
  }
  const int rank = static_cast<int>(dims.size());
  Index position;
  for (int axis = 0; axis < rank; ++axis) {
    position = position + variable(axis, dims[axis]) * view.strides[axis];
  }
  for (int count = 0; is_plain_view(graph[value]); ++count) {
    if (count == kMaxStridedViews) {
      return std::nullopt;
    }
    position = source_position(graph, graph[value], position);
    value = skip_reshapes(graph, graph[value].inputs[0]);
  }
  if (!position.is_affine()) {
    return std::nullopt;
  }
  view.offset = position.constant();
  std::int64_t dense = 1;
  for (int axis = rank - 1; axis >= 0; --axis) {
    view.strides[axis] = dims[axis] == 1 ? dense : position.stride(axis).value_or(0);
    if (view.strides[axis] < 0) {
      return std::nullopt;
    }
    dense = view.strides[axis] * dims[axis];
  }
  return view;
}

}  // namespace envoi::fusion
