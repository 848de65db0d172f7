#pragma once

#include <cstdint>

namespace envoi::ir {

/// Folds one more value into a hash. The same on every run, so orders made from it repeat.
constexpr std::uint64_t hash_mix(std::uint64_t seed, std::uint64_t value) {
  const std::uint64_t mixed = (seed + value + 1) * 0x9e3779b97f4a7c15ULL;
  return (mixed ^ (mixed >> 29U)) + (seed << 7U);
}

}  // namespace envoi::ir
