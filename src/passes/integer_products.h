#pragma once

#include <optional>

#include "ir/graph.h"
#include "passes/optimize.h"

/// Products of 8-bit integers. They need no operator of their own: each is a Matmul or Convolution
/// in int32 whose operands were widened from bytes, which a kernel reads in their place.
namespace envoi::passes {

/// (codes - zero) times weights, summed in int32. A convolution's padding stands for `zero`.
struct IntegerProduct {
  /// uint8.
  ir::ValueId codes;
  /// int8.
  ir::ValueId weights;
  /// From 0 to 255.
  int zero;
};

/// Nothing unless the node has the form that `recognize_integer_products` gives it.
std::optional<IntegerProduct> as_integer_product(const ir::Graph& graph, const ir::Node& node);

/// Turns each product of dequantized bytes into an integer product that is scaled afterwards, if no
/// scale varies along the axes that it sums over. Signed activations become unsigned ones.
ir::Graph recognize_integer_products(const ir::Graph& graph, Bytes bytes);

}  // namespace envoi::passes
