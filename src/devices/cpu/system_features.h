#pragma once

// The assemblers of older Clangs cannot be told to accept BFDOT.
#if defined(__aarch64__) && (!defined(__clang__) || __clang_major__ >= 19)
#define ENVOI_HAS_NEON_BF16 1
#else
#define ENVOI_HAS_NEON_BF16 0
#endif

/// The extensions about which the operating system has to be asked.
namespace envoi::cpu {

/// Whether the processor has AMX-BF16, and the process has been allowed its registers.
bool request_amx_bf16();

bool has_neon_bf16();

}  // namespace envoi::cpu
