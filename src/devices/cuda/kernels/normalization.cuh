// Softmax, layer norm and RMS norm. A team of kTeam threads takes each row, and each of them kItems
// groups. If kResident, the row stays in registers; else every pass computes the prologue anew.

#include "team.cuh"

/// One thread's share of a row.
struct Share {
  const Arguments& arguments;
  index_t row;
  int member;
  Number held[kHeld][kWidth];

  INLINE bool has(int item) const { return !kRagged || index_t(item) * kTeam + member < kGroups; }

  INLINE index_t group(int item) const { return has(item) ? index_t(item) * kTeam + member : 0; }

  template <class Visitor>
  INLINE void for_each(Visitor visit) {
#pragma unroll(kResident ? kHeld : 2)
    for (int item = 0; item < kItems; ++item) {
      if constexpr (!kResident) {
        evaluate<Prologue>(arguments, row, group(item), held[0]);
      }
      if (has(item)) {
        visit(item, held[item % kHeld]);
      }
    }
  }

  template <class Term, class Combine>
  INLINE Number fold(Number total, Term term, Combine combine) {
    for_each([&](int, Number(&values)[kWidth]) {
      UNROLL for (Number& value : values) {
        total = combine(total, term(value));
      }
    });
    return total;
  }

  template <class Term>
  INLINE Number sum(Term term) {
    return sum_team<kTeam>(fold(0, term, [](Number a, Number b) { return a + b; }));
  }
};

/// What follows the statistics, for one group.
struct Ending {
  Scale scale;
  Shift shift;
  Body body;

  INLINE void prefetch(const Arguments& arguments, index_t row, index_t group) {
    scale.prefetch(arguments, row, group);
    shift.prefetch(arguments, row, group);
    body.prefetch(arguments, row, group);
  }

  INLINE void fetch(const Arguments& arguments, index_t row, index_t group) {
    scale.fetch(arguments, row, group);
    shift.fetch(arguments, row, group);
    body.fetch(arguments, row, group);
  }

  INLINE void finish(const Arguments& arguments, index_t row, index_t group,
                     Number (&values)[kWidth]) const {
    Number scales[kWidth];
    Number shifts[kWidth];
    scale.finish(arguments, row, group, scales);
    shift.finish(arguments, row, group, shifts);
    UNROLL for (int lane = 0; lane < kWidth; ++lane) {
      values[lane] = fma(values[lane], scales[lane], shifts[lane]);
    }
    body.finish(arguments, row, group, values);
  }
};

struct Normalization {
  Share share;
  Prologue prologues[kHeld];
  Ending endings[kHeld];

  INLINE void prefetch() {
    if constexpr (kResident) {
      UNROLL for (int item = 0; item < kHeld; ++item) {
        prologues[item].prefetch(share.arguments, share.row, share.group(item));
        endings[item].prefetch(share.arguments, share.row, share.group(item));
      }
    }
  }

  INLINE void fetch() {
    if constexpr (kResident) {
      UNROLL for (int item = 0; item < kHeld; ++item) {
        prologues[item].fetch(share.arguments, share.row, share.group(item));
        endings[item].fetch(share.arguments, share.row, share.group(item));
      }
    }
  }

  /// The whole block must call it. If the row `exists`, each group goes through the body, and then
  /// to `take(group, values)`.
  template <class Take>
  INLINE void finish(bool exists, Take take) {
    const Arguments& arguments = share.arguments;
    if constexpr (kResident) {
      UNROLL for (int item = 0; item < kHeld; ++item) {
        prologues[item].finish(arguments, share.row, share.group(item), share.held[item]);
      }
    }

    const auto itself = [](Number x) { return x; };
    Number center = 0;
    Number factor;
    if constexpr (kSoftmax) {
      const auto larger = [](Number a, Number b) { return op::maximum(a, b); };
      center = combine_team<kTeam>(share.fold(decode<float>(0xff800000), itself, larger), larger);
      factor = 1 / share.sum([&](Number x) { return exp(x - center); });
    } else {
      if constexpr (kCentered) {
        center = share.sum(itself) / kColumns;
      }
      const Number squares = share.sum([&](Number x) { return (x - center) * (x - center); });
      factor = rsqrt(fma(squares, Number(1) / kColumns, Number(kEpsilon)));
    }

    if (!exists) {
      return;
    }
    share.for_each([&](int item, Number(&values)[kWidth]) {
      UNROLL for (Number& value : values) {
        value = (kSoftmax ? exp(value - center) : value - center) * factor;
      }
      Ending& ending = endings[item % kHeld];
      if constexpr (!kResident) {
        ending.prefetch(arguments, share.row, share.group(item));
        ending.fetch(arguments, share.row, share.group(item));
      }
      ending.finish(arguments, share.row, share.group(item), values);
      take(share.group(item), values);
    });
  }
};
