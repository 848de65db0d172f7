#include <utility>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/kernels.h"

namespace envoi::cuda {

Launch distance_kernel(const StepContext& context) {
  // The side of kernels/distance.cuh's square of threads.
  constexpr int kSide = 16;
  const fusion::Kernel& body = context.step.body;
  const fusion::View& left = context.step.operands[0];
  fusion::View right = context.step.operands[1];
  std::swap(right.dims.end()[-2], right.dims.back());
  std::swap(right.strides.end()[-2], right.strides.back());
  const ir::Size& rows = left.dims.end()[-2];
  const auto blocks = [&](int share) {
    const int tile = kSide * share;
    return floor_divide(body.rows, rows) * divide_up(rows, tile) * divide_up(body.columns, tile);
  };
  int share = 4;
  while (share > 1 && typical(blocks(share)) < context.gpu.multiprocessors) {
    share /= 2;
  }

  KernelWriter writer = context.writer();
  writer.flag("kSquared", std::get<ir::Distance>(context.anchor()).squared);
  writer.number("kShare", share);
  writer.size("kRows", rows);
  writer.size("kColumns", body.columns);
  writer.size("kDepth", left.dims.back());
  write_code(writer, "Left", view_reader(left, left.dims.size() - 1), 1);
  write_code(writer, "Right", view_reader(right, right.dims.size() - 1), 1);
  write_code(writer, "Body", body, 1);
  return writer.finish("distance", "distance.cuh",
                       {.blocks = blocks(share), .threads = kSide * kSide, .resident_blocks = 2});
}

}  // namespace envoi::cuda
