#include "devices/cpu/system_features.h"

#ifdef __APPLE__
#include <sys/sysctl.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#include <sys/auxv.h>
#endif

#include <cstddef>

namespace envoi::cpu {

bool request_amx_bf16() {
#if defined(__x86_64__) && !defined(__APPLE__)
  constexpr unsigned kBFloat16AndTiles = 1U << 22U | 1U << 24U;
  // ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA, which older headers lack.
  constexpr long kRequestPermission = 0x1023;
  constexpr long kTileData = 18;
  unsigned edx = 0;
  unsigned unused = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &edx) != 0 &&
         (edx & kBFloat16AndTiles) == kBFloat16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

bool has_neon_bf16() {
#ifdef __APPLE__
  int present = 0;
  std::size_t size = sizeof(present);
  return sysctlbyname("hw.optional.arm.FEAT_BF16", &present, &size, nullptr, 0) == 0 &&
         present != 0;
#elif defined(__aarch64__)
  // HWCAP2_BF16, which older headers lack.
  constexpr unsigned long kBFloat16 = 1UL << 14U;
  return (getauxval(AT_HWCAP2) & kBFloat16) != 0;
#else
  return false;
#endif
}

}  // namespace envoi::cpu
