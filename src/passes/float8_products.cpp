#include "passes/float8_products.h"

#include <algorithm>

#include "ir/bounds.h"
#include "ir/rewrite.h"
#include "passes/affine.h"
#include "passes/constness.h"

namespace envoi::passes {
namespace {

using ir::ElementOp;
using ir::NumberFormat;
using ir::Shape;
using ir::Value;
using ir::Values;

bool has_op(const ir::Graph& graph, ElementOp op) {
  return std::ranges::any_of(graph, [op](const ir::Node& node) { return node.is(op); });
}

Value decode(Value codes, DType dtype) {
  return cast(apply(ElementOp::FromE4M3, {codes}), dtype);
}

/// The values that are in a half type, or are only scaled and shifted on their way to one.
std::vector<bool> find_halves(const ir::Graph& graph) {
  std::vector<bool> found(graph.size(), true);
  for (const ir::ValueId output : graph.outputs()) {
    found[output] = false;
  }
  for (ir::ValueId id = graph.size(); id-- > 0;) {
    const ir::Node& node = graph[id];
    found[id] = found[id] || ir::is_half(node.type.dtype);
    const bool passes_on =
        node.is<ir::Cast, ir::Reshape>() || node.is(ElementOp::Add) || node.is(ElementOp::Multiply);
    for (const ir::ValueId input : node.inputs) {
      found[input] = found[input] && found[id] && passes_on;
    }
  }
  return found;
}

/// Quantized values, if they are E4M3 with one scale for each row.
std::optional<Affine> scaled_rows(const NumberFormat& format, std::span<const Value> parts) {
  const NumberFormat wanted{.bits = 8, .codes = ir::CodeKind::E4M3};
  if (format != wanted || parts[NumberFormat::kScales].shape().back() != 1) {
    return std::nullopt;
  }
  return Affine{.codes = parts[NumberFormat::kCodes],
                .scale = cast(parts[NumberFormat::kScales], DType::Float32),
                .is_float8 = true};
}

/// A scale of the weights, along the last of so many axes.
Value by_column(Value scale, std::int64_t rank) {
  Shape shape(rank, 1);
  shape.back() = ir::product(scale.shape());
  return reshape(scale, shape);
}

class Multiplier {
 public:
  /// With `folds`, constants are still to be folded, so two scales can become one.
  explicit Multiplier(bool folds) : folds_(folds) {}

  std::optional<Value> multiply(const ir::Op& op, Value input, const Affine& weights) {
    const std::optional<Affine> x = as_affine(input);
    if (!x || !x->is_float8 || !weights.is_float8 || !are_separable(op, *x, weights)) {
      return std::nullopt;
    }
    // Sums of codes may lie beyond the range of float16.
    const DType dtype = input.dtype() == DType::Float16 ? DType::Float32 : input.dtype();
    const auto operand = [&](Value codes) { return cast(decode(codes, DType::BFloat16), dtype); };
    Value result = emit(op, {operand(x->codes), operand(weights.codes)});
    for (const Value scale : scales_of(*x, weights)) {
      const Value each = broadcast(scale, result.shape());
      result = apply(ElementOp::ScaleShift, {result, each, full_like(each, -0.0)});
    }
    return cast(result, input.dtype());
  }

 private:
  static bool are_separable(const ir::Op& op, const Affine& x, const Affine& weights) {
    const std::int64_t rank = x.codes.rank();
    if (std::holds_alternative<ir::Convolution>(op)) {
      return repeats_along(x.scale, 1, rank) && repeats_along(weights.scale, 1, rank);
    }
    return repeats_along(x.scale, rank - 1, rank) && repeats_along(weights.scale, 0, 1);
  }

  Values scales_of(const Affine& x, const Affine& weights) {
    if (!weights.scale) {
      return x.scale ? Values{*x.scale} : Values{};
    }
    const Value columns = by_column(*weights.scale, x.codes.rank());
    if (!x.scale) {
      return {columns};
    }
    Constness& constness = constness_ ? *constness_ : constness_.emplace(x.codes.graph());
    if (folds_ && constness.holds(x.scale->id())) {
      return {multiply_parameters(*x.scale, columns)};
    }
    return {*x.scale, columns};
  }

  bool folds_;
  std::optional<Constness> constness_;
};

}  // namespace

std::optional<ir::ValueId> float8_operand(const ir::Graph& graph, ir::ValueId id) {
  const auto is_cast = [&](DType dtype) {
    return graph[id].is<ir::Cast>() && graph[id].type.dtype == dtype;
  };
  id = is_cast(DType::Float32) ? graph[id].inputs[0] : id;
  if (!is_cast(DType::BFloat16)) {
    return std::nullopt;
  }
  const ir::Node& source = graph[graph[id].inputs[0]];
  return source.is(ElementOp::FromE4M3) ? std::optional(source.inputs[0]) : std::nullopt;
}

std::optional<Float8Product> as_float8_product(const ir::Graph& graph, const ir::Node& node) {
  if (!is_one_gemm(graph, node)) {
    return std::nullopt;
  }
  const std::optional<ir::ValueId> codes = float8_operand(graph, node.inputs[0]);
  const std::optional<ir::ValueId> weights = float8_operand(graph, node.inputs[1]);
  return codes && weights ? std::optional(Float8Product{*codes, *weights}) : std::nullopt;
}

ir::Graph expose_float8_codes(const ir::Graph& graph) {
  if (!has_op(graph, ElementOp::RoundE4M3)) {
    return graph;
  }
  const auto rule = [&](ir::Graph& /*result*/, ir::ValueId old,
                        const Values& inputs) -> std::optional<Value> {
    const ir::Node& node = graph[old];
    if (node.is(ElementOp::RoundE4M3)) {
      return decode(apply(ElementOp::ToE4M3, {cast(inputs[0], DType::Float32)}), node.type.dtype);
    }
    const auto* op = node.as<ir::Dequantize>();
    const std::optional<Affine> rows =
        op != nullptr ? scaled_rows(op->format, inputs) : std::nullopt;
    if (!rows || !rows->scale) {
      return std::nullopt;
    }
    const Value scales = broadcast(*rows->scale, node.type.shape);
    return cast(decode(rows->codes, DType::Float32) * scales, node.type.dtype);
  };
  return rewrite(graph, rule);
}

ir::Graph recognize_float8_products(const ir::Graph& graph) {
  if (!has_op(graph, ElementOp::ToE4M3)) {
    return graph;
  }
  const std::vector<bool> is_half = find_halves(graph);
  Multiplier multiplier(true);
  const auto rule = [&](ir::Graph& /*result*/, ir::ValueId old,
                        const Values& inputs) -> std::optional<Value> {
    if (!is_half[old] || !is_one_gemm(graph, graph[old])) {
      return std::nullopt;
    }
    const std::optional<Affine> weights = as_affine(inputs[1]);
    return weights ? multiplier.multiply(graph[old].op, inputs[0], *weights) : std::nullopt;
  };
  return rewrite(graph, rule);
}

ir::Graph recognize_float8_matmuls(const ir::Graph& graph, std::int64_t few_rows) {
  if (!has_op(graph, ElementOp::ToE4M3)) {
    return graph;
  }
  const std::vector<bool> is_half = find_halves(graph);
  Multiplier multiplier(false);
  const auto rule = [&](ir::Graph& /*result*/, ir::ValueId old,
                        const Values& inputs) -> std::optional<Value> {
    const auto* op = graph[old].as<ir::QuantizedMatmul>();
    if (op == nullptr || !is_half[old]) {
      return std::nullopt;
    }
    const std::span shape(inputs[0].shape());
    const std::optional<Affine> rows = scaled_rows(op->format, std::span(inputs).subspan(1));
    if (!rows || !rows->scale ||
        surely_at_most(ir::product(shape.first(shape.size() - 1)), few_rows)) {
      return std::nullopt;
    }
    const Affine columns{.codes = permute(rows->codes, {1, 0}),
                         .scale = reshape(*rows->scale, {1, rows->codes.shape()[0]}),
                         .is_float8 = true};
    return multiplier.multiply(ir::Matmul{}, inputs[0], columns);
  };
  return rewrite(graph, rule);
}

}  // namespace envoi::passes
