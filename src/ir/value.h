#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"

/// Graph building for recipes and passes. Each function adds nodes to its operands' graph, or adds
/// none where the result would equal an operand.
namespace envoi::ir {

class Value {
 public:
  Value(Graph& graph, ValueId id) : graph_(&graph), id_(id) {}

  [[nodiscard]] Graph& graph() const { return *graph_; }
  [[nodiscard]] ValueId id() const { return id_; }
  [[nodiscard]] const Node& node() const { return (*graph_)[id_]; }
  [[nodiscard]] Value input(std::size_t position) const {
    return {*graph_, node().inputs[position]};
  }
  [[nodiscard]] DType dtype() const { return node().type.dtype; }
  [[nodiscard]] const Shape& shape() const { return node().type.shape; }
  [[nodiscard]] std::int64_t rank() const { return std::ssize(shape()); }

 private:
  Graph* graph_;
  ValueId id_;
};

using Values = std::vector<Value>;

Value emit(Graph& graph, Op op, const Values& inputs = {});
/// There is at least one input.
Value emit(Op op, const Values& inputs);

/// A literal in every element of `shape`.
Value full(Graph& graph, const Literal& literal, const Shape& shape);
/// A number in the dtype and shape of `like`.
Value full_like(Value like, double number);
Value full_of_size(Value like, const Size& size);
/// The coordinate along `axis` of each element of `shape`.
Value coordinates(Graph& graph, const Shape& shape, std::int64_t axis);

Value cast(Value x, DType dtype);
Value bitcast(Value x, DType dtype);
Value reshape(Value x, const Shape& shape);
Value permute(Value x, const Dims& axes);
/// Adds leading axes as NumPy does.
Value broadcast(Value x, const Shape& shape);
Value slice(Value x, std::int64_t axis, const Size& start, const Size& length,
            std::int64_t step = 1);
Value pad(Value x, const Shape& before, const Shape& after, const Literal& fill);
Value concat(const Values& parts, std::int64_t axis);
Value flip(Value x, std::int64_t axis);
Value reduce(Reduction kind, Value x, const Dims& axes);

Value apply(ElementOp op, const Values& operands);
Value select(Value condition, Value if_true, Value if_false);
Value equal(Value left, Value right);
Value not_equal(Value left, Value right);
Value operator-(Value x);
Value operator~(Value x);
Value operator+(Value left, Value right);
Value operator-(Value left, Value right);
Value operator*(Value left, Value right);
Value operator/(Value left, Value right);
Value operator&(Value left, Value right);
Value operator|(Value left, Value right);
Value operator^(Value left, Value right);
Value operator<(Value left, Value right);
Value operator<=(Value left, Value right);

Dims identity_axes(std::size_t rank);
Dims inverse_axes(const Dims& axes);

/// `items` in the order that Permute{axes} gives them.
template <class Item>
std::vector<Item> permuted(const std::vector<Item>& items, const Dims& axes) {
  std::vector<Item> result;
  result.reserve(axes.size());
  for (const std::int64_t axis : axes) {
    result.push_back(items[axis]);
  }
  return result;
}

}  // namespace envoi::ir
