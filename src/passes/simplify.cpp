#include <algorithm>
#include <type_traits>
#include <unordered_map>
#include <utility>

#include "ir/hash.h"
#include "ir/rewrite.h"
#include "passes/matching.h"
#include "passes/optimize.h"

namespace envoi::passes {
namespace {

using ir::Value;
using ir::Values;

/// Only has to spread the nodes that share operands: above all, those that have none.
std::uint64_t hash_of(const ir::Node& node) {
  std::uint64_t hash = node.op.index();
  for (const ir::ValueId input : node.inputs) {
    hash = ir::hash_mix(hash, input);
  }
  for (const ir::Size& size : node.type.shape) {
    hash = ir::hash_mix(hash, size.hash());
  }
  if (const auto* constant = node.as<ir::Constant>()) {
    return ir::hash_mix(hash, reinterpret_cast<std::uintptr_t>(constant->weight.get()));
  }
  if (const auto* slice = node.as<ir::Slice>()) {
    return ir::hash_mix(hash, slice->start.hash());
  }
  return node.is<ir::Literal>() ? ir::hash_mix(hash, node.as<ir::Literal>()->bits) : hash;
}

bool is_all_ones(const ir::Shape& shape) {
  return std::ranges::all_of(shape, [](const ir::Size& size) { return size == 1; });
}

bool repeats_bits(Value value, std::uint64_t bits) {
  const auto* literal = beneath<ir::Reshape, ir::Broadcast>(value).node().as<ir::Literal>();
  return literal != nullptr && literal->bits == bits;
}

/// Whether the value counts up from 0.
bool is_position(Value value) {
  value = beneath<ir::Reshape, ir::Broadcast>(value);
  if (value.node().is(ir::ElementOp::Add) && repeats_bits(value.input(1), 0)) {
    value = value.input(0);
  }
  return value.node().is<ir::Iota>();
}

/// Builds each node in its simplest form, once.
class Simplifier {
 public:
  Value build(ir::Graph& graph, const ir::Op& op, const Values& inputs) {
    // Adding the node first checks it and gives its type. If it goes unused it is dropped later.
    const Value plain = emit(graph, op, inputs);
    if (plain.node().is<ir::Input>() || plain.node().traits().role == ir::Role::Host) {
      return plain;
    }
    const std::optional<Value> simpler = simplify(plain, inputs);
    return simpler ? *simpler : share(plain);
  }

  Value share(Value value) {
    const std::uint64_t hash = hash_of(value.node());
    const auto [first, last] = seen_.equal_range(hash);
    for (auto candidate = first; candidate != last; ++candidate) {
      if (same_computation(value.graph()[candidate->second], value.node())) {
        return {value.graph(), candidate->second};
      }
    }
    seen_.emplace(hash, value.id());
    return value;
  }

 private:
  Value build(const ir::Op& op, const Values& inputs) {
    return build(inputs.front().graph(), op, inputs);
  }

  std::optional<Value> simplify(Value value, const Values& inputs) {
    const ir::Node& node = value.node();
    if (is_identity(value)) {
      return inputs[0];
    }
    if (node.is<ir::Reshape>()) {
      return simplify_reshape(inputs[0], value.shape());
    }
    if (const auto* permute = node.as<ir::Permute>()) {
      return simplify_permute(inputs[0], permute->axes);
    }
    if (node.is<ir::Broadcast>() && inputs[0].node().is<ir::Broadcast>()) {
      return build(node.op, {inputs[0].input(0)});
    }
    if (const auto* concat = node.as<ir::Concat>()) {
      return rejoined(inputs, concat->axis);
    }
    if (node.is<ir::Matmul>() && inputs[0].shape().back() == 1) {
      return outer_product(inputs[0], inputs[1], value.shape());
    }
    // A padding mask that is joined with `query >= 0` is still the same for all queries.
    if (node.is(ir::ElementOp::LessEqual) && repeats_bits(inputs[0], 0) && is_position(inputs[1])) {
      const Value truth = build(value.graph(), ir::Literal{DType::Bool, 1}, {});
      return build(ir::Broadcast{value.shape()},
                   {build(ir::Reshape{ir::Shape(value.rank(), 1)}, {truth})});
    }
    if (node.is(ir::ElementOp::BitAnd) && value.dtype() == DType::Bool &&
        repeats_bits(inputs[0], 1)) {
      return inputs[1];
    }
    if (node.is<ir::Elementwise, ir::Cast, ir::Bitcast>()) {
      return compute_before_broadcasting(value, inputs);
    }
    return std::nullopt;
  }

  std::optional<Value> simplify_reshape(Value x, const ir::Shape& shape) {
    if (x.node().is<ir::Reshape>()) {
      return build(ir::Reshape{shape}, {x.input(0)});
    }
    if (x.node().is<ir::Broadcast>() && is_all_ones(x.input(0).shape())) {
      const Value single = build(ir::Reshape{ir::Shape(shape.size(), 1)}, {x.input(0)});
      return build(ir::Broadcast{shape}, {single});
    }
    return std::nullopt;
  }

  std::optional<Value> simplify_permute(Value x, const ir::Dims& axes) {
    if (const auto* inner = x.node().as<ir::Permute>()) {
      return build(ir::Permute{ir::permuted(inner->axes, axes)}, {x.input(0)});
    }
    const ir::Shape shape = ir::permuted(x.shape(), axes);
    if (x.node().is<ir::Broadcast>()) {
      return build(ir::Broadcast{shape}, {build(ir::Permute{axes}, {x.input(0)})});
    }
    ir::Dims moved = axes;
    std::erase_if(moved, [&](std::int64_t axis) { return x.shape()[axis] == 1; });
    if (std::ranges::is_sorted(moved)) {
      return build(ir::Reshape{shape}, {x});
    }
    return std::nullopt;
  }

  /// The value whose consecutive slices these are, as the parts of complex numbers may be.
  static std::optional<Value> rejoined(const Values& parts, std::int64_t axis) {
    ir::Size end = 0;
    for (const Value part : parts) {
      const auto* slice = part.node().as<ir::Slice>();
      if (slice == nullptr || slice->axis != axis || slice->step != 1 || slice->start != end ||
          part.input(0).id() != parts[0].input(0).id()) {
        return std::nullopt;
      }
      end = end + slice->length;
    }
    const Value whole = parts[0].input(0);
    return whole.shape()[axis] == end ? std::optional(whole) : std::nullopt;
  }

  /// As a multiplication, it fuses with its neighbours.
  Value outer_product(Value column, Value row, const ir::Shape& shape) {
    ir::Shape row_shape = row.shape();
    row_shape.insert(row_shape.begin(), shape.size() - row_shape.size(), 1);
    row = build(ir::Reshape{row_shape}, {row});
    return build(ir::Elementwise{ir::ElementOp::Multiply},
                 {build(ir::Broadcast{shape}, {column}), build(ir::Broadcast{shape}, {row})});
  }

  /// An axis along which every operand repeats is computed once.
  std::optional<Value> compute_before_broadcasting(Value value, Values inputs) {
    ir::Shape needed(value.rank(), 1);
    for (Value& input : inputs) {
      if (!input.node().is<ir::Broadcast>()) {
        return std::nullopt;
      }
      input = input.input(0);
      for (std::int64_t axis = 0; axis < value.rank(); ++axis) {
        if (input.shape()[axis] != 1) {
          needed[axis] = value.shape()[axis];
        }
      }
    }
    if (needed == value.shape()) {
      return std::nullopt;
    }
    for (Value& input : inputs) {
      input = build(ir::Broadcast{needed}, {input});
    }
    return build(ir::Broadcast{value.shape()}, {build(value.node().op, inputs)});
  }

  std::unordered_multimap<std::uint64_t, ir::ValueId> seen_;
};

/// The Matmuls in a half type that meet a bias. As multiplications, a device might round them
/// first.
std::vector<bool> find_biased_halves(const ir::Graph& graph) {
  std::vector<bool> found(graph.size());
  for (const ir::Node& node : graph) {
    if (node.is_sum() && ir::is_half(node.type.dtype) && graph[node.inputs[0]].is<ir::Matmul>()) {
      found[node.inputs[0]] = true;
    }
  }
  return found;
}

}  // namespace

ir::Graph simplify(const ir::Graph& graph) {
  Simplifier simplifier;
  const std::vector<bool> stays_whole = find_biased_halves(graph);
  return rewrite(graph, [&](ir::Graph& result, ir::ValueId old, const Values& inputs) {
    return stays_whole[old] ? simplifier.share(emit(graph[old].op, inputs))
                            : simplifier.build(result, graph[old].op, inputs);
  });
}

}  // namespace envoi::passes
