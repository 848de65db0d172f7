#include "recipes/quantized.h"

#include "recipes/formula.h"

namespace envoi::recipes {
namespace {

/// Bytes [rows, n, 1] as their low and high halves [rows, n, 2]. Each step is exact.
Value halves_of(Value bytes) {
  const Value high = apply(ElementOp::Floor, {0.0625 * bytes});
  return emit(ir::Concat{2}, {bytes - 16 * high, high});
}

}  // namespace

Value dequantize(const ir::Dequantize& op, std::span<const Value> parts) {
  ir::Shape shape = parts[0].shape();
  const ir::Size rows = ir::product(std::span(shape).first(shape.size() - 1));
  const ir::Size groups = parts[1].shape().back();
  Value codes = cast(reshape(parts[0], {rows, shape.back(), 1}), DType::Float32);
  if (op.bits == 4) {
    codes = halves_of(codes);
    shape.back() = shape.back() * 2;
  }
  codes = reshape(codes, {rows, groups, floor_divide(shape.back(), groups)});

  const auto for_each_code = [&](Value of_group) {
    return broadcast(cast(reshape(of_group, {rows, groups, 1}), DType::Float32), codes.shape());
  };
  const Value zeros =
      parts.size() > 2 ? for_each_code(parts[2]) : full_like(codes, 1 << (op.bits - 1));
  return reshape(cast((codes - zeros) * for_each_code(parts[1]), op.dtype), shape);
}

}  // namespace envoi::recipes
