#include "devices/cuda/generate/wgmma.h"

namespace envoi::cuda {
namespace {

std::string placeholders(std::int64_t first, std::int64_t count) {
  std::string list;
  for (std::int64_t i = 0; i < count; ++i) {
    list += ir::text(i == 0 ? "%" : ", %", first + i);
  }
  return list;
}

}  // namespace

void write_wgmma(KernelWriter& writer, std::string_view name, WgmmaForm form, DType dtype,
                 std::int64_t columns) {
  const std::int64_t count = columns / 2;
  std::string sums;
  for (std::int64_t i = 0; i < count; ++i) {
    sums += ir::text(i == 0 ? "" : ", ", form == WgmmaForm::Replace ? "\"=f\"" : "\"+f\"", "(sums[",
                     i, "])");
  }
  const bool is_held = form == WgmmaForm::AddFromRegisters;
  const std::string operands =
      is_held ? ir::text("{", placeholders(count, 4), "}, %", count + 4, ", 1, 1, 1, 1")
              : ir::text(placeholders(count, 2), form == WgmmaForm::Add ? ", 1" : ", 0",
                         ", 1, 1, 0, 0");
  const std::string_view type = dtype == DType::Float16 ? ".f16" : ".bf16";
  writer.line("INLINE void ", name, "(float (&sums)[", count, "], ",
              is_held ? "const uint32 (&left)[4]" : "uint64 left", ", uint64 right) {");
  writer.line("  asm volatile(\"wgmma.mma_async.sync.aligned.m64n", columns, "k16.f32", type, type,
              " {", placeholders(0, count), "}, ", operands, ";\"");
  writer.line(
      "    : ", sums, " : ",
      is_held ? R"("r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]))" : R"("l"(left))",
      R"(, "l"(right) : "memory");)", "\n}");
}

}  // namespace envoi::cuda
