#include "devices/cuda/recurrence_operands.h"

#include <algorithm>
#include <array>

#include "ir/constant.h"
#include "ir/rewrite.h"
#include "passes/matching.h"

namespace envoi::cuda {
namespace {

using ir::Value;
using Op = ir::Recurrence;

struct Normalized {
  Value source;
  double scale;
  double epsilon;
};

/// If `x` is a number times an RMS norm of its rows.
std::optional<Normalized> as_normalized(Value x) {
  double scale = 1;
  Value norm = passes::beneath<ir::Reshape>(x);
  for (int skipped = 0; skipped < passes::kMaxSkipped; ++skipped) {
    if (const std::optional<passes::Scaled> scaled = passes::split_scale(norm)) {
      scale *= scaled->factor;
      norm = passes::beneath<ir::Reshape>(scaled->value);
    }
  }
  const auto* op = norm.node().as<ir::RmsNorm>();
  if (op == nullptr || norm.shape().back() != x.shape().back()) {
    return std::nullopt;
  }
  const std::optional<double> weight = passes::number_in(norm.input(1));
  if (!weight) {
    return std::nullopt;
  }
  return Normalized{passes::reshape_once(norm.input(0), x.shape()), scale * *weight, op->epsilon};
}

Value unwidened(Value x) {
  const Value wide = passes::beneath<ir::Reshape>(x);
  const bool was_half = wide.node().is<ir::Cast>() && ir::is_half(wide.input(0).dtype());
  return was_half ? passes::reshape_once(wide.input(0), x.shape()) : x;
}

void absorb_norms(ir::Values& operands) {
  const std::optional<Normalized> queries = as_normalized(operands[Op::kQueries]);
  const std::optional<Normalized> keys = as_normalized(operands[Op::kKeys]);
  if (!queries || !keys) {
    return;
  }
  operands[Op::kQueries] = queries->source;
  operands[Op::kKeys] = keys->source;
  const std::array numbers = {queries->scale, queries->epsilon, keys->scale, keys->epsilon};
  std::array<float, numbers.size()> narrow{};
  std::ranges::copy(numbers, narrow.begin());
  operands.push_back(constant(keys->source.graph(), narrow));
}

}  // namespace

ir::Graph absorb_recurrence_operands(const ir::Graph& graph) {
  const auto is_recurrence = [](const ir::Node& node) { return node.is<ir::PagedRecurrence>(); };
  return rewrite_matching(graph, is_recurrence, [](const ir::Node& node, ir::Values operands) {
    // The others go a token at a time, where each column would repeat the norms.
    if (operands[Op::kDecay].shape()[1] == 1 && operands.size() == Op::kSlots + 1) {
      absorb_norms(operands);
    }
    const Value queries = unwidened(operands[Op::kQueries]);
    const Value keys = unwidened(operands[Op::kKeys]);
    if (queries.dtype() == keys.dtype()) {
      operands[Op::kQueries] = queries;
      operands[Op::kKeys] = keys;
    }
    operands[Op::kValues] = unwidened(operands[Op::kValues]);
    return emit(node.op, operands);
  });
}

}  // namespace envoi::cuda
