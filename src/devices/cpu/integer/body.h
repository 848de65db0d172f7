#pragma once

#include <optional>

#include "fusion/kernel.h"

/// How quantizing and dequantizing look in the code of a kernel. Values are its instructions.
namespace envoi::cpu {

/// The value of a float32 Literal that is not NaN.
std::optional<float> number_of(const bound::Instruction& instruction);

/// uint8(clip(rint(x * inverse) + zero, low, high)), with bounds that are codes.
struct Quantizing {
  int x;
  int inverse;
  int zero;
  float low;
  float high;
};
std::optional<Quantizing> as_quantizing(const bound::Kernel& kernel,
                                        const bound::Instruction& cast);

/// (float32(codes) - zero) * scale, where the codes are uint8.
struct Dequantizing {
  int codes;
  float zero;
  int scale;
};
std::optional<Dequantizing> as_dequantizing(const bound::Kernel& kernel,
                                            const bound::Instruction& product);

}  // namespace envoi::cpu
