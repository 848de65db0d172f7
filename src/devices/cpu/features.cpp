#include "devices/cpu/features.h"

#include "devices/cpu/system_features.h"

namespace envoi::cpu {

bool has_feature([[maybe_unused]] Feature feature) {
#ifdef __x86_64__
  switch (feature) {
    case Feature::Avx2:
      return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
             __builtin_cpu_supports("bmi2");
    case Feature::Avx512:
      return has_feature(Feature::Avx2) && __builtin_cpu_supports("avx512vl") &&
             __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
    case Feature::Avx512Vnni:
      return has_feature(Feature::Avx512) && __builtin_cpu_supports("avx512vnni");
    case Feature::Avx512Bf16:
      return has_feature(Feature::Avx512) && __builtin_cpu_supports("avx512bf16");
    case Feature::AmxBf16:
      return has_feature(Feature::Avx512Bf16) && request_amx_bf16();
    case Feature::NeonBf16:
      break;
  }
#elif defined(__aarch64__)
  if (feature == Feature::NeonBf16) {
    return has_neon_bf16();
  }
#endif
  return false;
}

}  // namespace envoi::cpu
