#include "fusion/kernel_builder.h"

#include <algorithm>

#include "fusion/views.h"
#include "ir/bounds.h"
#include "ir/literal.h"

namespace envoi::fusion {
namespace {

using ir::ElementOp;
using ir::ValueId;
using Kind = Instruction::Kind;

/// The literal that every element of the value is, if there is one.
const ir::Literal* uniform_literal(const ir::Graph& graph, ValueId value) {
  return graph[skip_plain_views(graph, value)].as<ir::Literal>();
}

bool is_uniformly(const ir::Graph& graph, ValueId value, double number) {
  const ir::Literal* literal = uniform_literal(graph, value);
  return literal != nullptr && literal->bits == ir::make_literal(literal->dtype, number).bits;
}

bool is_within(const Index& index, const ir::Size& extent) {
  return surely_at_most(0, index.min()) && surely_less(index.max(), extent);
}

}  // namespace

KernelBuilder::KernelBuilder(const KernelContext& context, const ir::Size& rows,
                             const ir::Size& columns)
    : context_(context), graph_(context.graph), kernel_{rows, columns, {}} {}

Index KernelBuilder::position() const {
  return kernel_.position();
}

Index KernelBuilder::follow(ValueId view, const Index& position) {
  const ir::Node& node = graph_[view];
  Index result;
  if (const auto* slice = node.as<ir::Slice>()) {
    const AxisPosition at(position, graph_[node.inputs[0]].type.shape, slice->axis);
    const Index shifted = at.coordinate + (0 - slice->start);
    if (!is_within(shifted, slice->length)) {
      const int test = in_range(shifted, slice->length);
      is_kept_ = is_kept_ ? apply(ElementOp::BitAnd, DType::Bool, {*is_kept_, test}) : test;
    }
    result = at.moved_to(clamp(shifted, 0, slice->length - 1), slice->length);
  } else {
    result = target_position(graph_, node, position);
  }
  followed_.emplace(view, std::pair(position, result));
  return result;
}

int KernelBuilder::element(ValueId value, const Index& position) {
  const ir::Literal* uniform = uniform_literal(graph_, value);
  if (uniform != nullptr) {
    value = skip_plain_views(graph_, value);
  }
  const Index key = uniform != nullptr || value == anchor_ ? Index() : position;
  for (const auto& [known, instruction] : built_[value]) {
    if (known == key) {
      return instruction;
    }
  }
  const BufferId buffer = context_.buffers[value];
  const DType dtype = graph_[value].type.dtype;
  const int result = buffer < 0 || uniform != nullptr
                         ? compute(value, position)
                         : append({.kind = Kind::Load,
                                   .dtype = ir::compute_type(dtype),
                                   .storage = dtype,
                                   .buffer = buffer,
                                   .index = context_.placements.locate(value, position)});
  built_[value].emplace_back(key, result);
  return result;
}

int KernelBuilder::compute(ValueId value, const Index& position) {
  const ir::Node& node = graph_[value];
  if (value == anchor_) {
    return append({.kind = Kind::Anchor, .dtype = ir::compute_type(node.type.dtype)});
  }
  if (const auto* op = node.as<ir::Literal>()) {
    return literal(*op);
  }
  if (node.is<ir::Iota>()) {
    return append({.kind = Kind::Position, .dtype = DType::Int64, .index = position});
  }
  if (const auto* op = node.as<ir::SizeValue>()) {
    return append({.kind = Kind::Position, .dtype = DType::Int64, .index = op->size});
  }
  if (const auto way = followed_.find(value);
      way != followed_.end() && way->second.second == position) {
    return element(node.inputs[0], way->second.first);
  }
  if (is_plain_view(node)) {
    return element(node.inputs[0], source_position(graph_, node, position));
  }
  if (node.is<ir::Gather>()) {
    return element(node.inputs[0], indexed_position(node, 1, position));
  }
  if (node.is<ir::Elementwise>()) {
    return elementwise(node, position);
  }
  if (node.is<ir::Cast, ir::Bitcast>()) {
    return convert(node, position);
  }
  if (node.is<ir::Check>()) {
    return check(node, position);
  }
  if (node.is<ir::Pad>()) {
    return pad(node, position);
  }
  ir::require(node.is<ir::Concat>(), op_name(node.op), " cannot be part of a kernel");
  return concat(node, position);
}

Index KernelBuilder::indexed_position(const ir::Node& node, std::size_t first,
                                      const Index& position) {
  const ir::Shape& dims = graph_[node.inputs[0]].type.shape;
  const std::size_t count = node.inputs.size() - first;
  const ir::Size slice = ir::product(std::span(dims).subspan(count));
  const Index which = divide(position, slice);
  Index result;
  for (std::size_t axis = 0; axis < count; ++axis) {
    result = result * dims[axis] + coordinate(node.inputs[first + axis], which, dims[axis]);
  }
  return result * slice + modulo(position, slice);
}

Index KernelBuilder::coordinate(ValueId indices, Index position, const ir::Size& extent) {
  if (const ir::Literal* uniform = uniform_literal(graph_, indices)) {
    return minimum(std::max<std::int64_t>(to_integer(*uniform), 0), extent - 1);
  }
  if (!graph_[skip_plain_views(graph_, indices)].is<ir::Iota>()) {
    return computed(element(indices, position), extent);
  }
  for (; is_plain_view(graph_[indices]); indices = graph_[indices].inputs[0]) {
    position = source_position(graph_, graph_[indices], position);
  }
  return clamp(position, 0, extent - 1);
}

Kernel KernelBuilder::finish_with_value(int value) && {
  if (value + 1 != std::ssize(kernel_.code)) {
    append(kernel_.code[value]);
  }
  return std::move(kernel_);
}

Kernel KernelBuilder::finish_with_store(int value, ValueId target, const Index& position,
                                        ir::Combine combine) && {
  const DType dtype = graph_[target].type.dtype;
  append({.kind = Kind::Store,
          .dtype = ir::compute_type(dtype),
          .operands = is_kept_ ? std::vector{value, *is_kept_} : std::vector{value},
          .storage = dtype,
          .buffer = context_.buffers[target],
          .index = context_.placements.locate(target, position),
          .combine = combine});
  return std::move(kernel_);
}

int KernelBuilder::append(Instruction instruction) {
  kernel_.code.push_back(std::move(instruction));
  return static_cast<int>(kernel_.code.size()) - 1;
}

int KernelBuilder::apply(ElementOp op, DType dtype, std::vector<int> operands) {
  return append({.kind = Kind::Apply,
                 .dtype = ir::compute_type(dtype),
                 .operands = std::move(operands),
                 .op = op});
}

int KernelBuilder::literal(const ir::Literal& literal) {
  const ir::Literal wide =
      ir::is_half(literal.dtype) ? ir::make_literal(DType::Float32, to_double(literal)) : literal;
  return append({.kind = Kind::Literal, .dtype = wide.dtype, .bits = wide.bits});
}

int KernelBuilder::rounded_element(ValueId value, const Index& position) {
  const int result = element(value, position);
  const DType dtype = graph_[value].type.dtype;
  const Instruction& source = kernel_.code[result];
  if (!ir::is_half(dtype) || source.kind == Kind::Literal || source.storage == dtype) {
    return result;
  }
  return append(
      {.kind = Kind::Cast, .dtype = DType::Float32, .operands = {result}, .storage = dtype});
}

int KernelBuilder::convert(const ir::Node& node, const Index& position) {
  const DType from = graph_[node.inputs[0]].type.dtype;
  const DType to = node.type.dtype;
  int operand = rounded_element(node.inputs[0], position);
  if (from == to || (node.is<ir::Cast>() && ir::compute_type(from) == to)) {
    return operand;
  }
  if (node.is<ir::Cast>()) {
    return append(
        {.kind = Kind::Cast, .dtype = ir::compute_type(to), .operands = {operand}, .storage = to});
  }
  const auto bitcast = [&](DType result, DType storage) {
    return append({.kind = Kind::Bitcast,
                   .dtype = ir::compute_type(result),
                   .operands = {operand},
                   .storage = storage});
  };
  if (ir::is_half(from) && ir::is_half(to)) {
    operand = bitcast(DType::Int16, from);
  }
  return bitcast(to, ir::is_half(from) && !ir::is_half(to) ? from : to);
}

int KernelBuilder::elementwise(const ir::Node& node, const Index& position) {
  const ElementOp op = node.as<ir::Elementwise>()->op;
  if (op == ElementOp::ScaleShift) {
    return scale_shift(node, position);
  }
  std::vector<int> operands;
  operands.reserve(node.inputs.size());
  for (const ValueId input : node.inputs) {
    operands.push_back(info(op).jumps ? rounded_element(input, position)
                                      : element(input, position));
  }
  return apply(op, node.type.dtype, std::move(operands));
}

int KernelBuilder::scale_shift(const ir::Node& node, const Index& position) {
  const DType dtype = node.type.dtype;
  int result = element(node.inputs[0], position);
  if (!is_uniformly(graph_, node.inputs[1], 1)) {
    result = apply(ElementOp::Multiply, dtype, {result, element(node.inputs[1], position)});
  }
  if (!is_uniformly(graph_, node.inputs[2], -0.0)) {
    result = apply(ElementOp::Add, dtype, {result, element(node.inputs[2], position)});
  }
  return result;
}

int KernelBuilder::check(const ir::Node& node, const Index& position) {
  std::vector<std::string>& messages = context_.messages;
  const std::string& message = node.as<ir::Check>()->message;
  const auto number = std::ranges::find(messages, message) - messages.begin();
  if (number == std::ssize(messages)) {
    messages.push_back(message);
  }
  return append({.kind = Kind::Check,
                 .dtype = ir::compute_type(node.type.dtype),
                 .operands = {element(node.inputs[0], position), element(node.inputs[1], position)},
                 .message = static_cast<int>(number)});
}

int KernelBuilder::in_range(const Index& index, const ir::Size& extent) {
  return append({.kind = Kind::InRange, .dtype = DType::Bool, .index = index, .extent = extent});
}

int KernelBuilder::pad(const ir::Node& node, const Index& position) {
  const ir::Shape& source = graph_[node.inputs[0]].type.shape;
  std::vector<Index> coordinates = unravel(position, node.type.shape);
  std::optional<int> inside;
  for (std::size_t axis = 0; axis < source.size(); ++axis) {
    const Index shifted = coordinates[axis] + (0 - node.as<ir::Pad>()->before[axis]);
    coordinates[axis] = clamp(shifted, 0, source[axis] - 1);
    if (!is_within(shifted, source[axis])) {
      const int test = in_range(shifted, source[axis]);
      inside = inside ? apply(ElementOp::BitAnd, DType::Bool, {*inside, test}) : test;
    }
  }
  const int value = element(node.inputs[0], ravel(coordinates, source));
  if (!inside) {
    return value;
  }
  return apply(ElementOp::Select, node.type.dtype, {*inside, value, element(node.inputs[1], 0)});
}

int KernelBuilder::concat(const ir::Node& node, const Index& position) {
  const std::int64_t axis = node.as<ir::Concat>()->axis;
  const AxisPosition at(position, node.type.shape, axis);
  std::optional<int> result;
  ir::Size start = 0;
  for (const ValueId input : node.inputs) {
    const ir::Size& size = graph_[input].type.shape[axis];
    const Index shifted = at.coordinate + (0 - start);
    start = start + size;
    if (surely_less(shifted.max(), 0) || surely_at_most(size, shifted.min())) {
      continue;
    }
    const int value = element(input, at.moved_to(clamp(shifted, 0, size - 1), size));
    result = result ? apply(ElementOp::Select, node.type.dtype,
                            {in_range(shifted, size), value, *result})
                    : value;
  }
  return result.value_or(0);
}

}  // namespace envoi::fusion
