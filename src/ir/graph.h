#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "ir/ops.h"
#include "ir/text.h"
#include "ir/traits.h"

namespace envoi::ir {

/// The position of a node in its graph, which also names the node's result.
using ValueId = std::uint32_t;

/// Numbers that a front end has for nodes of the model: ExecuTorch's debug handles. They change no
/// value, and are only handed on to the events of a profile.
using Origins = std::vector<std::uint32_t>;

/// Appends those that `origins` lacks.
void append_origins(Origins& origins, const Origins& more);

struct Node {
  Op op;
  std::vector<ValueId> inputs;
  Type type;
  /// What it was made of. Most programs have none.
  Origins origins = {};

  template <class... Kinds>
  [[nodiscard]] bool is() const {
    return (std::holds_alternative<Kinds>(op) || ...);
  }

  /// Null if the node is another operator.
  template <class Kind>
  [[nodiscard]] const Kind* as() const {
    return std::get_if<Kind>(&op);
  }

  [[nodiscard]] bool is(ElementOp element_op) const {
    return is<Elementwise>() && as<Elementwise>()->op == element_op;
  }

  [[nodiscard]] Traits traits() const { return traits_of(op); }

  /// Whether the node does more than to name data, as sources and views do.
  [[nodiscard]] bool computes() const {
    const Role role = traits().role;
    return role != Role::Source && role != Role::View;
  }

  /// Whether the node adds something to its first operand, as a bias does.
  [[nodiscard]] bool is_sum() const { return is(ElementOp::Add) || is(ElementOp::ScaleShift); }
};

/// Nodes in an order in which they can run. Adding a node verifies it, so every graph is valid.
class Graph {
 public:
  /// Throws GraphError if the operands or attributes break the operator's rule.
  ValueId add(Op op, std::vector<ValueId> inputs = {}, Origins origins = {});
  void add_origins(ValueId value, const Origins& origins);
  void add_output(ValueId value);
  /// Drops the other nodes and renumbers the rest. Every input, output and operand must be kept.
  void keep_only(const std::vector<bool>& kept);

  /// The reference stays valid as nodes are added.
  const Node& operator[](ValueId id) const { return nodes_[id]; }
  [[nodiscard]] ValueId size() const { return static_cast<ValueId>(nodes_.size()); }
  [[nodiscard]] auto begin() const { return nodes_.begin(); }
  [[nodiscard]] auto end() const { return nodes_.end(); }

  /// The inputs are the nodes 0 to input_count() - 1.
  [[nodiscard]] ValueId input_count() const { return input_count_; }
  [[nodiscard]] const std::vector<ValueId>& outputs() const { return outputs_; }

 private:
  std::deque<Node> nodes_;
  ValueId input_count_ = 0;
  std::vector<ValueId> outputs_;
};

/// Whether the operators, their attributes and the ids of their operands are equal.
bool same_computation(const Node& left, const Node& right);

/// How many times each value is an operand or an output.
std::vector<int> count_uses(const Graph& graph);

/// Such a graph must not run while a model loads: a Check is to fail in a call that reaches it.
bool has_check(const Graph& graph);

bool has_origins(const Graph& graph);

/// A product's operands after the first, without a GatherMatmul's experts.
std::span<const ValueId> weights_of(const Node& product);

/// How many inputs of a quantized product share a scale. Its depth must be known.
std::int64_t group_size(const Graph& graph, const Node& node);

bool has_constant_weights(const Graph& graph, const Node& node);

}  // namespace envoi::ir
