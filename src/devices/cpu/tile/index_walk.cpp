#include "devices/cpu/tile/index_walk.h"

#include <algorithm>
#include <cstdlib>

#include "fusion/kernel.h"

namespace envoi::cpu {
namespace {

constexpr std::int64_t kUnbounded = std::int64_t{1} << 62U;

/// Shortens `count` until so many steps of `stride` fit in the room on that side, which they use
/// up.
void fit(std::int64_t stride, std::int64_t& count, std::int64_t& below, std::int64_t& above) {
  std::int64_t& room = stride < 0 ? below : above;
  const std::int64_t step = std::abs(stride);
  if (step * (count - 1) > room) {
    count = room / step + 1;
  }
  room -= step * (count - 1);
}

/// Shrinks `box` until values with these strides stay so near to the first. Long rows come first.
void confine(Strides strides, std::int64_t below, std::int64_t above, Box& box) {
  fit(strides.column, box.columns, below, above);
  fit(strides.row, box.rows, below, above);
}

/// Takes from `stride` the quotient, if it is a multiple of the divisor.
std::int64_t take_multiple(std::int64_t& stride, std::int64_t divisor) {
  if (std::abs(stride) < divisor || stride % divisor != 0) {
    return 0;
  }
  const std::int64_t quotient = stride / divisor;
  stride = 0;
  return quotient;
}

struct Division {
  Linear quotient;
  Linear remainder;
};

Division divide(Linear linear, std::int64_t divisor, Box& box) {
  const Strides whole = {take_multiple(linear.strides.row, divisor),
                         take_multiple(linear.strides.column, divisor)};
  const std::int64_t remainder = linear.start % divisor;
  confine(linear.strides, remainder, divisor - 1 - remainder, box);
  return {{linear.start / divisor, whole}, {remainder, linear.strides}};
}

Linear linearize_atom(const bound::Atom& atom, const Computations& computations, Box& box) {
  using Kind = bound::Atom::Kind;
  if (atom.kind == Kind::Variable) {
    return atom.id == fusion::kRow ? Linear{box.row, {1, 0}} : Linear{box.column, {0, 1}};
  }
  if (atom.kind == Kind::Computed) {
    return {std::clamp<std::int64_t>(computations.value(atom.id, box), 0, atom.max), {}};
  }
  Linear linear = linearize(atom.operand, computations, box);
  if (atom.kind == Kind::Clamp) {
    const bool inside = separate(linear, atom.min, atom.max, box);
    return inside ? linear : Linear{std::clamp(linear.start, atom.min, atom.max), {}};
  }
  if (atom.divisor != 1) {
    linear = divide(linear, atom.divisor, box).quotient;
  }
  return atom.modulus != 0 ? divide(linear, atom.modulus, box).remainder : linear;
}

}  // namespace

Linear linearize(const bound::Index& index, const Computations& computations, Box& box) {
  Linear sum{index.constant(), {}};
  for (const bound::Term& term : index.terms()) {
    const Linear part = linearize_atom(*term.atom, computations, box);
    sum.start += term.factor * part.start;
    sum.strides.row += term.factor * part.strides.row;
    sum.strides.column += term.factor * part.strides.column;
  }
  return sum;
}

bool separate(const Linear& linear, std::int64_t low, std::int64_t high, Box& box) {
  if (linear.start < low) {
    confine(linear.strides, kUnbounded, low - 1 - linear.start, box);
    return false;
  }
  if (linear.start > high) {
    confine(linear.strides, linear.start - high - 1, kUnbounded, box);
    return false;
  }
  confine(linear.strides, linear.start - low, high - linear.start, box);
  return true;
}

}  // namespace envoi::cpu
