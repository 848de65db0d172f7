#pragma once

#include <algorithm>
#include <cstdint>

#include "devices/cpu/step.h"

namespace envoi::cpu {

/// One sequence's part of a PagedAttention, as its operands describe it.
struct Span {
  std::int64_t first_token;
  std::int64_t count;
  std::int64_t first_position;
  const std::int64_t* pages;

  Span(const bound::Step& step, const Call& call, std::int64_t number);

  /// The keys that any of these of its queries sees.
  [[nodiscard]] Range seen_by(Range queries, std::int64_t window) const {
    const std::int64_t first = window == 0 ? 0 : first_position + queries.begin - window + 1;
    return {std::max<std::int64_t>(first, 0), first_position + queries.end};
  }
};

/// The keys or the values of a PagedAttention.
class PagedRows {
 public:
  using Operand = ir::PagedAttention::Operand;

  PagedRows(const bound::Step& step, Operand rows, Operand scales, const Kernels& kernels);

  [[nodiscard]] std::int64_t size() const { return rows_.dims[3]; }

  /// The leading positions of a range that lie in one page.
  [[nodiscard]] Range in_first_page(Range positions) const {
    const std::int64_t page_end = round_up(positions.begin + 1, rows_.dims[2]);
    return {positions.begin, std::min(positions.end, page_end)};
  }

  /// Positions of one page as dense floats: where they lie, or else converted into `spare`.
  FloatRows read(const Call& call, const Span& span, std::int64_t group, Range positions,
                 float* spare) const;
  /// Any positions, as dense floats. It may write a block beyond them.
  void copy(const Call& call, const Span& span, std::int64_t group, Range positions,
            float* to) const;
  /// Asks for the start of a position's page to be cached, which no prefetcher could foresee.
  void announce(const Call& call, const Span& span, std::int64_t group,
                std::int64_t position) const;

 private:
  [[nodiscard]] std::int64_t row_of(const Span& span, std::int64_t group,
                                    std::int64_t position) const;
  [[nodiscard]] const std::byte* address(const Call& call, std::int64_t row) const;

  const Kernels& kernels_;
  const bound::View& rows_;
  const bound::View* scales_;
};

}  // namespace envoi::cpu
