#include "devices/cpu/integer/body.h"

#include <bit>
#include <cmath>

namespace envoi::cpu {
namespace {

using bound::Instruction;
using Kind = Instruction::Kind;
using ir::ElementOp;

bool applies(const Instruction& instruction, ElementOp op) {
  return instruction.kind == Kind::Apply && instruction.op == op &&
         instruction.dtype == DType::Float32;
}

bool is_code(float number) {
  return number >= 0 && number <= UINT8_MAX && number == std::floor(number);
}

}  // namespace

std::optional<float> number_of(const Instruction& instruction) {
  const auto value = std::bit_cast<float>(static_cast<std::uint32_t>(instruction.bits));
  const bool is_float = instruction.kind == Kind::Literal && instruction.dtype == DType::Float32;
  return is_float && !std::isnan(value) ? std::optional(value) : std::nullopt;
}

std::optional<Quantizing> as_quantizing(const bound::Kernel& kernel, const Instruction& cast) {
  if (cast.kind != Kind::Cast || cast.storage != DType::UInt8) {
    return std::nullopt;
  }
  std::vector<const Instruction*> chain = {&cast};
  for (const ElementOp op :
       {ElementOp::Clip, ElementOp::Add, ElementOp::Rint, ElementOp::Multiply}) {
    chain.push_back(&kernel.code[chain.back()->operands[0]]);
    if (!applies(*chain.back(), op)) {
      return std::nullopt;
    }
  }
  const Instruction& clip = *chain[1];
  const Instruction& sum = *chain[2];
  const Instruction& product = *chain[4];
  const std::optional<float> low = number_of(kernel.code[clip.operands[1]]);
  const std::optional<float> high = number_of(kernel.code[clip.operands[2]]);
  if (!low || !high || !is_code(*low) || !is_code(*high) || *low > *high) {
    return std::nullopt;
  }
  return Quantizing{product.operands[0], product.operands[1], sum.operands[1], *low, *high};
}

std::optional<Dequantizing> as_dequantizing(const bound::Kernel& kernel,
                                            const Instruction& product) {
  if (!applies(product, ElementOp::Multiply)) {
    return std::nullopt;
  }
  const Instruction* steps = &kernel.code[product.operands[0]];
  std::optional<float> zero = 0.0F;
  if (applies(*steps, ElementOp::Subtract)) {
    zero = number_of(kernel.code[steps->operands[1]]);
    steps = &kernel.code[steps->operands[0]];
  }
  if (!zero || steps->kind != Kind::Cast || steps->storage != DType::Float32 ||
      kernel.code[steps->operands[0]].dtype != DType::UInt8) {
    return std::nullopt;
  }
  return Dequantizing{steps->operands[0], *zero, product.operands[1]};
}

}  // namespace envoi::cpu
