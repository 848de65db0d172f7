#include "runtime/overlap.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <vector>

namespace envoi::runtime {
namespace {

constexpr int kMaxGuesses = 1 << 17;

/// `stride` times a count from 0 to `most`.
struct Term {
  std::int64_t stride;
  std::int64_t most;
};

/// Decides a bounded linear Diophantine equation by a depth-first search, largest stride first.
class Equation {
 public:
  explicit Equation(std::vector<Term> terms) {
    std::ranges::sort(terms, std::greater(), &Term::stride);
    for (const Term& term : terms) {
      if (!terms_.empty() && terms_.back().stride == term.stride) {
        terms_.back().most += term.most;
      } else if (term.stride > 0 && term.most > 0) {
        terms_.push_back(term);
      }
    }
    reaches_.resize(terms_.size() + 1);
    divisors_.resize(terms_.size() + 1);
    for (std::size_t first = terms_.size(); first-- > 0;) {
      reaches_[first] = reaches_[first + 1] + terms_[first].stride * terms_[first].most;
      divisors_[first] = std::gcd(divisors_[first + 1], terms_[first].stride);
    }
  }

  /// Whether the terms from `first` on can add up to `total`.
  bool can_give(std::int64_t total, std::size_t first = 0) {
    if (total == 0 || ++guesses_ > kMaxGuesses) {
      return true;
    }
    if (total < 0 || total > reaches_[first] || total % divisors_[first] != 0) {
      return false;
    }
    const auto [stride, most] = terms_[first];
    for (std::int64_t count = std::min(most, total / stride); count >= 0; --count) {
      const std::int64_t rest = total - count * stride;
      if (rest > reaches_[first + 1]) {
        return false;
      }
      if (can_give(rest, first + 1)) {
        return true;
      }
    }
    return false;
  }

 private:
  std::vector<Term> terms_;
  /// The largest sum, and the greatest common divisor, of the terms from each one on.
  std::vector<std::int64_t> reaches_;
  std::vector<std::int64_t> divisors_;
  int guesses_ = 0;
};

/// The offsets of an array's elements from its lowest address, in units of 1 / `width` elements.
std::vector<Term> offsets_of(const Array& array, std::int64_t width) {
  const passes::Layout& layout = array.layout;
  if (layout.is_dense()) {
    return {{width, layout.span() - 1}};
  }
  std::vector<Term> terms;
  terms.reserve(layout.dims.size());
  for (std::size_t axis = 0; axis < layout.dims.size(); ++axis) {
    terms.push_back({std::abs(layout.strides[axis]) * width, layout.dims[axis] - 1});
  }
  return terms;
}

}  // namespace

bool overlap(const Array& left, const Array& right) {
  const auto start = [](const Array& x) { return std::bit_cast<std::uintptr_t>(x.buffer->data()); };
  const auto end = [&](const Array& x) { return start(x) + x.buffer->bytes(); };
  if (std::max(start(left), start(right)) >= std::min(end(left), end(right))) {
    return false;
  }
  // A shared byte lies so far after the start of one array, and so far before the end of the other.
  std::vector<Term> terms;
  for (const Array* array : {&left, &right}) {
    const auto width = static_cast<std::int64_t>(dtype_size(array->dtype));
    std::ranges::copy(offsets_of(*array, width), std::back_inserter(terms));
    terms.push_back({1, width - 1});
  }
  return Equation(terms).can_give(static_cast<std::int64_t>(end(right) - 1 - start(left)));
}

bool overlaps_itself(const Array& array) {
  if (array.layout.is_dense()) {
    return false;
  }
  std::vector<Term> axes = offsets_of(array, 1);
  std::ranges::sort(axes, std::greater(), &Term::stride);
  // The first axis on which two elements differ moves forward, and the later ones move either way.
  for (auto first = axes.begin(); first != axes.end(); ++first) {
    std::vector<Term> moves = {{first->stride, first->most - 1}};
    std::int64_t back = 0;
    for (const Term& later : std::span(first + 1, axes.end())) {
      moves.push_back({later.stride, 2 * later.most});
      back += later.stride * later.most;
    }
    if (first->most > 0 && Equation(moves).can_give(back - first->stride)) {
      return true;
    }
  }
  return false;
}

}  // namespace envoi::runtime
