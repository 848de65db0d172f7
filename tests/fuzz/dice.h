#pragma once

#include <cstdint>
#include <iterator>
#include <random>
#include <vector>

#include "ir/weight.h"

namespace envoi::fuzz {

/// Random choices that follow from a seed alone, so that a finding repeats.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  /// 0 if `count` is not positive.
  std::int64_t below(std::int64_t count);
  bool one_in(std::int64_t count) { return below(count) == 0; }

  /// `items` is not empty.
  template <class Items>
  auto pick(const Items& items) {
    return *std::next(std::begin(items), below(std::ssize(items)));
  }

  /// Mostly small, often near a width at which kernels change course, and sometimes absurd.
  std::int64_t number();

  /// Elements that are ordinary numbers, or else arbitrary bits.
  std::vector<std::byte> elements(DType dtype, std::int64_t count);
  /// Throws GraphError if the type is symbolic or large.
  ir::WeightPtr weight(const ir::Type& type);

 private:
  std::mt19937_64 engine_;
};

}  // namespace envoi::fuzz
