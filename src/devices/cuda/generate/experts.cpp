#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/generate/weights.h"

namespace envoi::cuda {

void write_experts(KernelWriter& writer, const fusion::Step& step, bool is_sorted) {
  if (!is_gathered(step)) {
    return;
  }
  const fusion::View& experts = step.operands.back();
  const ir::Size& count = step.operands[1].dims[0];
  writer.condition("IS_GATHERED", true);
  writer.condition("IS_SORTED", is_sorted);
  writer.operand("experts", experts);
  writer.size("kExperts", count);
  writer.size("kExpertColumns", step.body.columns);
  writer.size("kChoices", experts.dims[1]);
  if (is_sorted) {
    writer.scratch((count + 1 + step.body.rows) * static_cast<std::int64_t>(sizeof(std::int64_t)));
  }
}

ir::Size count_row_tiles(const fusion::Step& step, std::int64_t tile_rows) {
  const ir::Size tiles = divide_up(step.body.rows, tile_rows);
  return is_gathered(step) ? tiles + step.operands[1].dims[0] - 1 : tiles;
}

Launch expert_sort_kernel(const StepContext& context) {
  KernelWriter writer = context.writer();
  write_experts(writer, context.step, true);
  writer.size("kRows", context.step.body.rows);
  return writer.finish("sort_by_expert", "expert_sort.cuh", {.threads = 1024});
}

}  // namespace envoi::cuda
