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

/// The product of the codes times the scales, if none of those varies along the axes that it sums
/// over. `input` is the value that `x` describes.
std::optional<Value> multiply_codes(const ir::Op& op, Value input, const Affine& x,
                                    const Affine& weights) {
  const std::int64_t rank = input.rank();
  const bool are_separable =
      std::holds_alternative<ir::Convolution>(op)
          ? repeats_along(x.scale, 1, rank) && repeats_along(weights.scale, 1, rank)
          : repeats_along(x.scale, rank - 1, rank) && repeats_along(weights.scale, 0, 1);
  if (!are_separable) {
    return std::nullopt;
  }
  // Sums of codes may lie beyond the range of float16.
  const DType dtype = input.dtype() == DType::Float16 ? DType::Float32 : input.dtype();
  const auto operand = [&](Value codes) { return cast(decode(codes, DType::BFloat16), dtype); };
  Value result = emit(op, {operand(x.codes), operand(weights.codes)});
  const auto scale_by = [&](Value scale) {
    const Value each = broadcast(scale, result.shape());
    result = apply(ElementOp::ScaleShift, {result, each, full_like(each, -0.0)});
  };
  if (x.scale) {
    scale_by(*x.scale);
  }
  if (weights.scale) {
    scale_by(by_column(*weights.scale, rank));
  }
  return cast(result, input.dtype());
}

std::optional<Affine> as_float8(Value value) {
  const std::optional<Affine> affine = as_affine(value);
  return affine && affine->is_float8 ? affine : std::nullopt;
}

/// Those of a QuantizedMatmul, as rows.
std::optional<Affine> quantized_weights(const ir::Node& node, const Values& inputs) {
  const auto* op = node.as<ir::QuantizedMatmul>();
  return op != nullptr ? scaled_rows(op->format, std::span(inputs).subspan(1)) : std::nullopt;
}

/// A fixed scale of the input joins that of the weights, where it costs nothing.
void move_fixed_scale(Affine& x, Affine& weights, Constness& constness) {
  if (!x.scale || !weights.scale || ir::product(x.scale->shape()) != 1 ||
      !constness.holds(x.scale->id())) {
    return;
  }
  weights.scale = *weights.scale * broadcast(reshape(*x.scale, {}), weights.scale->shape());
  x.scale.reset();
}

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
  std::optional<Constness> constness;
  const auto rule = [&](ir::Graph& result, ir::ValueId old,
                        const Values& inputs) -> std::optional<Value> {
    const ir::Node& node = graph[old];
    if (!is_half[old] || !node.traits().is_product) {
      return std::nullopt;
    }
    const bool is_plain = is_one_gemm(graph, node);
    std::optional<Affine> x = as_float8(inputs[0]);
    std::optional<Affine> weights =
        is_plain ? as_float8(inputs[1]) : quantized_weights(node, inputs);
    if (!x || !weights) {
      return std::nullopt;
    }
    move_fixed_scale(*x, *weights, constness ? *constness : constness.emplace(result));
    if (is_plain) {
      return multiply_codes(node.op, inputs[0], *x, *weights);
    }
    if (x->scale || !weights->scale) {
      return std::nullopt;
    }
    return emit(node.op, {decode(x->codes, node.type.dtype), weights->codes, *weights->scale});
  };
  return rewrite(graph, rule);
}

ir::Graph recognize_float8_matmuls(const ir::Graph& graph, std::int64_t few_rows) {
  if (!has_op(graph, ElementOp::ToE4M3)) {
    return graph;
  }
  const std::vector<bool> is_half = find_halves(graph);
  const auto rule = [&](ir::Graph& /*result*/, ir::ValueId old,
                        const Values& inputs) -> std::optional<Value> {
    std::optional<Affine> weights = quantized_weights(graph[old], inputs);
    if (!weights || !weights->scale || !is_half[old]) {
      return std::nullopt;
    }
    const std::span shape(inputs[0].shape());
    const std::optional<Affine> x = as_float8(inputs[0]);
    if (!x || surely_at_most(ir::product(shape.first(shape.size() - 1)), few_rows)) {
      return std::nullopt;
    }
    weights->codes = permute(weights->codes, {1, 0});
    weights->scale = by_column(*weights->scale, 2);
    return multiply_codes(ir::Matmul{}, inputs[0], *x, *weights);
  };
  return rewrite(graph, rule);
}

}  // namespace envoi::passes
