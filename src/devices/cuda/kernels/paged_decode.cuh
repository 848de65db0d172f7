// Flash decoding for the spans of up to kShortSpan tokens. A block takes one token and kTileHeads
// heads of one group, so it reads their keys once. Its warps, and up to kSplits blocks, divide the
// keys. Rows go straight to registers, which leaves shared memory to the GEMVs around it.

#include "pages.cuh"
#include "partials.cuh"
#include "shared_memory.cuh"
#include "team.cuh"

constexpr int kWarps = kThreads / 32;
constexpr uint32 kHeadTiles = divide_up(kHeadsPerGroup, kTileHeads);

/// A block's query and keys. `first` and `limit` bound those that it takes.
struct Work {
  Span span;
  index_t token;
  index_t group;
  index_t first_head;
  int heads;
  index_t first;
  index_t limit;

  INLINE bool has(index_t key) const { return key >= first && key < limit; }
};

/// Brings the rows of kCount keys from `first` on into the L2 cache, by kLanes threads.
template <int kCount, int kLanes>
INLINE void prefetch_rows(const Arguments& arguments, const Work& work, index_t first) {
  constexpr int kLineSize = 128 / sizeof(Stored);
  constexpr int kLines = divide_up(kKeySize > kValueSize ? kKeySize : kValueSize, kLineSize);
  UNROLL for (int start = 0; start < kCount * kLines; start += kLanes) {
    const uint32 line = start + threadIdx.x % kLanes;
    const index_t key = first + line / kLines;
    const int element = line % kLines * kLineSize;
    if (line < kCount * kLines && work.has(key)) {
      const index_t row = work.span.row_of(work.group, key);
      prefetch_to_l2(arguments.keys + (row * kKeySize + lesser(element, kKeySize - 1)));
      prefetch_to_l2(arguments.values + (row * kValueSize + lesser(element, kValueSize - 1)));
    }
  }
}

/// For each head, what each warp found.
using OfWarps = Partial<kValueSize>[kTileHeads][kWarps];

// Each defines kStepKeys, the keys that a block takes at a time, and `attend`.
#if USES_TENSOR_CORES
#include "paged_decode_half.cuh"
#else
#include "paged_decode_float.cuh"
#endif

/// Blocks divide the keys while multiprocessors would be idle, or while a long sequence would keep
/// the others waiting. Merging takes as long as a second step.
INLINE int count_splits(const Arguments& arguments, count_t keys) {
  const count_t steps = (keys + kStepKeys - 1) / kStepKeys;
  const count_t to_fill = steps <= 2 ? 1 : lesser<count_t>(steps, kFillingSplits);
  return lesser<count_t>(op::maximum<count_t>(to_fill, keys / kLongestSplit), kSplits);
}

/// Calls `action(head, column)` for this thread's share of the results.
template <class Action>
INLINE void for_each_result(const Work& work, Action action) {
  UNROLL for (int start = 0; start < kTileHeads * kValueSize; start += kThreads) {
    const uint32 place = start + threadIdx.x;
    if (place < work.heads * kValueSize) {
      action(place / kValueSize, place % kValueSize);
    }
  }
}

INLINE void run(const Arguments& arguments) {
  if constexpr (kNextMayStartEarly) {
    let_next_kernel_start();
  }
  if constexpr (!kSpansAreSettled) {
    await_previous_kernel();
  }
  const uint32 item = blockIdx.x % uint32(kItems);
  const int split = blockIdx.x / uint32(kItems);
  const uint32 slot = item / (kHeadTiles * kKeyHeads);
  const index_t query = slot % uint32(kShortSpan);
  const int tile_head = item % kHeadTiles * kTileHeads;
  Work work{Span(arguments, slot / uint32(kShortSpan))};
  work.token = work.span.first_token + query;
  work.group = item / kHeadTiles % kKeyHeads;
  work.first_head = work.group * kHeadsPerGroup + tile_head;
  work.heads = lesser<int>(kHeadsPerGroup - tile_head, kTileHeads);

  // Splits begin at multiples of 16, so that no tile of keys lies in two pages.
  const index_t seen_first = work.span.first_key(query);
  const index_t seen_limit = work.span.first_position + query + 1;
  const count_t tiles = (seen_limit + 15) / 16 - seen_first / 16;
  const int splits = count_splits(arguments, tiles * 16);
  const auto start_of = [&](int part) -> index_t {
    return (seen_first / 16 + tiles / splits * part + lesser<count_t>(tiles % splits, part)) * 16;
  };
  work.first = op::maximum(start_of(split), seen_first);
  work.limit = lesser(start_of(split + 1), seen_limit);
  const bool exists = work.span.count <= kShortSpan && query < work.span.count && split < splits;
  if (exists) {
    prefetch_rows<kStepKeys, kThreads>(arguments, work, work.first / 16 * 16);
  } else if (blockIdx.x > 0) {
    // One block's wait is enough to keep this kernel from ending before the last.
    return;
  }
  await_inputs();
  if (!exists) {
    return;
  }

  OfWarps& of_warps = *reinterpret_cast<OfWarps*>(shared_memory);
  attend(arguments, work, of_warps);
  __syncthreads();
  const auto finish = [&](int head, int column, Partial<1> result) {
    result.sums[0] *=
        normalizer(result.total + sink_weight(arguments, work.first_head + head, result.peak));
    evaluate<Body>(arguments, work.token, (work.first_head + head) * kValueSize + column,
                   result.sums);
  };
  const auto of_splits = [&](int head) {
    auto* all = reinterpret_cast<Partial<kValueSize>*>(arguments.workspace);
    return all + (int64(item) * kTileHeads + head) * kSplits;
  };
  for_each_result(work, [&](int head, int column) {
    const Partial<1> result = merge<kWarps>(of_warps[head], kWarps, column);
    splits == 1 ? finish(head, column, result) : put(of_splits(head)[split], column, result);
  });
  if (splits == 1 || !arrives_last(arguments.counters + item, splits)) {
    return;
  }
  for_each_result(work, [&](int head, int column) {
    constexpr int kTogether = 17;
    Partial<1> result = {{}, negative_infinity(), 0};
    NO_UNROLL for (int first = 0; first < splits; first += kTogether) {
      result = merge<kTogether>(of_splits(head) + first, splits - first, column, result);
    }
    finish(head, column, result);
  });
}
