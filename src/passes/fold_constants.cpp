#include <algorithm>
#include <cstring>
#include <memory>

#include "ir/rewrite.h"
#include "passes/constness.h"
#include "passes/float8_products.h"
#include "passes/optimize.h"

namespace envoi::passes {
namespace {

using ir::ValueId;

/// A constant that is larger than both of these is cheaper to compute where it is used than to
/// keep.
constexpr double kAlwaysFoldedBytes = 16 << 20;
constexpr double kMaxGrowth = 4;
/// A product packs a transposed matrix itself. One that is broadcast, as a filter's taps are, would
/// be read across its rows again and again, so up to this size it is transposed once.
constexpr double kMostRepeatedBytes = 1 << 20;

/// For each value, the bytes of the weights that it is computed from.
std::vector<double> weight_bytes(const ir::Graph& graph) {
  std::vector<double> bytes;
  for (const ir::Node& node : graph) {
    double sum = node.is<ir::Constant>() ? static_cast<double>(node.type.bytes()) : 0;
    for (const ValueId input : node.inputs) {
      sum += bytes[input];
    }
    bytes.push_back(sum);
  }
  return bytes;
}

bool is_worth_folding(const ir::Node& node, double source_bytes, bool is_repeated) {
  if (node.is<ir::Literal, ir::Iota, ir::Broadcast, ir::Reshape>() || node.type.count() == 0) {
    return false;
  }
  if (node.type.count() == 1) {
    return true;
  }
  // A kernel turns a view of an Iota into index arithmetic, which beats loading it.
  const auto bytes = static_cast<double>(node.type.bytes());
  const bool is_read_often = is_repeated && bytes <= kMostRepeatedBytes;
  const bool is_free_permute = (node.type.rank() == 2 && !is_read_often) || source_bytes == 0;
  if (node.is<ir::Constant>() || (node.is<ir::Permute>() && is_free_permute)) {
    return false;
  }
  return bytes <= std::max(kAlwaysFoldedBytes, kMaxGrowth * source_bytes);
}

/// A product of integers or of FP8 numbers reads the bytes themselves.
bool widens_bytes(const ir::Graph& graph, ValueId id) {
  const ir::Node& node = graph[id];
  if (node.type.rank() < 2) {
    return false;
  }
  const bool widens_integers = node.is<ir::Cast>() && node.type.dtype == DType::Int32 &&
                               graph[node.inputs[0]].type.dtype == DType::Int8;
  return widens_integers || node.is(ir::ElementOp::FromE4M3) || float8_operand(graph, id);
}

/// The last constants on each path towards the outputs that are worth folding.
std::vector<bool> choose_folded(const ir::Graph& graph, bool only_scalars) {
  Constness constness(graph);
  const std::vector<double> source_bytes = weight_bytes(graph);
  std::vector<bool> needed(graph.size());
  std::vector<bool> folded(graph.size());
  std::vector<bool> is_repeated(graph.size());
  for (const ValueId output : graph.outputs()) {
    needed[output] = true;
  }
  for (ValueId id = graph.size(); id-- > 0;) {
    if (!needed[id]) {
      continue;
    }
    folded[id] = constness.holds(id) &&
                 is_worth_folding(graph[id], source_bytes[id], is_repeated[id]) &&
                 !widens_bytes(graph, id) && (!only_scalars || graph[id].type.count() == 1);
    for (const ValueId input : graph[id].inputs) {
      needed[input] = needed[input] || !folded[id];
      is_repeated[input] = is_repeated[input] || graph[id].is<ir::Broadcast>() ||
                           (graph[id].is<ir::Reshape>() && is_repeated[id]);
    }
  }
  return folded;
}

ir::Value fold(const ir::Graph& source, ValueId id, const Evaluator& evaluate, ir::Graph& graph) {
  const ir::Type& type = source[id].type;
  const auto recipe = std::make_shared<ir::Graph>();
  recipe->add_output(copy_constant(source, id, *recipe).id());
  const auto compute = [recipe, evaluate] { return evaluate(*recipe); };

  if (type.count() > 1 || ir::has_check(*recipe)) {
    const ir::Weight weight{.type = type, .read = compute, .recipe = recipe};
    return emit(graph, ir::Constant{std::make_shared<ir::Weight>(weight)});
  }
  const auto* constant = source[id].as<ir::Constant>();
  const ir::Bytes value = constant != nullptr ? constant->weight->read() : compute();
  ir::Literal literal{type.dtype, 0};
  std::memcpy(&literal.bits, value.get(), type.bytes());
  return full(graph, literal, type.shape);
}

ir::Graph fold_chosen(const ir::Graph& graph, const std::vector<bool>& folded,
                      const Evaluator& evaluate) {
  return rewrite(graph, [&](ir::Graph& result, ValueId old, const ir::Values& /*inputs*/) {
    return folded[old] ? std::optional(fold(graph, old, evaluate, result)) : std::nullopt;
  });
}

}  // namespace

ir::Graph fold_constants(const ir::Graph& graph, const Evaluator& evaluate) {
  return fold_chosen(graph, choose_folded(graph, false), evaluate);
}

ir::Graph fold_scalars(const ir::Graph& graph, const Evaluator& evaluate) {
  const std::vector<bool> folded = choose_folded(graph, true);
  // This runs for each new size, and a copy is quicker than a rewrite.
  return std::count(folded.begin(), folded.end(), true) > 0 ? fold_chosen(graph, folded, evaluate)
                                                            : graph;
}

}  // namespace envoi::passes
