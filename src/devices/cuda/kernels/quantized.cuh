#pragma once

// Weights [columns, kDepth] that are stored densely as codes of kBits, with a Scale and perhaps a
// zero for every kGroupDepth of them.

constexpr int kCodesPerWord = 32 / kBits;
constexpr int kCodeMask = (1 << kBits) - 1;
constexpr float kUsualZero = 1 << (kBits - 1);

INLINE index_t code_offset(index_t column, count_t depth) {
  return column * (kDepth / (8 / kBits)) + index_t(depth / (8 / kBits));
}

INLINE index_t group_offset(index_t column, count_t depth) {
  return column * (kDepth / kGroupDepth) + index_t(depth / kGroupDepth);
}

struct Group {
  float scale;
  float zero;
};

INLINE Group load_group(const Arguments& arguments, index_t column, index_t depth) {
  Group group{load(arguments.scales + group_offset(column, depth)), kUsualZero};
#if HAS_ZEROS
  group.zero = load(arguments.zeros + group_offset(column, depth));
#endif
  return group;
}

/// A word's code at `position`, less `zero`, times `unit`, a power of two. Converting an integer is
/// slow, so the code becomes the mantissa of a float whose exponent makes it count in such units.
INLINE float centered_code(uint32 word, int position, float zero, float unit = 1) {
  const int shift = position * kBits % 16;
  const float base = (1 << (23 - shift)) * unit;
  uint32 bits;
  // (a & b) | c
  asm("lop3.b32 %0, %1, %2, %3, 0xea;"
      : "=r"(bits)
      : "r"(word >> (position * kBits - shift)), "r"(kCodeMask << shift),
        "r"(__float_as_uint(base)));
  return __uint_as_float(bits) - (base + zero * unit);
}
