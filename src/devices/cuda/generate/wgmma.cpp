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

std::string_view depth_and_types(DType dtype) {
  switch (dtype) {
    case DType::Float32:
      return "k8.f32.tf32.tf32";
    case DType::Int8:
      return "k32.s32.u8.s8";
    case DType::UInt8:
      return "k32.f32.e4m3.e4m3";
    case DType::Float16:
      return "k16.f32.f16.f16";
    default:
      return "k16.f32.bf16.bf16";
  }
}

/// The signs of the operands, which integers lack, and whether tiles of a half type are transposed.
std::string_view modifiers(DType dtype, bool is_held) {
  if (ir::is_half(dtype)) {
    return is_held ? ", 1, 1, 1" : ", 1, 1, 0, 0";
  }
  return dtype == DType::Int8 ? "" : ", 1, 1";
}

}  // namespace

void write_wgmma(KernelWriter& writer, std::string_view name, WgmmaForm form, DType dtype,
                 std::int64_t columns) {
  const bool is_held =
      form == WgmmaForm::AddFromRegisters || form == WgmmaForm::ReplaceFromRegisters;
  const bool adds = form == WgmmaForm::Add || form == WgmmaForm::AddFromRegisters;
  const bool is_integer = dtype == DType::Int8;
  const std::int64_t count = columns / 2;
  std::string sums;
  for (std::int64_t i = 0; i < count; ++i) {
    sums += ir::text(i == 0 ? "\"" : ", \"", adds ? '+' : '=', is_integer ? 'r' : 'f', "\"(sums[",
                     i, "])");
  }
  const std::string operands =
      is_held ? ir::text("{", placeholders(count, 4), "}, %", count + 4) : placeholders(count, 2);
  writer.line("INLINE void ", name, is_integer ? "(int32" : "(float", " (&sums)[", count, "], ",
              is_held ? "const uint32 (&left)[4]" : "uint64 left", ", uint64 right) {");
  writer.line("  asm volatile(\"wgmma.mma_async.sync.aligned.m64n", columns, depth_and_types(dtype),
              " {", placeholders(0, count), "}, ", operands, adds ? ", 1" : ", 0",
              modifiers(dtype, is_held), ";\"");
  writer.line(
      "    : ", sums, " : ",
      is_held ? R"("r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]))" : R"("l"(left))",
      R"(, "l"(right) : "memory");)", "\n}");
}

}  // namespace envoi::cuda
