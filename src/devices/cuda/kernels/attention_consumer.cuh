#pragma once

// What the attention kernels for Hopper share, after FlashAttention-3. A producer has TMA fill
// rings of tiles. Each of kConsumers warpgroups takes 64 queries of one head with wgmma. It scores
// the next tile while it weighs the last one's values, and the warpgroups take turns to issue, so
// that one's softmax hides behind another's products.
//
// A tile lies in parts of 64 columns.

#include "hopper.cuh"
#include "scores.cuh"
#include "team.cuh"

constexpr int kTileQueries = kConsumers * 64;
constexpr int kKeyParts = divide_up(kKeySize, 64);
constexpr int kValueParts = divide_up(kValueSize, 64);
/// Named barriers, one for each warpgroup.
constexpr int kTurnBarriers = 1;

/// A slot in a ring of kCount tiles, whose buffers start at byte kStart of shared memory. The
/// barriers of all rings lie behind the buffers: one says that a slot is full, the other free.
/// Where all lanes write or read something beside the tile, they all arrive.
template <int kStart, int kFirstSlot, int kCount, int kRows, int kPartCount,
          bool kByAllLanes = false>
struct Slot {
  static constexpr int kParts = kPartCount;
  static constexpr int kPartBytes = kRows * 128;
  static constexpr int kTileBytes = kParts * kPartBytes;
  static constexpr int kEnd = kStart + kCount * kTileBytes;

  uint32 index;
  uint32 phase;

  /// The slot of the tile that comes after so many.
  INLINE explicit Slot(uint32 position) : index(position % kCount), phase(position / kCount % 2) {}

  INLINE uint32 buffer() const {
    return shared_address(shared_memory) + kStart + index * kTileBytes;
  }
  INLINE uint32 full() const {
    return shared_address(shared_memory) + kRingBytes + (kFirstSlot + index) * 16;
  }
  INLINE uint32 free() const { return full() + 8; }

  INLINE void await_full() const { await_barrier(full(), phase); }
  INLINE void await_free() const { await_barrier(free(), phase ^ 1); }
  INLINE void leave() const { kByAllLanes ? arrive(free()) : release(free()); }

  static INLINE void start_barriers() {
    if (threadIdx.x < kCount) {
      start_barrier(Slot(threadIdx.x).full(), kByAllLanes ? 1 + 32 : 1);
      start_barrier(Slot(threadIdx.x).free(), (kByAllLanes ? 128 : 4) * kConsumers);
    }
  }
};

using KeySlot = Slot<0, 0, kStages, kTileKeys, kKeyParts, kKeysHaveBiases>;
using ValueSlot = Slot<KeySlot::kEnd, kStages, kStages, kTileKeys, kValueParts>;
using QuerySlot = Slot<ValueSlot::kEnd, 2 * kStages, kQueryStages, kTileQueries, kKeyParts>;
static_assert(QuerySlot::kEnd == kRingBytes);
/// Where the barriers end.
constexpr int kConsumerBytes = kRingBytes + (2 * kStages + kQueryStages) * 16;

/// The whole block must call it.
INLINE void start_rings() {
  KeySlot::start_barriers();
  ValueSlot::start_barriers();
  QuerySlot::start_barriers();
  publish_tile();
  __syncthreads();
}

/// Gives the producer's registers to the consumers, and calls one of the two.
template <class Produce, class Consume>
INLINE void specialize(Produce produce, Consume consume) {
  // The shuffle tells the compiler that a warp agrees, so descriptors stay in uniform registers.
  const int group = __shfl_sync(kWholeWarp, threadIdx.x / 128, 0);
  if (group == kConsumers) {
    if constexpr (kConsumers > 1) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kConsumers == 2 ? 40 : 32));
    }
    if (threadIdx.x % 128 < 32) {
      produce();
    }
  } else {
    if constexpr (kConsumers > 1) {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
    }
    consume(group);
  }
}

/// A lane has row lane / 4 of its warp's 16, and the row 8 below: its halves. Of every four
/// numbers, two are of each half.
///
/// A row's weights are relative to its peak, which is a score near the largest so far. It moves
/// only when a weight would pass 2^kHeadroom, so most steps rescale nothing.
struct Consumer {
  static constexpr float kHeadroom = 8;
  /// Up to here, an offset's rounding changes a weight by less than 1e-4.
  static constexpr float kLargestOffset = 1024;

  /// Scores times this are exponents of 2.
  static INLINE float log2_unit() { return (kScoresAreScaled ? 1 : float(kScale)) * kLog2E; }

  /// Of a half's number i.
  static INLINE int place(int half, int i) { return i / 2 * 4 + half * 2 + i % 2; }
  /// The column of a half's number i, from the lane's first.
  static INLINE int column(int i) { return i / 2 * 8 + i % 2; }
  static INLINE int first_column() { return threadIdx.x % 4 * 2; }

  int group;
  /// How many tiles of keys it has scored.
  uint32 position = 0;
  float scores[kTileKeys / 2];
  uint32 weights[kTileKeys / 16][4];
  float sums[kValueSize / 2];
  float peaks[2];
  /// Of the lane's own weights.
  float totals[2];
  float decays[2];
  bool has_decayed;

  INLINE explicit Consumer(int group) : group(group) {
    clear_sums();
    clear_softmax();
    if (group == kConsumers - 1) {
      pass_turn();
    }
  }

  INLINE void clear_sums() {
    UNROLL for (int i = 0; i < kValueSize / 2; ++i) {
      sums[i] = 0;
    }
  }

  INLINE void clear_softmax() {
    peaks[0] = peaks[1] = negative_infinity();
    totals[0] = totals[1] = 0;
  }

  /// In a tile of queries.
  INLINE int row(int half) const {
    return group * 64 + threadIdx.x / 32 % 4 * 16 + half * 8 + threadIdx.x % 32 / 4;
  }

  INLINE void await_turn() const {
    if constexpr (kConsumers > 1) {
      asm volatile("bar.sync %0, 256;" ::"r"(kTurnBarriers + group) : "memory");
    }
  }

  INLINE void pass_turn() const {
    if constexpr (kConsumers > 1) {
      const int next = group == kConsumers - 1 ? 0 : group + 1;
      asm volatile("bar.arrive %0, 256;" ::"r"(kTurnBarriers + next) : "memory");
    }
  }

  INLINE void start_scoring(const QuerySlot& queries, const KeySlot& keys) {
    const uint64 left = describe_tile(queries.buffer() + group * 64 * 128);
    const uint64 right = describe_tile(keys.buffer());
    begin_products();
    score_first(scores, left, right);
    UNROLL for (int slice = 1; slice < divide_up(kKeySize, 16); ++slice) {
      score_more(scores, left + (slice / 4 * QuerySlot::kPartBytes + slice % 4 * 32) / 16,
                 right + (slice / 4 * KeySlot::kPartBytes + slice % 4 * 32) / 16);
    }
    commit_products();
    pin(scores);
  }

  INLINE void pin_mixing() {
    pin(sums);
    pin(weights);
  }

  INLINE void start_mixing(const ValueSlot& values) {
    const uint64 right = describe_tile(values.buffer(), ValueSlot::kPartBytes);
    pin_mixing();
    begin_products();
    UNROLL for (int slice = 0; slice < kTileKeys / 16; ++slice) {
      mix(sums, weights[slice], right + slice * 16 * 128 / 16);
    }
    commit_products();
    pin_mixing();
  }

  INLINE void finish_mixing(const ValueSlot& values) {
    await_products<0>();
    pin_mixing();
    values.leave();
  }

  /// Hides the columns of a half that are before `first` or after `last`.
  template <bool kHasFirst>
  INLINE void hide_outside(int half, int first, int last) {
    UNROLL for (int i = 0; i < kTileKeys / 4; ++i) {
      if (column(i) > last - first_column() || (kHasFirst && column(i) < first - first_column())) {
        scores[place(half, i)] = negative_infinity();
      }
    }
  }

  INLINE float largest_own(int half) const {
    float pair[2] = {scores[place(half, 0)], scores[place(half, 1)]};
    UNROLL for (int i = 2; i < kTileKeys / 4; ++i) {
      pair[i % 2] = larger(pair[i % 2], scores[place(half, i)]);
    }
    return larger(pair[0], pair[1]);
  }

  static INLINE bool has_room(float score, float offset) {
    return (fabsf(offset) <= kLargestOffset) & (fmaf(score, log2_unit(), offset) <= kHeadroom);
  }

  /// Each row decides for itself, so that its result does not depend on its neighbours.
  INLINE void move_peaks(const float (&largest)[2], float (&offsets)[2]) {
    bool is_far[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float score = combine_team<4>(largest[half], larger);
      const float peak = has_room(score, offsets[half]) ? peaks[half] : larger(peaks[half], score);
      decays[half] = quick_exp2((peaks[half] - offset_for(peak)) * log2_unit());
      peaks[half] = peak;
      totals[half] *= decays[half];
      offsets[half] = -offset_for(peak) * log2_unit();
      is_far[half] = fabsf(offsets[half]) > kLargestOffset;
    }
    // A far peak is subtracted exactly, before the scores are scaled.
    if (__any_sync(kWholeWarp, is_far[0] || is_far[1])) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const float taken = is_far[half] ? peaks[half] : 0;
        offsets[half] = is_far[half] ? 0 : offsets[half];
        UNROLL for (int i = 0; i < kTileKeys / 4; ++i) {
          scores[place(half, i)] -= taken;
        }
      }
    }
  }

  /// Turns the scores into weights, and finds by how much the sums so far must shrink.
  INLINE void weigh() {
    const float largest[2] = {largest_own(0), largest_own(1)};
    float offsets[2] = {-peaks[0] * log2_unit(), -peaks[1] * log2_unit()};
    has_decayed = !__all_sync(kWholeWarp,
                              has_room(largest[0], offsets[0]) & has_room(largest[1], offsets[1]));
    if (has_decayed) {
      move_peaks(largest, offsets);
    }
    UNROLL for (int i = 0; i < kTileKeys / 2; ++i) {
      const int half = i / 2 % 2;
      scores[i] = quick_exp2(fmaf(scores[i], log2_unit(), offsets[half]));
      totals[half] += scores[i];
    }
  }

  INLINE void round_weights() {
    UNROLL for (int i = 0; i < kTileKeys / 4; ++i) {
      weights[i / 4][i % 4] = encode_pair<Element>(scores[2 * i], scores[2 * i + 1]);
    }
  }

  /// Weighs the first tile of keys. `adjust(keys)` may change the scores before that.
  template <class Adjust>
  INLINE void begin(const QuerySlot& queries, Adjust adjust) {
    const KeySlot keys(position++);
    keys.await_full();
    start_scoring(queries, keys);
    await_products<0>();
    pin(scores);
    adjust(keys);
    keys.leave();
    weigh();
    round_weights();
  }

  /// Weighs the next tile, while the values of the one before it go into the sums.
  template <class Adjust>
  INLINE void advance(const QuerySlot& queries, Adjust adjust) {
    const ValueSlot values(position - 1);
    const KeySlot keys(position++);
    keys.await_full();
    await_turn();
    start_scoring(queries, keys);
    values.await_full();
    start_mixing(values);
    pass_turn();
    await_products<1>();
    pin(scores);
    adjust(keys);
    keys.leave();
    weigh();
    finish_mixing(values);
    round_weights();
  }

  /// Makes the sums relative to the peaks, after `advance`.
  INLINE void rescale() {
    if (has_decayed) {
      UNROLL for (int i = 0; i < kValueSize / 2; ++i) {
        sums[i] *= decays[i / 2 % 2];
      }
    }
  }

  /// Takes the last tile's values into the sums.
  INLINE void end() {
    const ValueSlot values(position - 1);
    values.await_full();
    start_mixing(values);
    finish_mixing(values);
  }
};
