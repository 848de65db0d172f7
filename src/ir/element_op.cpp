#include "ir/element_op.h"

#include <algorithm>
#include <array>

namespace envoi::ir {
namespace {

constexpr std::uint8_t kInteger = ElementOpInfo::kInteger;
constexpr std::uint8_t kFloat = ElementOpInfo::kFloat;
constexpr std::uint8_t kComplex = ElementOpInfo::kComplex;
constexpr std::uint8_t kBits = ElementOpInfo::kBool | kInteger;
constexpr std::uint8_t kReal = kInteger | kFloat;
constexpr std::uint8_t kInexact = kFloat | kComplex;
constexpr std::uint8_t kNumber = kReal | kComplex;
constexpr std::uint8_t kOrdered = kBits | kFloat;
constexpr std::uint8_t kAny = kOrdered | kComplex;
constexpr bool kJumps = true;

// In the order of the enum.
constexpr auto kTable = std::to_array<ElementOpInfo>({
    {"negate", 1, kNumber},
    {"abs", 1, kNumber, TypeRule::ToReal},
    {"invert", 1, kBits},
    {"sqrt", 1, kInexact},
    {"rsqrt", 1, kInexact},
    {"exp", 1, kInexact},
    {"expm1", 1, kInexact},
    {"log", 1, kInexact},
    {"log1p", 1, kInexact},
    {"log2", 1, kInexact},
    {"log10", 1, kInexact},
    {"sin", 1, kInexact},
    {"cos", 1, kInexact},
    {"tan", 1, kInexact},
    {"asin", 1, kInexact},
    {"acos", 1, kInexact},
    {"atan", 1, kInexact},
    {"sinh", 1, kInexact},
    {"cosh", 1, kInexact},
    {"tanh", 1, kInexact},
    {"asinh", 1, kInexact},
    {"acosh", 1, kInexact},
    {"atanh", 1, kInexact},
    {"erf", 1, kFloat},
    {"floor", 1, kFloat, TypeRule::Same, kJumps},
    {"ceil", 1, kFloat, TypeRule::Same, kJumps},
    {"trunc", 1, kFloat, TypeRule::Same, kJumps},
    {"rint", 1, kFloat, TypeRule::Same, kJumps},
    {"sigmoid", 1, kFloat},
    {"silu", 1, kFloat},
    {"gelu", 1, kFloat},
    {"gelu_tanh", 1, kFloat},
    {"add", 2, kNumber},
    {"subtract", 2, kNumber},
    {"multiply", 2, kNumber},
    {"divide", 2, kInexact},
    {"pow", 2, kNumber},
    {"fmod", 2, kReal, TypeRule::Same, kJumps},
    {"atan2", 2, kFloat},
    {"minimum", 2, kOrdered},
    {"maximum", 2, kOrdered},
    {"bit_and", 2, kBits},
    {"bit_or", 2, kBits},
    {"bit_xor", 2, kBits},
    {"equal", 2, kAny, TypeRule::Predicate, kJumps},
    {"not_equal", 2, kAny, TypeRule::Predicate, kJumps},
    {"less", 2, kOrdered, TypeRule::Predicate, kJumps},
    {"less_equal", 2, kOrdered, TypeRule::Predicate, kJumps},
    {"select", 3, kAny, TypeRule::Select},
    {"clip", 3, kOrdered},
    {"scale_shift", 3, kFloat, TypeRule::ScaleShift},
    {"raw_quotient", 2, kInteger},
    {"raw_shift_left", 2, kInteger},
    {"raw_shift_right", 2, kInteger},
    {"floor_divide", 2, kReal},
    {"trunc_divide", 2, kReal},
    {"remainder", 2, kReal},
    {"shift_left", 2, kInteger},
    {"shift_right", 2, kInteger},
    {"copysign", 2, kFloat},
    {"signbit", 1, kFloat, TypeRule::Predicate},
    {"hypot", 2, kFloat},
    {"nextafter", 2, kFloat},
    {"round_e4m3", 1, kFloat, TypeRule::Same, kJumps},
    {"real", 1, kComplex, TypeRule::ToReal},
    {"imag", 1, kComplex, TypeRule::ToReal},
    {"conj", 1, kComplex},
    {"complex", 2, kFloat, TypeRule::ToComplex},
    {"to_e4m3", 1, kFloat, TypeRule::ToCode, kJumps},
    {"from_e4m3", 1, kInteger, TypeRule::FromCode},
});
static_assert(kTable[static_cast<std::size_t>(ElementOp::FromE4M3)].name == "from_e4m3");

constexpr auto kNames = [] {
  std::array<std::string_view, kTable.size()> result;
  std::ranges::transform(kTable, result.begin(), &ElementOpInfo::name);
  return result;
}();

}  // namespace

std::span<const std::string_view> names(ElementOp /*tag*/) {
  return kNames;
}

const ElementOpInfo& info(ElementOp op) {
  return kTable.at(static_cast<std::size_t>(op));
}

bool accepts(ElementOp op, DType dtype) {
  std::uint8_t kind = ElementOpInfo::kBool;
  if (is_integer(dtype)) {
    kind = kInteger;
  } else if (is_float(dtype)) {
    kind = kFloat;
  } else if (is_complex(dtype)) {
    kind = kComplex;
  }
  return (info(op).accepts & kind) != 0;
}

}  // namespace envoi::ir
