// Flash attention on Hopper for the long spans of a PagedAttention. One warp has TMA fetch pages
// for the warpgroups of attention_consumer.cuh.
//
// Tiles are taken from the last to the first. Where the queries are too few to fill the GPU, as in
// a short turn of a long chat, up to kSplits blocks divide the keys.

#include "attention_consumer.cuh"
#include "pages.cuh"
#include "partials.cuh"

struct Maps {
  TensorMap keys;
  TensorMap values;
};

constexpr int kTilePages = kTileKeys / kPageSize;
constexpr int kPageBytes = kPageSize * 128;
/// Named barriers, one for each warpgroup.
constexpr int kQueryBarriers = kTurnBarriers + kConsumers;

INLINE uint32 swizzled(int row, int chunk, int part_bytes) {
  return chunk / 8 * part_bytes + row * 128 + (chunk % 8 ^ row % 8) * 16;
}

struct Work : QueryTile<kTileQueries> {
  index_t head;
  /// The keys that any of its queries sees.
  index_t first;
  index_t limit;
  /// This block's part of them.
  int split;
  int splits = 1;
  int steps;
  index_t last_start;

  INLINE explicit Work(const Arguments& arguments)
      : QueryTile(arguments, tile_of_block(kSplits)),
        head(head_of_block(kSplits)),
        first(first_key(first_query)),
        limit(first_position + lesser<index_t>(first_query + kTileQueries, count)),
        split(blockIdx.x % uint32(kSplits)) {
    // Merging takes as long as about four steps.
    constexpr int kFewestToSplit = 8;
    const index_t start = first / kPageSize * kPageSize;
    const int all = (limit - start + kTileKeys - 1) / kTileKeys;
    if (MAY_SPLIT && all >= kFewestToSplit) {
      splits = lesser<int>(all / 2, kSplits);
    }
    const int end = all * (split + 1) / splits;
    steps = end - all * split / splits;
    last_start = start + (end - 1) * kTileKeys;
  }

  INLINE bool exists() const { return QueryTile::exists() && split < splits; }
  INLINE index_t tile_start(int step) const { return last_start - step * kTileKeys; }
};

/// Lane p < kTilePages looks after page p of a tile.
struct Page {
  index_t position;
  /// In the pool. TMA gives zeros for a row before it.
  int row;

  INLINE Page(const Work& work, int step)
      : position(work.tile_start(step) + threadIdx.x % 32 * kPageSize), row(-kPageSize) {
    if (threadIdx.x % 32 < kTilePages && position < work.limit) {
      row = work.row_of(work.head / kHeadsPerGroup, position);
    }
  }

  INLINE bool is_partly_seen(const Work& work) const {
    return row >= 0 && (position < work.first || position + kPageSize > work.limit);
  }
};

/// The rest of such a page may hold anything, and 0 times a NaN is not 0. The warp copies it.
INLINE void copy_seen_values(const Arguments& arguments, const Work& work, const Page& own,
                             int page, uint32 tile) {
  constexpr int kChunks = kValueSize / 8;
  const index_t position = shuffle(own.position, page);
  const index_t first_row = shuffle(own.row, page);
  NO_UNROLL for (uint32 item = threadIdx.x % 32; item < kPageSize * kChunks; item += 32) {
    const int row = item / kChunks;
    copy_chunk(tile + swizzled(page * kPageSize + row, item % kChunks, ValueSlot::kPartBytes),
               value_at(arguments, first_row + row).elements + item % kChunks * 8,
               position + row >= work.first && position + row < work.limit);
  }
  commit_copies();
  await_copies<0>();
  publish_tile();
}

template <class AnySlot>
INLINE void fill(const Arguments& arguments, const TensorMap& map, const Work& work,
                 const AnySlot& slot, const Page& page, bool is_copied) {
  slot.await_free();
  const uint32 copied = __ballot_sync(kWholeWarp, is_copied);
  NO_UNROLL for (uint32 left = copied; left != 0; left &= left - 1) {
    copy_seen_values(arguments, work, page, __ffs(left) - 1, slot.buffer());
  }
  __syncwarp();
  const int lane = threadIdx.x % 32;
  if (lane == 0) {
    expect_bytes(slot.full(), AnySlot::kTileBytes - __popc(copied) * AnySlot::kParts * kPageBytes);
  }
  __syncwarp();
  if (lane < kTilePages && !is_copied) {
    UNROLL for (int part = 0; part < AnySlot::kParts; ++part) {
      asm volatile(COPY_TENSOR("2d.shared::cluster.global") "{%3, %4}], [%2];" ::"r"(
                       slot.buffer() + part * AnySlot::kPartBytes + lane * kPageBytes),
                   "l"(&map), "r"(slot.full()), "r"(part * 64), "r"(page.row)
                   : "memory");
    }
  }
}

/// The keys are a step ahead of the values, as they are used.
INLINE void produce(const Arguments& arguments, const Maps& maps, const Work& work) {
  const auto fill_keys = [&](int step, const Page& page) {
    fill(arguments, maps.keys, work, KeySlot(step), page, false);
  };
  const auto fill_values = [&](int step, const Page& page) {
    fill(arguments, maps.values, work, ValueSlot(step), page, page.is_partly_seen(work));
  };
  Page page(work, 0);
  fill_keys(0, page);
  NO_UNROLL for (int step = 1; step < work.steps; ++step) {
    const Page next(work, step);
    fill_keys(step, next);
    fill_values(step - 1, page);
    page = next;
  }
  fill_values(work.steps - 1, page);
}

struct PagedConsumer : Consumer {
  const Work& work;

  INLINE PagedConsumer(const Work& work, int group) : Consumer(group), work(work) {}

  INLINE index_t first_query() const { return work.first_query + group * 64; }
  INLINE index_t query(int half) const { return work.first_query + row(half); }

  INLINE void load_queries(const Arguments& arguments) const {
    constexpr uint32 kChunks = kKeySize / 8;
    const uint32 queries = QuerySlot(0).buffer() + group * 64 * 128;
    UNROLL for (int start = 0; start < 64 * kChunks; start += 128) {
      const uint32 item = start + threadIdx.x % 128;
      const index_t own = first_query() + item / kChunks;
      const Element* row = query_at(arguments, work.first_token + own, work.head).elements;
      copy_chunk(queries + swizzled(item / kChunks, item % kChunks, QuerySlot::kPartBytes),
                 row + item % kChunks * 8, own < work.count);
    }
    commit_copies();
    await_copies<0>();
    publish_tile();
    sync_group();
  }

  INLINE void sync_group() const {
    asm volatile("bar.sync %0, 128;" ::"r"(kQueryBarriers + group) : "memory");
  }

  INLINE void hide_unseen(int step) {
    const index_t start = work.tile_start(step);
    const bool has_future = start + kTileKeys > work.first_position + first_query() + 1;
    if (!has_future && (kWindow == 0 || start >= work.first_key(first_query() + 63))) {
      return;
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      const index_t own = lesser(query(half), work.count - 1);
      hide_outside<(kWindow > 0)>(half, work.first_key(own) - start,
                                  work.first_position + own - start);
    }
  }

  INLINE void adjust(int step) {
    if constexpr (kHasSoftCap) {
      UNROLL for (int i = 0; i < kTileKeys / 2; ++i) {
        scores[i] = capped_score(scores[i]);
      }
    }
    hide_unseen(step);
  }

#if MAY_SPLIT
  INLINE Partial<kValueSize>* partials(const Arguments& arguments, int half) const {
    const int64 token = work.first_token + lesser(query(half), work.count - 1);
    auto* all = reinterpret_cast<Partial<kValueSize>*>(arguments.workspace);
    return all + (token * kHeads + work.head) * kSplits;
  }

  /// As `arrives_last`, for one warpgroup of each split.
  INLINE bool is_last_to_arrive(const Arguments& arguments) const {
    uint32* counter = arguments.counters + blockIdx.x / uint32(kSplits) * kConsumers + group;
    __threadfence();
    sync_group();
    uint32 last = threadIdx.x % 128 == 0 && atomicInc(counter, work.splits - 1) == work.splits - 1;
    asm volatile(
        "{\n .reg .pred own, any;\n setp.ne.u32 own, %0, 0;\n"
        " bar.red.or.pred any, %1, 128, own;\n selp.u32 %0, 1, 0, any;\n}"
        : "+r"(last)
        : "r"(kQueryBarriers + group)
        : "memory");
    __threadfence();
    return last != 0;
  }

  INLINE void take_in(const Partial<kValueSize>& part, int half) {
    const float peak = larger(peaks[half], part.peak);
    const float decay = quick_exp2((peaks[half] - offset_for(peak)) * log2_unit());
    const float weight = quick_exp2((part.peak - offset_for(peak)) * log2_unit());
    peaks[half] = peak;
    totals[half] = fmaf(totals[half], decay, part.total * weight);
    UNROLL for (int i = 0; i < kValueSize / 4; i += 2) {
      const Pack<float, 2> pair = load_pack<2>(part.sums + i * 4 + threadIdx.x % 4 * 2);
      UNROLL for (int j = 0; j < 2; ++j) {
        sums[place(half, i + j)] = fmaf(sums[place(half, i + j)], decay, pair[j] * weight);
      }
    }
  }

  /// Tells whether this block ended last, and so has the results. It adds the splits up in order.
  INLINE bool merge_splits(const Arguments& arguments) {
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int i = 0; i < kValueSize / 4; i += 2) {
        const Partial<2> own = {
            {sums[place(half, i)], sums[place(half, i + 1)]}, peaks[half], totals[half]};
        if (query(half) < work.count) {
          put(partials(arguments, half)[work.split], i * 4 + threadIdx.x % 4 * 2, own);
        }
      }
    }
    if (first_query() >= work.count || !is_last_to_arrive(arguments)) {
      return false;
    }
    clear_sums();
    clear_softmax();
#pragma unroll(kValueSize <= 128 ? 2 : 1)
    for (int split = 0; split < work.splits; ++split) {
      take_in(partials(arguments, 0)[split], 0);
      take_in(partials(arguments, 1)[split], 1);
    }
    return true;
  }
#endif

  INLINE void store(const Arguments& arguments) {
    totals[0] = sum_team<4>(totals[0]);
    totals[1] = sum_team<4>(totals[1]);
#if MAY_SPLIT
    if (work.splits > 1 && !merge_splits(arguments)) {
      return;
    }
#endif
    UNROLL for (int half = 0; half < 2; ++half) {
      const float peak = peaks[half] * (kHasSoftCap ? 1 : float(kScale));
      const float factor = normalizer(totals[half] + sink_weight(arguments, work.head, peak));
      UNROLL for (int i = 0; i < kValueSize / 4; i += 2) {
        const float pair[2] = {sums[place(half, i)] * factor, sums[place(half, i + 1)] * factor};
        if (query(half) < work.count) {
          evaluate<Body>(arguments, work.first_token + query(half),
                         work.head * (kValueSize / 2) + i * 2 + threadIdx.x % 4, pair);
        }
      }
    }
  }

  INLINE void run(const Arguments& arguments) {
    load_queries(arguments);
    begin(QuerySlot(0), [&](const KeySlot&) { adjust(0); });
    NO_UNROLL for (int step = 1; step < work.steps; ++step) {
      advance(QuerySlot(0), [&](const KeySlot&) { adjust(step); });
      rescale();
    }
    end();
    store(arguments);
  }
};

INLINE void run(const Arguments& arguments, const Maps& maps) {
  start_rings();
  await_inputs();
  const Work work(arguments);
  if (work.exists()) {
    specialize([&] { produce(arguments, maps, work); },
               [&](int group) { PagedConsumer(work, group).run(arguments); });
  }
}
