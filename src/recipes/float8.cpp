#include "recipes/float8.h"

#include <cmath>
#include <vector>

#include "ir/constant.h"
#include "ir/rewrite.h"
#include "recipes/formula.h"
#include "recipes/real.h"

namespace envoi::recipes {
namespace {

constexpr int kNanCode = 0x7f;
constexpr int kSignBit = 0x80;

Value to_e4m3(Value x) {
  constexpr double kLeastNormal = 0x1p-6;
  // A float32 has 20 more bits of fraction, and its exponent's bias is 120 higher.
  constexpr double kFractionShift = 0x1p-20;
  constexpr double kRebias = 120 << 3;
  const Value size = abs(real::round_e4m3(x));
  const Value normal = kFractionShift * cast(bitcast(size, DType::Int32), DType::Float32) - kRebias;
  const Value code = select(size < kLeastNormal, 8 / kLeastNormal * size, normal);
  const Value with_sign = select(real::signbit(x), code + kSignBit, code);
  return cast(select(is_nan(x), kNanCode, with_sign), DType::UInt8);
}

Value from_e4m3(Value codes) {
  const std::span<const float> listed = values_of(ir::CodeKind::E4M3);
  std::vector values(listed.begin(), listed.end());
  values[kNanCode] = values[kNanCode | kSignBit] = NAN;
  return emit(ir::Gather{}, {constant(codes.graph(), values), cast(codes, DType::Int64)});
}

bool has_codes(const ir::Node& node) {
  return node.is(ElementOp::ToE4M3) || node.is(ElementOp::FromE4M3);
}

}  // namespace

ir::Graph expand_float8_codes(const ir::Graph& graph) {
  return rewrite_matching(graph, has_codes, [](const ir::Node& node, const ir::Values& inputs) {
    return node.is(ElementOp::ToE4M3) ? to_e4m3(inputs[0]) : from_e4m3(inputs[0]);
  });
}

}  // namespace envoi::recipes
