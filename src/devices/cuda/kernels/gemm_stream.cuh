// A persistent, warp-specialized GEMM for large products on Hopper. Each block stays on its
// multiprocessor and takes tile after tile. One thread has TMA fill a ring of kStages buffers, in
// im2col mode for a convolution, and two warpgroups multiply with wgmma. They either share each
// tile (cooperative), or take turns, so that one runs the body while the other multiplies
// (ping-pong). For float32, three warps beside that thread split each right tile. With split-K, a
// block has one tile, whose depth it shares with the others of a cluster of kSplits.

#include "cluster.cuh"
#include "gemm_tiles.cuh"
#include "geometry.cuh"

struct Maps {
  TensorMap left;
  TensorMap right;
};

constexpr int kSplittingWarps = 3;
constexpr int kTeams = 2 / kTeamWarpgroups;
/// Zeros fill the last step of a tap on the left, and hide the next tap's weights on the right.
constexpr uint32 kStepsPerTap = divide_up(kChannels, kTileDepth);
constexpr uint32 kColumnTiles = divide_up(kColumns, kTileColumns);

INLINE uint32 first_tile() {
  return blockIdx.x / kSplits;
}

INLINE uint32 tiles_apart() {
  return gridDim.x / kSplits;
}

INLINE int first_step() {
  return blockIdx.x % kSplits * kSteps;
}

/// A place in the ring. Each buffer has barriers that say that it is full, free, and split.
struct Slot {
  uint32 index;
  uint32 phase;

  INLINE explicit Slot(uint32 position)
      : index(position % kStages), phase(position / kStages % 2) {}

  INLINE void advance() {
    if (++index == kStages) {
      index = 0;
      phase ^= 1;
    }
  }

  INLINE uint32 buffer() const { return shared_address(shared_memory) + index * kStageBytes; }
  INLINE uint32 full() const {
    return shared_address(shared_memory) + kStages * kStageBytes + index * 24;
  }
  INLINE uint32 free() const { return full() + 8; }
  INLINE uint32 split() const { return full() + 16; }
};

INLINE void copy_left(const Arguments& arguments, const Slot& slot, const TensorMap& map, int row,
                      int step) {
  if constexpr (kFetchesWindows) {
    const Point origin = window_origin(arguments, row);
    const Point tap = tap_distance(arguments, step / kStepsPerTap);
    const int image = count_t(row) / WidthAxis::outputs(arguments) / HeightAxis::outputs(arguments);
    asm volatile(
        COPY_TENSOR("4d.shared::cluster.global.im2col") "{%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(
            slot.buffer()),
        "l"(&map), "r"(slot.full()), "r"(step % kStepsPerTap * kTileDepth), "r"(int(origin.width)),
        "r"(int(origin.height)), "r"(image), "h"(uint16(tap.width)), "h"(uint16(tap.height))
        : "memory");
  } else {
    asm volatile(COPY_TENSOR("2d.shared::cluster.global") "{%3, %4}], [%2];" ::"r"(slot.buffer()),
                 "l"(&map), "r"(slot.full()), "r"(step * kTileDepth), "r"(row)
                 : "memory");
  }
}

INLINE void copy_right(const Slot& slot, const TensorMap& map, int first_slot, int step) {
  constexpr bool kIsRagged = kColumns % 32 != 0;
  const int depth = step / kStepsPerTap * kChannels + step % kStepsPerTap * kTileDepth;
  UNROLL for (int first = 0; first < kTileColumns; first += kCopiedStrips * 32) {
    const int strip = column_of_slot<32>(first_slot + first) / 32;
    asm volatile(COPY_TENSOR("5d.shared::cluster.global") "{%3, 0, %4, 0, %5}], [%2];" ::"r"(
                     slot.buffer() + kLeftBytes + first * kRowBytes),
                 "l"(&map), "r"(slot.full()), "r"(depth), "r"(kIsRagged ? strip * 4 : 0),
                 "r"(kIsRagged ? 0 : strip)
                 : "memory");
  }
}

/// Tiles are numbered down each column of a band of kBandTiles rows, so that those in progress
/// share their operands in the L2 cache (rasterization).
struct Corner {
  index_t row;
  index_t column;

  INLINE Corner(const Arguments& arguments, uint32 tile) {
    const uint32 first = tile / (kBandTiles * kColumnTiles) * kBandTiles;
    const uint32 place = tile % (kBandTiles * kColumnTiles);
    const uint32 rows =
        kBandTiles == 1 ? 1 : lesser<uint32>(kBandTiles, kTiles / kColumnTiles - first);
    row = index_t(first + place % rows) * kTileRows;
    column = index_t(place / rows) * kTileColumns;
  }
};

INLINE void produce(const Arguments& arguments, const Maps& maps) {
  Slot slot(0);
  NO_UNROLL for (uint32 tile = first_tile(); tile < kTiles; tile += tiles_apart()) {
    const Corner corner(arguments, tile);
    NO_UNROLL for (int step = 0; step < kSteps; ++step, slot.advance()) {
      await_barrier(slot.free(), slot.phase ^ 1);
      expect_bytes(slot.full(), kLeftBytes + kRightBytes);
      copy_left(arguments, slot, maps.left, corner.row, first_step() + step);
      copy_right(slot, maps.right, corner.column, first_step() + step);
    }
  }
}

#if IS_SPLIT
INLINE void split_tiles(const Arguments& arguments, int worker) {
  Slot slot(0);
  NO_UNROLL for (uint32 tile = first_tile(); tile < kTiles; tile += tiles_apart()) {
    NO_UNROLL for (int step = 0; step < kSteps; ++step, slot.advance()) {
      await_barrier(slot.full(), slot.phase);
      split_right_tile<kSplittingWarps * 32>(slot.buffer(), worker);
      publish_tile();
      __syncwarp();
      release(slot.split());
    }
  }
}
#endif

/// Runs the body straight from the sums. Of every 32 columns, a strip, a thread has one group in
/// each of kParts rows. The operands of kAhead strips are in flight at a time, and those of
/// kEarly while the tiles are multiplied.
struct Epilogue {
  static constexpr int kStrips = kTileColumns / 32;
  static constexpr int kParts = kSlabs * 2;
  static constexpr int kSumRegisters = kSlabs * kTileColumns / 2;
  static constexpr int kStripRegisters = kParts * (sizeof(Element) == 4 ? 8 : 4) + 12;
  /// Those that addresses and the body's own work leave.
  static constexpr int kRegisters = 190;
  /// A strip's partner is the one beside it.
  static constexpr int kTogether = kPartnerDistance > 0 ? 2 : 1;
  static constexpr int kFitting = (kRegisters - kSumRegisters) / kStripRegisters;
  static constexpr int kAhead = kFitting < kTogether ? kTogether : lesser(kStrips, kFitting);
  static constexpr int kEarly =
      kHeldRegisters == kSumRegisters
          ? kAhead
          : lesser(kAhead, (kRegisters - kHeldRegisters) / kStripRegisters);

  const Arguments& arguments;
  index_t first_row;
  index_t first_column;
  Body bodies[kStrips][kParts];

  INLINE index_t row(int part) const {
    return first_row + first_row_of_warp(part / 2) + part % 2 * 8 + threadIdx.x % 32 / 4;
  }

  INLINE index_t slot(int strip) const { return first_column + strip * 32 + threadIdx.x % 4 * 8; }

  INLINE bool has_group(int strip) const {
    return kColumns % kTileColumns == 0 || slot(strip) < kColumns;
  }

  INLINE index_t group(int strip) const {
    if (!has_group(strip)) {
      return 0;
    }
    return column_of_slot<32>(first_column + strip * 32) / 8 + threadIdx.x % 4;
  }

  /// With split-K, the blocks of a cluster own the groups in turn, each with its partner.
  static INLINE int turn_of(int strip, int part) { return strip / kTogether * kParts + part; }

  static INLINE bool owns(int strip, int part) {
    return turn_of(strip, part) % kSplits == blockIdx.x % kSplits;
  }

  static INLINE Sum& sum_of(Sums& sums, int strip, int part, int lane) {
    return sums[part / 2][strip * 16 + lane / 2 * 4 + part % 2 * 2 + lane % 2];
  }

  INLINE void fetch(int strip) {
    UNROLL for (int part = 0; part < kParts; ++part) {
      if (!owns(strip, part)) {
        continue;
      }
      const index_t inside = !kRaggedRows ? row(part) : lesser(row(part), kRows - 1);
      bodies[strip][part].prefetch(arguments, inside, group(strip));
      bodies[strip][part].fetch(arguments, inside, group(strip));
    }
  }

  INLINE void start() {
    UNROLL for (int strip = 0; strip < kEarly; ++strip) {
      fetch(strip);
    }
  }

  INLINE bool exists(int strip, int part) const {
    return owns(strip, part) && has_group(strip) && (!kRaggedRows || row(part) < kRows);
  }

  /// Runs the followers on the values of one of kTogether strips.
  INLINE void follow(int strip, int part, const Sum (&own)[8], const Sum (&partner)[8]) const {
    float values[16];
    UNROLL for (int lane = 0; lane < 16; ++lane) {
      values[lane] = lane < 8 ? own[lane % 8] : partner[lane % 8];
    }
    if (exists(strip, part)) {
      evaluate<Followers>(arguments, row(part), group(strip), values);
    }
  }

  INLINE void finish(Sums& sums) {
    UNROLL for (int strip = kEarly; strip < kAhead; ++strip) {
      fetch(strip);
    }
    UNROLL for (int first = 0; first < kStrips; first += kTogether) {
      UNROLL for (int part = 0; part < kParts; ++part) {
        Sum values[kTogether][8];
        UNROLL for (int i = 0; i < kTogether; ++i) {
          const int strip = first + i;
          UNROLL for (int lane = 0; lane < 8; ++lane) {
            values[i][lane] = sum_of(sums, strip, part, lane);
          }
          if (exists(strip, part)) {
            bodies[strip][part].finish(arguments, row(part), group(strip), values[i]);
          }
        }
        UNROLL for (int i = 0; i < kTogether; ++i) {
          follow(first + i, part, values[i], values[kTogether - 1 - i]);
        }
      }
      UNROLL for (int i = 0; i < kTogether; ++i) {
        if (first + i + kAhead < kStrips) {
          fetch(first + i + kAhead);
        }
      }
    }
  }
};

/// Where in its owner's ring four of a thread's sums arrive from the block `source`.
INLINE Sum* parcel(int strip, int part, int lane, uint32 source) {
  constexpr int kTogether = Epilogue::kTogether;
  constexpr int kTurns = Epilogue::kStrips / kTogether * Epilogue::kParts;
  constexpr int kOwnGroups = divide_up(kTurns, kSplits) * kTogether;
  static_assert(kOwnGroups * kSplits * 8 * 256 * sizeof(Sum) <= kStages * kStageBytes);
  const int group = Epilogue::turn_of(strip, part) / kSplits * kTogether + strip % kTogether;
  const int row = (group * kSplits + source) * 2 + lane / 4;
  return reinterpret_cast<Sum*>(shared_memory) + (row * 256 + threadIdx.x) * 4;
}

/// Leaves the whole sums of each group with the block that owns it.
INLINE void merge_splits(Sums& sums) {
  const auto for_each_four = [&](auto action) {
    UNROLL for (int strip = 0; strip < Epilogue::kStrips; ++strip) {
      UNROLL for (int part = 0; part < Epilogue::kParts; ++part) {
        UNROLL for (int lane = 0; lane < 8; lane += 4) {
          action(strip, part, lane, Epilogue::turn_of(strip, part) % kSplits);
        }
      }
    }
  };
  // After this, no block reads its ring any more.
  synchronize_cluster();
  for_each_four([&](int strip, int part, int lane, int owner) {
    const auto bits = [&](int i) { return encode<Sum>(Epilogue::sum_of(sums, strip, part, i)); };
    if (!Epilogue::owns(strip, part)) {
      const uint32 local = shared_address(parcel(strip, part, lane, blockIdx.x % kSplits));
      asm volatile(
          "st.shared::cluster.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address_in_block(local, owner)),
          "r"(bits(lane)), "r"(bits(lane + 1)), "r"(bits(lane + 2)), "r"(bits(lane + 3))
          : "memory");
    }
  });
  synchronize_cluster();
  for_each_four([&](int strip, int part, int lane, int owner) {
    if (Epilogue::owns(strip, part)) {
      UNROLL for (int other = 1; other < kSplits; ++other) {
        const auto four = load_pack<4>(parcel(strip, part, lane, (owner + other) % kSplits));
        UNROLL for (int i = 0; i < 4; ++i) {
          Sum& sum = Epilogue::sum_of(sums, strip, part, lane + i);
          sum = op::add(sum, four[i]);
        }
      }
    }
  });
}

INLINE void consume(const Arguments& arguments) {
  const uint32 team = kTeams == 1 ? 0 : threadIdx.x / 128;
  NO_UNROLL for (uint32 turn = team; first_tile() + turn * tiles_apart() < kTiles; turn += kTeams) {
    const uint32 tile = first_tile() + turn * tiles_apart();
    const Corner corner(arguments, tile);
    Epilogue epilogue{arguments, corner.row, corner.column};
    epilogue.start();

    // A barrier tells apart only two phases, so a team must not wait on one before its turn.
    if (kTeams > 1 && turn > 0) {
      asm volatile("bar.sync %0, 256;" ::"r"(1 + team) : "memory");
    }
    Slot slot(turn % (2 * kStages) * kSteps);
    Sums sums = {};
#if IS_SPLIT
    NO_UNROLL for (int step = 0; step < kSteps; ++step, slot.advance()) {
      await_barrier(slot.full(), slot.phase);
      await_barrier(slot.split(), slot.phase);
      start_multiplying(sums, slot.buffer());
      __syncwarp();
      release(slot.free());
    }
    mend_sums(sums, [&](int row, int place) {
      const int column = place / 32 * 32 + place % 8 / 2 * 8 + place % 32 / 8 * 2 + place % 2;
      return plain_sum(arguments, 0, corner.row + row, column_of_slot<32>(corner.column + column),
                       0);
    });
#else
    uint32 previous = 0;
    sum_steps(sums, [&](Sums& run, int step) {
      await_barrier(slot.full(), slot.phase);
      start_multiplying(run, slot.buffer());
      await_products<1>();
      if (step > 0) {
        release(previous);
      }
      previous = slot.free();
      slot.advance();
      if (kTeams > 1 && step == kSteps - 1 && tile + tiles_apart() < kTiles) {
        asm volatile("bar.arrive %0, 256;" ::"r"(2 - team) : "memory");
      }
    });
    release(previous);
#endif
    if constexpr (kSplits > 1) {
      merge_splits(sums);
    }
    epilogue.finish(sums);
  }
}

INLINE void run(const Arguments& arguments, const Maps& maps) {
  if (threadIdx.x < kStages) {
    start_barrier(Slot(threadIdx.x).full(), 1);
    start_barrier(Slot(threadIdx.x).free(), 4 * kTeamWarpgroups);
    start_barrier(Slot(threadIdx.x).split(), kSplittingWarps);
    publish_tile();
  }
  if (threadIdx.x == 256) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.left));
    asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.right));
  }
  __syncthreads();
  await_inputs();
  if (threadIdx.x >= 256) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 256) {
      produce(arguments, maps);
    }
#if IS_SPLIT
    if (const int worker = threadIdx.x - (kThreads - kSplittingWarps * 32); worker >= 0) {
      split_tiles(arguments, worker);
    }
#endif
    if constexpr (kSplits > 1) {
      // Those of `merge_splits`.
      __syncwarp();
      synchronize_cluster();
      synchronize_cluster();
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    consume(arguments);
  }
}
