#include "devices/cpu/kernels.h"

#include <array>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "ir/text.h"

namespace envoi::cpu {

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

namespace {

/// Best last.
std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> sets = {&baseline::kKernels};
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    sets.push_back(&avx2::kKernels);
    if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw")) {
      sets.push_back(&avx512::kKernels);
    }
  }
#endif
  return sets;
}

}  // namespace

const Kernels& select_kernels() {
  const std::vector<const Kernels*> sets = supported_kernels();
  const char* wanted = std::getenv("ENVOI_CPU_ISA");
  if (wanted == nullptr || *wanted == '\0') {
    return *sets.back();
  }
  std::string names;
  for (const Kernels* set : sets) {
    if (set->name == wanted) {
      return *set;
    }
    names += ir::text(names.empty() ? "" : ", ", set->name);
  }
  throw DeviceError(ir::text("ENVOI_CPU_ISA is '", wanted, "', but this processor runs: ", names));
}

void widen(const Kernels& kernels, float* to, const void* from, DType dtype, std::int64_t count) {
  if (dtype == DType::Float32) {
    std::memcpy(to, from, count * sizeof(float));
    return;
  }
  const Map convert = kernels.cast(dtype, DType::Float32);
  const std::int64_t rest = count % kBlock;
  const std::int64_t whole = count - rest;
  Operand operand{from};
  convert(to, &operand, whole);
  if (rest > 0) {
    std::array<std::uint16_t, kBlock> halves{};
    std::array<float, kBlock> floats{};
    std::memcpy(halves.data(), static_cast<const std::uint16_t*>(from) + whole, rest * 2);
    operand.data = halves.data();
    convert(floats.data(), &operand, rest);
    std::memcpy(to + whole, floats.data(), rest * sizeof(float));
  }
}

}  // namespace envoi::cpu
