// A group norm of channels-last pictures of kPixels pixels. A slab is kSlabPacks packs of kWidth
// channels, which make kSlabSets whole sets of channels that are normalized together. kSplits
// blocks share the pixels of a slab, and a thread keeps to one pack.
//
// With one block for a slab, one kernel both kMeasures and kApplies. Otherwise the first leaves its
// moments in the workspace for the second.

#include "team.cuh"

constexpr int kWarps = kThreads / 32;
/// A thread has moments for each kRun neighbouring channels, which are always of one set.
constexpr int kRuns = kWidth / kRun;

/// `squares` is the sum of the squared distances from the mean, in which nothing cancels.
struct alignas(16) Moments {
  float count;
  float mean;
  float squares;
};

/// Gives each lane the moments of `part(i)` for all i below `end`, from `first` in steps of `step`.
template <class Part>
INLINE Moments merge_in_warp(int first, int end, int step, Part part) {
  // Equal values then have exactly their own mean.
  const float pivot = part(0).mean;
  float count = 0;
  float sum = 0;
#pragma unroll 4
  for (int i = first; i < end; i += step) {
    const Moments own = part(i);
    count += own.count;
    sum = fmaf(own.count, own.mean - pivot, sum);
  }
  count = sum_team<32>(count);
  const float mean = pivot + sum_team<32>(sum) / fmaxf(count, 1);
  float squares = 0;
#pragma unroll 4
  for (int i = first; i < end; i += step) {
    const Moments own = part(i);
    const float distance = own.mean - mean;
    squares += fmaf(own.count * distance, distance, own.squares);
  }
  return {count, mean, sum_team<32>(squares)};
}

/// A thread's pixels, of which it has kHeld in flight in each round.
struct Share {
  const Arguments& arguments;
  index_t first_row;
  index_t first_pixel;
  index_t pack;

  INLINE index_t pixel(int round, int item) const {
    return first_pixel + (index_t(round) * kHeld + item) * (kSplits * kBlockPixels);
  }

  INLINE bool has(int round, int item) const { return pixel(round, item) < kPixels; }

  INLINE index_t row(int round, int item) const {
    return first_row + lesser<index_t>(pixel(round, item), kPixels - 1);
  }

  template <class Code>
  INLINE void prefetch(Code (&codes)[kHeld], int round) const {
    UNROLL for (int item = 0; item < kHeld; ++item) {
      codes[item].prefetch(arguments, row(round, item), pack);
    }
  }

  template <class Code>
  INLINE void fetch(Code (&codes)[kHeld], int round) const {
    UNROLL for (int item = 0; item < kHeld; ++item) {
      codes[item].fetch(arguments, row(round, item), pack);
    }
  }
};

/// Welford's update, for each of a thread's runs.
struct RunningMoments {
  float count = 0;
  float means[kRuns] = {};
  float squares[kRuns] = {};

  INLINE void add(const float (&values)[kWidth]) {
    UNROLL for (int lane = 0; lane < kRun; ++lane) {
      count += 1;
      const float weight = __fdividef(1, count);
      UNROLL for (int run = 0; run < kRuns; ++run) {
        const float value = values[run * kRun + lane];
        const float distance = value - means[run];
        means[run] = fmaf(distance, weight, means[run]);
        squares[run] = fmaf(distance, value - means[run], squares[run]);
      }
    }
  }
};

/// Spreads the runs of neighbouring threads over the banks.
INLINE constexpr int skewed(count_t position) {
  return position + position / 32;
}

/// Stores kParts moments for each set, which a warp each merges. Those of one set lie before those
/// that other blocks have for it.
INLINE void merge_threads(const Arguments& arguments, const RunningMoments& own,
                          Moments* partials) {
  __shared__ float counts[kThreads];
  __shared__ float means[skewed(kThreads * kRuns)];
  __shared__ float squares[skewed(kThreads * kRuns)];
  counts[threadIdx.x] = own.count;
  UNROLL for (int run = 0; run < kRuns; ++run) {
    means[skewed(threadIdx.x * kRuns + run)] = own.means[run];
    squares[skewed(threadIdx.x * kRuns + run)] = own.squares[run];
  }
  __syncthreads();
  NO_UNROLL for (count_t task = threadIdx.x / 32; task < kSlabSets * kParts; task += kWarps) {
    const int set = task / kPartsDivisor;
    const int part = task % kPartsDivisor;
    const auto of_run = [&](count_t i) {
      const count_t run =
          i / kSetRunsDivisor * (kSlabPacks * kRuns) + set * kSetRuns + i % kSetRunsDivisor;
      return Moments{counts[run / kRuns], means[skewed(run)], squares[skewed(run)]};
    };
    const int first = part * 32 + threadIdx.x % 32;
    const Moments merged = merge_in_warp(first, kBlockPixels * kSetRuns, kParts * 32, of_run);
    if (threadIdx.x % 32 == 0) {
      partials[set * kSplits * kParts + part] = merged;
    }
  }
}

struct Standardizer {
  float2 terms[kRuns];

  /// `partials` has those of all blocks, one set after another.
  INLINE Standardizer(const Arguments& arguments, const Moments* partials, int pack_in_slab) {
    __shared__ float2 of_sets[kMaxSlabSets];
    const int count = kSplits * kParts;
    NO_UNROLL for (int set = threadIdx.x / 32; set < kSlabSets; set += kWarps) {
      const Moments all = merge_in_warp(threadIdx.x % 32, count, 32,
                                        [&](int i) { return partials[set * count + i]; });
      if (threadIdx.x % 32 == 0) {
        of_sets[set] = {all.mean, rsqrtf(all.squares / all.count + __int_as_float(kEpsilonBits))};
      }
    }
    __syncthreads();
    UNROLL for (int run = 0; run < kRuns; ++run) {
      terms[run] = of_sets[count_t(pack_in_slab * kRuns + run) / kSetRunsDivisor];
    }
  }

  INLINE void apply(float (&values)[kWidth]) const {
    UNROLL for (int lane = 0; lane < kWidth; ++lane) {
      values[lane] = (values[lane] - terms[lane / kRun].x) * terms[lane / kRun].y;
    }
  }
};

INLINE void run(const Arguments& arguments) {
  const count_t slab = count_t(blockIdx.x) / kSplitsDivisor;
  const int split = count_t(blockIdx.x) % kSplitsDivisor;
  const int pixel_in_block = count_t(threadIdx.x) / kSlabPacksDivisor;
  const int pack_in_slab = count_t(threadIdx.x) % kSlabPacksDivisor;
  const Share share = {
      arguments, index_t(slab / kSlabsDivisor) * kPixels,
      pixel_in_block < kBlockPixels ? split * kBlockPixels + pixel_in_block : kPixels,
      index_t(slab % kSlabsDivisor) * kSlabPacks + pack_in_slab};

#if IS_WHOLE
  __shared__ Moments partials[kMaxSlabSets > kWarps ? kMaxSlabSets : kWarps];
#else
  Moments* partials =
      reinterpret_cast<Moments*>(arguments.workspace) + slab * (kSlabSets * kSplits * kParts);
#endif
  Prologue prologues[kHeld];
  Body bodies[kHeld];
  share.prefetch(bodies, 0);
  await_inputs();

  // Measuring goes backwards. It then starts with what was written last, which the cache has, and
  // ends with the pixels that are needed first, in registers.
  RunningMoments own;
  NO_UNROLL for (int round = kMeasures ? kRounds - 1 : 0; round >= 0; --round) {
    share.prefetch(prologues, round);
    share.fetch(prologues, round);
    UNROLL for (int item = 0; item < kHeld; ++item) {
      if (kMeasures && share.has(round, item)) {
        float values[kWidth];
        prologues[item].finish(arguments, share.row(round, item), share.pack, values);
        own.add(values);
      }
    }
  }
  if constexpr (kApplies) {
    share.fetch(bodies, 0);
  }
  if constexpr (kMeasures) {
    merge_threads(arguments, own, partials + split * kParts);
  }
  if constexpr (kMeasures && kApplies) {
    __syncthreads();
  }

  if constexpr (kApplies) {
    const Standardizer standardizer(arguments, partials, pack_in_slab);
    NO_UNROLL for (int round = 0;;) {
      UNROLL for (int item = 0; item < kHeld; ++item) {
        if (share.has(round, item)) {
          float values[kWidth];
          prologues[item].finish(arguments, share.row(round, item), share.pack, values);
          standardizer.apply(values);
          bodies[item].finish(arguments, share.row(round, item), share.pack, values);
        }
      }
      if (++round == kRounds) {
        break;
      }
      share.prefetch(prologues, round);
      share.fetch(prologues, round);
      share.prefetch(bodies, round);
      share.fetch(bodies, round);
    }
  }
}
