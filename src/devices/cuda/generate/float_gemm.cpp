#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/generate/weights.h"

namespace envoi::cuda {
namespace {

/// A block of kernels/gemm_float.cuh is a square of so many threads.
constexpr int kFloatSide = 16;
constexpr int kMaxFloatShare = 4;

ir::Size float_gemm_blocks(const fusion::Kernel& body, int share) {
  return divide_up(body.rows, kFloatSide * share) * divide_up(body.columns, kFloatSide * share);
}

/// The largest tile that fills the GPU, and that the rows fill more than half of.
int float_gemm_share(std::int64_t rows, std::int64_t columns, const Gpu& gpu) {
  int share = kMaxFloatShare;
  while (share > 1 && (float_gemm_blocks({rows, columns}, share).value() < gpu.multiprocessors ||
                       2 * rows <= kFloatSide * share)) {
    share /= 2;
  }
  return share;
}

Launch float_gemm_kernel(const StepContext& context, int share) {
  const fusion::Kernel& body = context.step.body;
  const fusion::View& left = context.step.operands[0];
  KernelWriter writer = context.writer();
  writer.operand("left", left);
  write_quantization(writer, context.step);
  write_experts(writer, context.step, true);
  if (!is_quantized(context.step)) {
    writer.operand("weights", context.step.operands[1]);
  }
  writer.size("kRows", body.rows);
  writer.size("kColumns", body.columns.value());
  writer.size("kDepth", left.dims[1].value());
  writer.size("kLeftRowPitch", left.strides[0]);
  writer.size("kLeftDepthPitch", left.strides[1]);
  writer.number("kShare", share);
  write_code(writer, "Body", body, 1);
  return writer.finish(ir::op_name(context.anchor()), "gemm_float.cuh",
                       {.blocks = count_row_tiles(context.step, std::int64_t{kFloatSide} * share) *
                                  divide_up(body.columns, std::int64_t{kFloatSide} * share),
                        .threads = kFloatSide * kFloatSide,
                        .resident_blocks = 2});
}

}  // namespace

Choices float_gemm_kernels(const StepContext& context) {
  // Of a GatherMatmul, an expert's rows and the columns of all are what fill tiles and the GPU.
  const std::int64_t experts =
      is_gathered(context.step) ? context.step.operands[1].dims[0].value() : 1;
  const ir::Size rows = divide_up(context.step.body.rows, experts);
  const std::int64_t columns = context.step.body.columns.value() * experts;
  if (rows.is_literal()) {
    return {float_gemm_kernel(context, float_gemm_share(rows.value(), columns, context.gpu))};
  }
  Choices choices;
  for (const int share : {2, kMaxFloatShare, 1}) {
    choices.push_back(float_gemm_kernel(context, share));
    choices.back().variant = ir::text("tile ", kFloatSide * share);
    choices.back().cost = [=, gpu = context.gpu](const ir::Bindings& bindings) {
      return octaves_between(share, float_gemm_share(rows.evaluate(bindings), columns, gpu));
    };
  }
  return choices;
}

}  // namespace envoi::cuda
