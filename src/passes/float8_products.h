#pragma once

#include <optional>

#include "ir/graph.h"

/// Products of FP8 numbers. Like those of integers they need no operator of their own: each is a
/// Matmul or Convolution whose operands are bytes decoded to bfloat16, and perhaps widened, and a
/// kernel reads the bytes in their place. Tensor cores sum FP8 products with fewer digits than
/// float32 has, so only products that end in a half type are given that form.
namespace envoi::passes {

struct Float8Product {
  ir::ValueId codes;
  ir::ValueId weights;
};

/// The bytes of a value that has the form of such an operand.
std::optional<ir::ValueId> float8_operand(const ir::Graph& graph, ir::ValueId id);

/// Nothing unless the node has the form that the passes below give it.
std::optional<Float8Product> as_float8_product(const ir::Graph& graph, const ir::Node& node);

/// In a graph that rounds to FP8, shows the codes of what is rounded and of the weights.
ir::Graph expose_float8_codes(const ir::Graph& graph);

/// Turns each Convolution or Matmul of scaled codes into an FP8 product that is scaled afterwards,
/// if no scale varies along the axes that it sums over. A QuantizedMatmul only takes a fixed scale
/// of its input into its own.
ir::Graph recognize_float8_products(const ir::Graph& graph);

/// The same for a QuantizedMatmul, unless it surely has at most `few_rows`. The time of that is in
/// reading its weights, which are bytes either way.
ir::Graph recognize_float8_matmuls(const ir::Graph& graph, std::int64_t few_rows);

}  // namespace envoi::passes
