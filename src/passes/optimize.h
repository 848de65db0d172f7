#pragma once

#include <functional>

#include "ir/graph.h"

/// The passes that hold for any sizes.
namespace envoi::passes {

/// Computes, in host memory, the one output of a graph that has no inputs.
using Evaluator = std::function<ir::Bytes(const ir::Graph& graph)>;

/// Merges and drops views, computes before broadcasting, and shares equal nodes.
ir::Graph simplify(const ir::Graph& graph);

/// Moves permutes later, until they cancel. A chain of convolutions then stays channels-last.
ir::Graph sink_permutes(const ir::Graph& graph);

/// Computes only the slice of a value that is used, such as one token of a model's last layer.
ir::Graph hoist_slices(const ir::Graph& graph);

/// Moves the scale of a ScaleShift into the constant weights of the convolution or matmul before
/// it, unless their dtype cannot hold the result.
ir::Graph fold_scales(const ir::Graph& graph, const Evaluator& evaluate);

/// Turns a transposed convolution into plain ones that skip the zeros between its inputs.
ir::Graph split_phases(const ir::Graph& graph);

/// Turns matmuls of one value by several constants, and their biases, into one matmul and slices.
ir::Graph merge_projections(const ir::Graph& graph);

/// Replaces what depends on no input by weights that are computed when they are read. Broadcasts,
/// reshapes and matrix transposes of a weight stay views, so they cost no memory.
ir::Graph fold_constants(const ir::Graph& graph, const Evaluator& evaluate);

/// Folds only single elements. After specializing, that is the arithmetic on sizes.
ir::Graph fold_scalars(const ir::Graph& graph, const Evaluator& evaluate);

/// What a device does with the bytes of a quantized model: see integer_products.h and
/// float8_products.h.
enum class Bytes : std::uint8_t {
  Dequantized,
  Multiplied,
  /// Only by one matrix or by ungrouped filters, and with no zero point.
  OnTensorCores,
};

/// All of the above, in the order that suits a device that fuses.
ir::Graph optimize(const ir::Graph& graph, const Evaluator& evaluate,
                   Bytes bytes = Bytes::Dequantized);

/// Reduces a short last axis after the axes that lie apart from it, as in a group norm, so that the
/// large reduction runs over contiguous memory. It suits the cpu, and is not part of `optimize`.
ir::Graph split_reductions(const ir::Graph& graph);

/// For a device that gives each row of a scan to one block: a few long rows become many chunks, and
/// each chunk then takes in the total of those before it.
ir::Graph split_scans(const ir::Graph& graph);

/// For a device that does not fuse: a reduction of a value that broadcasting has made large, such
/// as the differences of all pairs of rows, goes in pieces. The graph's sizes are literals.
ir::Graph split_broadcast_reductions(const ir::Graph& graph);

/// For a device that scatters in no fixed order: sums and products of a half type are rounded once,
/// and not after each update.
ir::Graph widen_scatters(const ir::Graph& graph);

}  // namespace envoi::passes
