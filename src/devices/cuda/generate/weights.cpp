#include "devices/cuda/generate/weights.h"

#include <utility>

#include "devices/cuda/generate/kernels.h"

namespace envoi::cuda {
namespace {

// The positions of a QuantizedMatmul's operands.
constexpr std::size_t kCodes = 1;
constexpr std::size_t kScales = 2;
constexpr std::size_t kZeros = 3;

template <class Op>
const Op* anchor_if(const fusion::Step& step) {
  return step.anchor ? std::get_if<Op>(&*step.anchor) : nullptr;
}

/// 0 for plain weights.
std::int64_t code_bits(const fusion::Step& step) {
  if (const auto* op = anchor_if<ir::GatherMatmul>(step)) {
    return op->bits;
  }
  const auto* op = anchor_if<ir::QuantizedMatmul>(step);
  return op != nullptr ? op->bits : 0;
}

std::int64_t weight_bits(const fusion::Step& step) {
  return is_quantized(step) ? code_bits(step)
                            : 8 * static_cast<std::int64_t>(dtype_size(step.operands[1].dtype));
}

}  // namespace

bool is_quantized(const fusion::Step& step) {
  return code_bits(step) != 0;
}

bool is_gathered(const fusion::Step& step) {
  return anchor_if<ir::GatherMatmul>(step) != nullptr;
}

std::int64_t count_weight_parts(const fusion::Step& step) {
  return std::ssize(step.operands) - (is_gathered(step) ? 2 : 1);
}

bool is_narrowed(const fusion::Step& step) {
  return step.operands[0].dtype == DType::Float32 && ir::is_half(step.operands[1].dtype);
}

std::string_view narrowing_note(const fusion::Step& step) {
  return is_narrowed(step) ? ", weights in 16 bits" : "";
}

std::int64_t chunk_depth(const fusion::Step& step) {
  return kChunkBits / weight_bits(step);
}

std::int64_t group_depth(const fusion::Step& step) {
  return step.operands[0].dims.back().value() /
         (is_quantized(step) ? step.operands[kScales].dims.back().value() : 1);
}

bool has_few_weights(const fusion::Step& step, const Gpu& gpu) {
  constexpr std::int64_t kFewChunks = 2500;
  const std::int64_t chunks =
      step.operands[0].dims.back().value() / chunk_depth(step) * step.body.columns.value();
  return chunks <= kFewChunks * gpu.multiprocessors;
}

void write_quantization(KernelWriter& writer, const fusion::Step& step) {
  writer.condition("IS_QUANTIZED", is_quantized(step));
  if (!is_quantized(step)) {
    return;
  }
  const bool has_zeros = std::cmp_equal(count_weight_parts(step), kZeros);
  writer.operand("codes", step.operands[kCodes]);
  writer.operand("scales", step.operands[kScales]);
  if (has_zeros) {
    writer.operand("zeros", step.operands[kZeros]);
  }
  writer.condition("HAS_ZEROS", has_zeros);
  writer.alias("Scale", step.operands[kScales].dtype);
  writer.number("kBits", weight_bits(step));
  writer.size("kGroupDepth", group_depth(step));
}

}  // namespace envoi::cuda
