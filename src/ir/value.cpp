#include "ir/value.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/literal.h"

namespace envoi::ir {

Value emit(Graph& graph, Op op, const Values& inputs) {
  std::vector<ValueId> ids(inputs.size());
  std::ranges::transform(inputs, ids.begin(), &Value::id);
  return {graph, graph.add(std::move(op), std::move(ids))};
}

Value emit(Op op, const Values& inputs) {
  return emit(inputs.front().graph(), std::move(op), inputs);
}

Value full(Graph& graph, const Literal& literal, const Shape& shape) {
  return broadcast(emit(graph, literal), shape);
}

Value full_like(Value like, double number) {
  return full(like.graph(), make_literal(like.dtype(), number), like.shape());
}

Value full_of_size(Value like, const Size& size) {
  if (size.is_literal()) {
    return full_like(like, static_cast<double>(size.value()));
  }
  return broadcast(cast(emit(like.graph(), SizeValue{size}), like.dtype()), like.shape());
}

Value coordinates(Graph& graph, const Shape& shape, std::int64_t axis) {
  Shape line(shape.size(), 1);
  line[axis] = shape[axis];
  return broadcast(reshape(emit(graph, Iota{shape[axis]}), line), shape);
}

Value cast(Value x, DType dtype) {
  return x.dtype() == dtype ? x : emit(Cast{dtype}, {x});
}

Value bitcast(Value x, DType dtype) {
  return x.dtype() == dtype ? x : emit(Bitcast{dtype}, {x});
}

Value reshape(Value x, const Shape& shape) {
  return x.shape() == shape ? x : emit(Reshape{shape}, {x});
}

Value permute(Value x, const Dims& axes) {
  return std::ranges::is_sorted(axes) ? x : emit(Permute{axes}, {x});
}

Value broadcast(Value x, const Shape& shape) {
  Shape aligned = x.shape();
  require(aligned.size() <= shape.size(), "broadcast: ", aligned, " cannot become ", shape);
  aligned.insert(aligned.begin(), shape.size() - aligned.size(), 1);
  x = reshape(x, aligned);
  return aligned == shape ? x : emit(Broadcast{shape}, {x});
}

Value slice(Value x, std::int64_t axis, const Size& start, const Size& length, std::int64_t step) {
  const bool is_whole = start == 0 && step == 1 && length == x.shape()[axis];
  return is_whole ? x : emit(Slice{axis, start, length, step}, {x});
}

Value pad(Value x, const Shape& before, const Shape& after, const Literal& fill) {
  const Shape none(before.size(), 0);
  if (before == none && after == none) {
    return x;
  }
  return emit(Pad{before, after}, {x, emit(x.graph(), fill)});
}

Value concat(const Values& parts, std::int64_t axis) {
  return parts.size() == 1 ? parts[0] : emit(Concat{axis}, parts);
}

Value flip(Value x, std::int64_t axis) {
  const Size length = x.shape()[axis];
  return length == 1 ? x : slice(x, axis, length - 1, length, -1);
}

Value reduce(Reduction kind, Value x, const Dims& axes) {
  return axes.empty() ? x : emit(Reduce{kind, axes}, {x});
}

Value apply(ElementOp op, const Values& operands) {
  return emit(Elementwise{op}, operands);
}

Value select(Value condition, Value if_true, Value if_false) {
  return apply(ElementOp::Select, {condition, if_true, if_false});
}

Value equal(Value left, Value right) {
  return apply(ElementOp::Equal, {left, right});
}

Value not_equal(Value left, Value right) {
  return apply(ElementOp::NotEqual, {left, right});
}

Value operator-(Value x) {
  return apply(ElementOp::Negate, {x});
}

Value operator~(Value x) {
  return apply(ElementOp::Invert, {x});
}

Value operator+(Value left, Value right) {
  return apply(ElementOp::Add, {left, right});
}

Value operator-(Value left, Value right) {
  return apply(ElementOp::Subtract, {left, right});
}

Value operator*(Value left, Value right) {
  return apply(ElementOp::Multiply, {left, right});
}

Value operator/(Value left, Value right) {
  return apply(ElementOp::Divide, {left, right});
}

Value operator&(Value left, Value right) {
  return apply(ElementOp::BitAnd, {left, right});
}

Value operator|(Value left, Value right) {
  return apply(ElementOp::BitOr, {left, right});
}

Value operator^(Value left, Value right) {
  return apply(ElementOp::BitXor, {left, right});
}

Value operator<(Value left, Value right) {
  return apply(ElementOp::Less, {left, right});
}

Value operator<=(Value left, Value right) {
  return apply(ElementOp::LessEqual, {left, right});
}

Dims identity_axes(std::size_t rank) {
  Dims axes(rank);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Dims inverse_axes(const Dims& axes) {
  Dims inverse(axes.size());
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    inverse[axes[axis]] = static_cast<std::int64_t>(axis);
  }
  return inverse;
}

}  // namespace envoi::ir
