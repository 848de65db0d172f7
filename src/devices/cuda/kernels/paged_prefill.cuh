// Flash attention on Hopper for the long spans of a PagedAttention, after FlashAttention-3. One
// warp has TMA fetch pages into rings of kStages tiles. Each of kConsumers warpgroups takes 64
// queries of one head with wgmma. It scores the next tile while it weighs the last one's values,
// and the warpgroups take turns to issue, so that one's softmax hides behind another's products.
//
// A tile lies in parts of 64 columns. Tiles are taken from the last to the first. Where the queries
// are too few to fill the GPU, as in a short turn of a long chat, up to kSplits blocks divide the
// keys.

#include "hopper.cuh"
#include "pages.cuh"
#include "partials.cuh"
#include "team.cuh"

struct Maps {
  TensorMap keys;
  TensorMap values;
};

constexpr int kTileQueries = kConsumers * 64;
constexpr int kParts = kKeySize / 64;
constexpr int kTilePages = kTileKeys / kPageSize;
constexpr int kPageBytes = kPageSize * 128;
constexpr int kPartBytes = kTileKeys * 128;
constexpr int kTileBytes = kParts * kPartBytes;
constexpr int kQueryBytes = kParts * 64 * 128;
/// Named barriers, one for each warpgroup.
constexpr int kTurnBarriers = 1;
constexpr int kQueryBarriers = kTurnBarriers + kConsumers;

enum Ring { kKeyRing, kValueRing };

/// Where the tile of a step lies in a ring, and its two barriers.
struct Slot {
  uint32 index;
  uint32 phase;

  INLINE Slot(Ring ring, uint32 step)
      : index(ring * kStages + step % kStages), phase(step / kStages % 2) {}

  static INLINE uint32 start() { return shared_address(shared_memory) + kConsumers * kQueryBytes; }
  INLINE uint32 buffer() const { return start() + index * kTileBytes; }
  INLINE uint32 full() const { return start() + 2 * kStages * kTileBytes + index * 16; }
  INLINE uint32 free() const { return full() + 8; }
};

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
    copy_chunk(tile + swizzled(page * kPageSize + row, item % kChunks, kPartBytes),
               value_at(arguments, first_row + row).elements + item % kChunks * 8,
               position + row >= work.first && position + row < work.limit);
  }
  commit_copies();
  await_copies<0>();
  publish_tile();
}

INLINE void fill(const Arguments& arguments, const Maps& maps, const Work& work, Ring ring,
                 int step, const Page& page) {
  const Slot slot(ring, step);
  await_barrier(slot.free(), slot.phase ^ 1);
  const bool is_copied = ring == kValueRing && page.is_partly_seen(work);
  const uint32 copied = __ballot_sync(kWholeWarp, is_copied);
  NO_UNROLL for (uint32 left = copied; left != 0; left &= left - 1) {
    copy_seen_values(arguments, work, page, __ffs(left) - 1, slot.buffer());
  }
  __syncwarp();
  const int lane = threadIdx.x % 32;
  if (lane == 0) {
    expect_bytes(slot.full(), kTileBytes - __popc(copied) * kParts * kPageBytes);
  }
  __syncwarp();
  if (lane < kTilePages && !is_copied) {
    UNROLL for (int part = 0; part < kParts; ++part) {
      asm volatile(COPY_TENSOR("2d.shared::cluster.global") "{%3, %4}], [%2];" ::"r"(
                       slot.buffer() + part * kPartBytes + lane * kPageBytes),
                   "l"(ring == kKeyRing ? &maps.keys : &maps.values), "r"(slot.full()),
                   "r"(part * 64), "r"(page.row)
                   : "memory");
    }
  }
}

/// The keys are a step ahead of the values, as they are used.
INLINE void produce(const Arguments& arguments, const Maps& maps, const Work& work) {
  Page page(work, 0);
  fill(arguments, maps, work, kKeyRing, 0, page);
  NO_UNROLL for (int step = 1; step < work.steps; ++step) {
    const Page next(work, step);
    fill(arguments, maps, work, kKeyRing, step, next);
    fill(arguments, maps, work, kValueRing, step - 1, page);
    page = next;
  }
  fill(arguments, maps, work, kValueRing, work.steps - 1, page);
}

/// A lane has row lane / 4 of its warp's 16, and the row 8 below: its halves. Of every four
/// numbers, two are of each half.
struct Consumer {
  /// Scores times this are exponents of 2.
  static INLINE float log2_unit() { return (kHasSoftCap ? 1 : float(kScale)) * kLog2E; }

  /// Of a half's number i.
  static INLINE int place(int half, int i) { return i / 2 * 4 + half * 2 + i % 2; }

  const Work& work;
  int group;
  float scores[kTileKeys / 2];
  uint32 weights[kTileKeys / 16][4];
  float sums[kValueSize / 2];
  float peaks[2];
  float totals[2];
  float decays[2];

  INLINE Consumer(const Work& work, int group) : work(work), group(group) { clear(); }

  INLINE void clear() {
    UNROLL for (int i = 0; i < kValueSize / 2; ++i) {
      sums[i] = 0;
    }
    peaks[0] = peaks[1] = negative_infinity();
    totals[0] = totals[1] = 0;
  }

  INLINE uint32 queries() const { return shared_address(shared_memory) + group * kQueryBytes; }
  INLINE index_t first_query() const { return work.first_query + group * 64; }
  INLINE index_t query(int half) const {
    return first_query() + threadIdx.x / 32 % 4 * 16 + half * 8 + threadIdx.x % 32 / 4;
  }

  INLINE void load_queries(const Arguments& arguments) const {
    constexpr uint32 kChunks = kKeySize / 8;
    UNROLL for (int start = 0; start < 64 * kChunks; start += 128) {
      const uint32 item = start + threadIdx.x % 128;
      const index_t own = first_query() + item / kChunks;
      const Element* row = query_at(arguments, work.first_token + own, work.head).elements;
      copy_chunk(queries() + swizzled(item / kChunks, item % kChunks, 64 * 128),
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

  INLINE void await_turn() const {
    asm volatile("bar.sync %0, 256;" ::"r"(kTurnBarriers + group) : "memory");
  }

  INLINE void pass_turn() const {
    const int next = group == kConsumers - 1 ? 0 : group + 1;
    asm volatile("bar.arrive %0, 256;" ::"r"(kTurnBarriers + next) : "memory");
  }

  INLINE void start_scoring(const Slot& slot) {
    const uint64 left = describe_tile(queries());
    const uint64 right = describe_tile(slot.buffer());
    begin_products();
    score_first(scores, left, right);
    UNROLL for (int slice = 1; slice < kKeySize / 16; ++slice) {
      score_more(scores, left + (slice / 4 * 64 * 128 + slice % 4 * 32) / 16,
                 right + (slice / 4 * kPartBytes + slice % 4 * 32) / 16);
    }
    commit_products();
    pin(scores);
  }

  INLINE void start_mixing(const Slot& slot) {
    const uint64 right = describe_tile(slot.buffer(), kPartBytes);
    pin(weights);
    pin(sums);
    begin_products();
    UNROLL for (int slice = 0; slice < kTileKeys / 16; ++slice) {
      mix(sums, weights[slice], right + slice * 16 * 128 / 16);
    }
    commit_products();
    pin(sums);
    pin(weights);
  }

  INLINE void hide_unseen(int step) {
    const index_t start = work.tile_start(step);
    const bool has_future = start + kTileKeys > work.first_position + first_query() + 1;
    if (!has_future && (kWindow == 0 || start >= work.first_key(first_query() + 63))) {
      return;
    }
    const index_t own_start = start + threadIdx.x % 4 * 2;
    UNROLL for (int half = 0; half < 2; ++half) {
      const index_t own = lesser(query(half), work.count - 1);
      const int last = work.first_position + own - own_start;
      const int first = work.first_key(own) - own_start;
      UNROLL for (int i = 0; i < kTileKeys / 4; ++i) {
        const int key = i / 2 * 8 + i % 2;
        if (key > last || (kWindow > 0 && key < first)) {
          scores[place(half, i)] = negative_infinity();
        }
      }
    }
  }

  /// Turns the scores into weights, and finds by how much the sums so far must shrink.
  INLINE void weigh(int step) {
    if constexpr (kHasSoftCap) {
      UNROLL for (int i = 0; i < kTileKeys / 2; ++i) {
        scores[i] = capped_score(scores[i]);
      }
    }
    hide_unseen(step);
    UNROLL for (int half = 0; half < 2; ++half) {
      float peak = peaks[half];
      UNROLL for (int i = 0; i < kTileKeys / 4; ++i) {
        peak = larger(peak, scores[place(half, i)]);
      }
      peak = combine_team<4>(peak, larger);
      decays[half] = quick_exp2((peaks[half] - offset_for(peak)) * log2_unit());
      peaks[half] = peak;
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      const float offset = -offset_for(peaks[half]) * log2_unit();
      totals[half] *= decays[half];
      UNROLL for (int i = 0; i < kTileKeys / 4; ++i) {
        float& score = scores[place(half, i)];
        score = quick_exp2(fmaf(score, log2_unit(), offset));
        totals[half] += score;
      }
    }
  }

  INLINE void round_weights() {
    UNROLL for (int i = 0; i < kTileKeys / 4; ++i) {
      weights[i / 4][i % 4] = encode_pair<Element>(scores[2 * i], scores[2 * i + 1]);
    }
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
    clear();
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
    if (group == kConsumers - 1) {
      pass_turn();
    }
    load_queries(arguments);
    const Slot first_keys(kKeyRing, 0);
    await_barrier(first_keys.full(), 0);
    start_scoring(first_keys);
    await_products<0>();
    pin(scores);
    release(first_keys.free());
    weigh(0);
    round_weights();

    NO_UNROLL for (int step = 1; step < work.steps; ++step) {
      const Slot keys(kKeyRing, step);
      const Slot values(kValueRing, step - 1);
      await_barrier(keys.full(), keys.phase);
      await_turn();
      start_scoring(keys);
      await_barrier(values.full(), values.phase);
      start_mixing(values);
      pass_turn();
      await_products<1>();
      pin(scores);
      release(keys.free());
      weigh(step);
      await_products<0>();
      pin(sums);
      pin(weights);
      release(values.free());
      round_weights();
      UNROLL for (int i = 0; i < kValueSize / 2; ++i) {
        sums[i] *= decays[i / 2 % 2];
      }
    }

    const Slot values(kValueRing, work.steps - 1);
    await_barrier(values.full(), values.phase);
    start_mixing(values);
    await_products<0>();
    pin(sums);
    store(arguments);
  }
};

INLINE void run(const Arguments& arguments, const Maps& maps) {
  if (threadIdx.x < 2 * kStages) {
    const Slot slot(Ring(threadIdx.x / kStages), threadIdx.x % kStages);
    start_barrier(slot.full(), 1);
    start_barrier(slot.free(), 4 * kConsumers);
    publish_tile();
  }
  __syncthreads();
  await_inputs();
  const Work work(arguments);
  if (!work.exists()) {
    return;
  }
  // The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
  const int group = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0);
  if (group == kConsumers) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kConsumers == 2 ? 40 : 32));
    if (threadIdx.x % 128 < 32) {
      produce(arguments, maps, work);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumers == 2 ? 232 : 160));
    Consumer(work, group).run(arguments);
  }
}
