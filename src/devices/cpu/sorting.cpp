#include "devices/cpu/sorting.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <type_traits>
#include <utility>

#include "devices/cpu/dtypes.h"
#include "devices/cpu/scalar.h"

namespace envoi::cpu {
namespace {

template <class T>
using Key = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

/// With its position in each item, any sort is stable.
struct Item {
  std::uint64_t key;
  std::int64_t position;

  bool operator<(const Item& other) const {
    return key < other.key || (key == other.key && position < other.position);
  }
};

/// From here on, the 256 counters of a radix pass cost less than the comparisons that they save.
constexpr std::int64_t kShortestRadixSort = 96;

/// An unsigned integer that sorts as the value does.
template <class T, bool kDescending>
Key<T> sort_key(T value) {
  constexpr Key<T> kSign = Key<T>{1} << (8 * sizeof(T) - 1);
  Key<T> key = 0;
  if constexpr (std::is_floating_point_v<T>) {
    // Adding zero turns -0 into 0.
    const auto bits = std::bit_cast<Key<T>>(value + T{0});
    const Key<T> flipped = bits ^ ((bits & kSign) != 0 ? ~Key<T>{0} : kSign);
    key = is_nan(value) ? ~Key<T>{0} : flipped;
  } else {
    key = static_cast<Key<T>>(value) ^ (std::is_signed_v<T> ? kSign : 0);
  }
  return kDescending ? ~key : key;
}

/// LSD radix sort, which skips the bytes that all keys share. Gives where the result is.
Item* radix_sort(Item* items, Item* spare, std::int64_t count) {
  std::uint64_t differing = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    differing |= items[i].key ^ items[0].key;
  }
  for (unsigned shift = 0; shift < 64; shift += 8) {
    const auto digit = [shift](std::uint64_t key) { return key >> shift & 0xffU; };
    if (digit(differing) == 0) {
      continue;
    }
    std::array<std::int64_t, 256> places{};
    for (std::int64_t i = 0; i < count; ++i) {
      ++places[digit(items[i].key)];
    }
    std::exclusive_scan(places.begin(), places.end(), places.begin(), std::int64_t{0});
    for (std::int64_t i = 0; i < count; ++i) {
      spare[places[digit(items[i].key)]++] = items[i];
    }
    std::swap(items, spare);
  }
  return items;
}

/// Room for the candidates for the first `kept` places. Each time it fills, half of them go.
std::int64_t candidate_room(const Ranking& ranking) {
  return std::min(2 * (ranking.start + ranking.count) + 16, ranking.length);
}

/// Whether the places are so many that sorting all is quicker than choosing them first.
bool sorts_all(const Ranking& ranking) {
  return ranking.length >= kShortestRadixSort && 8 * ranking.count > ranking.length;
}

/// Gathers items among which are the first `kept`, and gives their number.
template <class T, bool kDescending>
std::int64_t gather_candidates(Item* items, const T* values, const Ranking& ranking) {
  const std::int64_t kept = ranking.start + ranking.count;
  const std::int64_t room = sorts_all(ranking) ? ranking.length : candidate_room(ranking);
  std::int64_t i = 0;
  for (; i < room; ++i) {
    items[i] = {sort_key<T, kDescending>(values[i]), i};
  }
  std::int64_t count = room;
  while (i < ranking.length) {
    std::nth_element(items, items + kept - 1, items + count);
    const T worst = values[items[kept - 1].position];
    for (count = kept; count < room && i < ranking.length; ++i) {
      // A NaN on either side makes a candidate, whose key then decides.
      if (!(kDescending ? values[i] <= worst : values[i] >= worst)) {
        items[count++] = {sort_key<T, kDescending>(values[i]), i};
      }
    }
  }
  return count;
}

template <class T, bool kDescending>
void rank(std::int64_t* positions, const void* values, const Ranking& ranking, void* scratch) {
  auto* items = static_cast<Item*>(scratch);
  const std::int64_t count =
      gather_candidates<T, kDescending>(items, static_cast<const T*>(values), ranking);
  if (sorts_all(ranking)) {
    items = radix_sort(items, items + count, count);
  } else {
    Item* end = items + ranking.start + ranking.count;
    std::nth_element(items, end - 1, items + count);
    if (ranking.start > 0 && ranking.count > 1) {
      std::nth_element(items, items + ranking.start, end - 1);
    }
    std::sort(items + ranking.start, end - 1);
  }
  for (std::int64_t i = 0; i < ranking.count; ++i) {
    positions[i] = items[ranking.start + i].position;
  }
}

}  // namespace

std::size_t Ranking::scratch_bytes() const {
  return (sorts_all(*this) ? 2 * length : candidate_room(*this)) * sizeof(Item);
}

Rank find_rank(DType dtype, bool descending) {
  return visit_wide(dtype, [descending]<class T>(T /*zero*/) -> Rank {
    return descending ? rank<T, true> : rank<T, false>;
  });
}

}  // namespace envoi::cpu
