// GEMM on the tensor cores, with a cp.async pipeline: [kRows, kDepth] by [kDepth,
// kColumns]. For a convolution it is an implicit GEMM, where a row on the left is a window of the
// input. A block computes one tile of the result over kSteps tiles of depth, which pass through
// kStages buffers. With split-K, a cluster of kSplits blocks shares the depth of a tile, and then
// its rows for the body. A grouped convolution is kSections such products, each on kSectionInputs
// of the input's channels. If IS_GATHERED, it is a grouped GEMM, as tile_rows.cuh says.

#include "cluster.cuh"
#include "gemm_loaders.cuh"

/// Tiles that are loaded ahead of the one being multiplied.
constexpr int kAhead = kStages >= kSteps ? kSteps : kStages - 1 - kPendingProducts;

constexpr int kOwnRows = kTileRows / kSplits;
constexpr int kStagedPitch = kTileColumns + 8;
/// A block's results take the place of its tiles, unless other blocks write them too.
constexpr int kStagedOffset = kSplits > 1 ? kStages* kStageBytes : 0;

INLINE Sum* staged_row(int split, int row) {
  Sum* staged = reinterpret_cast<Sum*>(shared_memory + kStagedOffset);
  return staged + (split * kOwnRows + row) * kStagedPitch;
}

/// Writes the sums to the shared memory of the blocks that own their rows.
INLINE void stage_sums(const Sums& sums, int split) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int part = 0; part < kSlabs * 2; ++part) {
    const int row = first_row_of_warp(part / 2) + part % 2 * 8 + lane / 4;
    Sum* local = staged_row(split, row % kOwnRows);
    uint32 remote = 0;
    if constexpr (kSplits > 1) {
      remote = address_in_block(shared_address(local), row / kOwnRows);
    }
    UNROLL for (int first = 0; first < kTileColumns; first += 8) {
      const Sum* own = &sums[part / 2][first / 2 + part % 2 * 2];
      const uint2 pair = {encode<Sum>(own[0]), encode<Sum>(own[1])};
      const int column = first + (lane % 4 * 2 ^ staged_column(first) - first);
      if constexpr (kSplits > 1) {
        asm volatile("st.shared::cluster.v2.b32 [%0], {%1, %2};" ::"r"(remote + column * 4),
                     "r"(pair.x), "r"(pair.y)
                     : "memory");
      } else {
        *reinterpret_cast<uint2*>(local + column) = pair;
      }
    }
  }
}

/// Runs the body on this block's rows, kBatch groups a thread at a time.
struct Epilogue {
  static constexpr int kTileGroups = kTileColumns / kWidth;
  static constexpr int kItems = divide_up(kOwnRows * kTileGroups, kThreads);
  static constexpr int kBatch = lesser(kItems, kMaxBatch);
  /// Whether there are registers to hold the body's operands while the tiles are multiplied.
  static constexpr bool kFetchesEarly = kItems <= kMaxEarlyItems;

  struct Place {
    int tile_row;
    int tile_group;
    index_t row;
    index_t group;
    bool exists;
  };

  const Arguments& arguments;
  const TileRows<kTileRows>& rows;
  index_t first_row;
  index_t first_group;
  index_t section;
  Body bodies[kBatch];
  Followers followers[kBatch];

  INLINE Place place(int item) const {
    constexpr index_t kGroups = kColumns / kWidth;
    constexpr bool kAligned = kThreads % kTileGroups == 0;
    const uint32 position = item * kThreads + threadIdx.x;
    const int tile_row = kAligned ? item * (kThreads / kTileGroups) + threadIdx.x / kTileGroups
                                  : position / kTileGroups;
    const int tile_group = (kAligned ? threadIdx.x : position) % kTileGroups;
    Place result{tile_row, tile_group, first_row + tile_row, first_group + tile_group, true};
    if constexpr (kRaggedRows || kOwnRows * kTileGroups % (kThreads * kBatch) != 0) {
      result.exists = tile_row < kOwnRows && result.row < rows.limit(arguments);
      result.row = rows.result(arguments, lesser(result.row, rows.limit(arguments) - 1));
    }
    if constexpr (kColumns % kTileColumns != 0) {
      result.exists &= result.group < kGroups;
      result.group = lesser(result.group, kGroups - 1);
    }
    result.group = column_of_slot<kWidth>(result.group * kWidth) / kWidth + section * kGroups;
    return result;
  }

  INLINE void prefetch(int first) {
    UNROLL for (int i = 0; i < kBatch; ++i) {
      const Place at = place(first + i);
      bodies[i].prefetch(arguments, at.row, at.group);
      followers[i].prefetch(arguments, at.row, at.group);
    }
  }

  INLINE void fetch(int first) {
    UNROLL for (int i = 0; i < kBatch; ++i) {
      const Place at = place(first + i);
      bodies[i].fetch(arguments, at.row, at.group);
      followers[i].fetch(arguments, at.row, at.group);
    }
  }

  INLINE void finish(int first) {
    UNROLL for (int i = 0; i < kBatch; ++i) {
      const Place at = place(first + i);
      // The group's, and then its partner's.
      Sum values[2 * kWidth];
      UNROLL for (Sum& value : values) {
        value = Sum(-0.0f);
      }
      if (at.exists) {
        UNROLL for (int split = 0; split < kSplits; ++split) {
          add_staged(values, staged_row(split, at.tile_row), at.tile_group, 1);
        }
        bodies[i].finish(arguments, at.row, at.group, values);
      }
      meet_partner(values, 1);
      if (at.exists) {
        followers[i].finish(arguments, at.row, at.group, values);
      }
    }
  }
};

INLINE void run(const Arguments& given) {
  constexpr uint32 kColumnTiles = divide_up(kColumns, kTileColumns);
  const int split = blockIdx.x % kSplits;
  const index_t first_column = index_t(blockIdx.x / kSplits % kColumnTiles) * kTileColumns;
  const index_t section = blockIdx.x / kSplits / kColumnTiles % uint32(kSections);
  const TileRows<kTileRows> rows(given, blockIdx.x / kSplits / kColumnTiles / uint32(kSections));
  if (!rows.exists()) {
    return;
  }
  const Arguments& arguments = rows.select(given);
  const auto depth_of = [&](int step) { return index_t(split * kSteps + step) * kTileDepth; };
  const auto stage_of = [](uint32 step) {
    return shared_address(shared_memory) + step % kStages * kStageBytes;
  };
  const LeftLoader left(arguments, section, rows);
  const RightLoader right{arguments, first_column, section};
  Epilogue epilogue{arguments, rows, rows.first + split * kOwnRows, first_column / kWidth, section};

  // A block's shared memory can be written only once the block is known to run.
  if constexpr (kSplits > 1) {
    arrive_in_cluster();
  }
  if constexpr (kRightIsConstant) {
    NO_UNROLL for (int step = 0; step < kAhead; ++step) {
      right.load(stage_of(step), depth_of(step));
    }
    if constexpr (kSteps > kAhead) {
      if (rows.first == 0) {
        right.warm<kSteps - kAhead>(depth_of(kAhead));
      }
    }
  }
  if constexpr (Epilogue::kFetchesEarly) {
    epilogue.prefetch(0);
  }
  if constexpr (kSplits > 1) {
    await_cluster();
  }

  await_inputs();
  NO_UNROLL for (int step = 0; step < kAhead; ++step) {
    left.load(stage_of(step), depth_of(step));
    if constexpr (!kRightIsConstant) {
      right.load(stage_of(step), depth_of(step));
    }
    commit_copies();
  }
  if constexpr (Epilogue::kFetchesEarly) {
    epilogue.fetch(0);
  }

  Sums sums = {};
  sum_steps(sums, [&](Sums& run, int step) {
    await_copies<kAhead - 1>();
#if IS_SPLIT
    split_right_tile<kThreads>(stage_of(step), threadIdx.x);
#endif
    publish_tile();
    __syncthreads();
    start_multiplying(run, stage_of(step));
    if (kSteps > kAhead && step + kAhead < kSteps) {
      left.load(stage_of(step + kAhead), depth_of(step + kAhead));
      right.load(stage_of(step + kAhead), depth_of(step + kAhead));
    }
    commit_copies();
    await_products<kPendingProducts>();
  });
#if IS_SPLIT
  mend_sums(sums, [&](int row, int slot) {
    const index_t column = column_of_slot<kWidth>(first_column + slot);
    return plain_sum(arguments, section, rows.first + row, column, depth_of(0));
  });
#endif

  if constexpr (kSplits == 1) {
    __syncthreads();
  }
  stage_sums(sums, split);
  if constexpr (!Epilogue::kFetchesEarly) {
    epilogue.prefetch(0);
    epilogue.fetch(0);
  }
  if constexpr (kSplits > 1) {
    synchronize_cluster();
  } else {
    __syncthreads();
  }
  NO_UNROLL for (int first = 0; first < Epilogue::kItems; first += Epilogue::kBatch) {
    if (first > 0) {
      epilogue.prefetch(first);
      epilogue.fetch(first);
    }
    epilogue.finish(first);
  }
}
