#pragma once

#include <cstdint>
#include <string_view>

#include "ir/text.h"

/// What a file may hold, so that reading it is quick. The IR has its own limits on shapes.
namespace envoi::format {

struct Limit {
  std::uint64_t most;
  std::string_view unit;
};

inline constexpr Limit kHeaderBytes{1U << 28U, "bytes of graphs"};
inline constexpr Limit kMethods{256, "methods"};
inline constexpr Limit kNodes{1U << 20U, "nodes"};
inline constexpr Limit kSymbols{1U << 16U, "symbols in a method"};
inline constexpr Limit kNesting{32, "levels of branches and loops"};
/// A few entries can spell a long expression, which is walked wherever it is used.
inline constexpr Limit kSizeTerms{1U << 26U, "terms in its sizes"};
inline constexpr Limit kWeightBytes{std::uint64_t{1} << 40U, "bytes of weights and state"};

inline void require_within(const Limit& limit, std::uint64_t count) {
  if (count > limit.most) {
    throw FormatError(
        ir::text("the program is over a limit: it has more than ", limit.most, ' ', limit.unit));
  }
}

/// A running total that stays within a limit.
class Tally {
 public:
  explicit Tally(const Limit& limit) : limit_(limit) {}

  void add(std::uint64_t count) {
    require_within(limit_, count);
    require_within(limit_, total_ += count);
  }

 private:
  Limit limit_;
  std::uint64_t total_ = 0;
};

}  // namespace envoi::format
