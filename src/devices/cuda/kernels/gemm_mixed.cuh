// [kRows, kDepth] of float32 by constant weights that are held in a half type, as mixed.cuh
// multiplies them. A block computes one tile of the result, and its operands pass through kStages
// buffers. With split-K, kSplits blocks share the depth of a tile, and the last to end adds up.

#include "mixed.cuh"
#include "team.cuh"

constexpr int kTileDepth = 64;
constexpr int kDepthTiles = divide_up(kDepth, kTileDepth);
constexpr int kAhead = kStages - 1;

constexpr int kWarpRows = lesser(kTileRows, 32);
constexpr int kColumnWarps = kThreads / 32 / (kTileRows / kWarpRows);
constexpr int kWarpColumns = kTileColumns / kColumnWarps;

/// What a warp has of the tile, in blocks of 8 rows and 16 columns.
using Sums = float[kWarpRows / 8][kWarpColumns / 16][4];

INLINE int first_row_of_warp() {
  return threadIdx.x / 32 / kColumnWarps * kWarpRows;
}

INLINE int first_column_of_warp() {
  return threadIdx.x / 32 % kColumnWarps * kWarpColumns;
}

/// kLines rows or columns of an operand, in packs of 16 bytes. Odd lines have theirs in another
/// order, by kSwizzle, so that two lines are read together without a bank conflict.
template <class T, int kLines, int kSwizzle>
struct Tile {
  static constexpr int kPackDepth = 16 / sizeof(T);
  static constexpr int kPacks = kTileDepth / kPackDepth;
  Pack<T, kPackDepth> packs[kLines][kPacks];

  INLINE const auto& at(int line, int pack) const {
    return packs[line][pack ^ line % 2 * kSwizzle];
  }

  /// Zeros stand for what lies outside the matrix.
  INLINE void load(const T* matrix, index_t lines, index_t pitch, index_t first_line,
                   index_t first_depth) {
    const int pack = threadIdx.x % kPacks;
    const index_t depth = first_depth + pack * kPackDepth;
    const bool in_depth = kDepth % kTileDepth == 0 || depth < kDepth;
    UNROLL for (int first = 0; first < kLines; first += kThreads / kPacks) {
      const int line = first + threadIdx.x / kPacks;
      const T* start = matrix + lesser(first_line + line, lines - 1) * pitch;
      copy_chunk(shared_address(&at(line, pack)), start + (in_depth ? depth : 0),
                 in_depth && first_line + line < lines);
    }
  }
};

struct Stage {
  Tile<float, kTileRows, 1> inputs;
  Tile<Weight, kTileColumns, 4> weights;
};

union SharedMemory {
  Stage stages[kStages];
  /// The padding spares the warps that write it a bank conflict.
  float sums[kTileRows][kTileColumns + 4];
};
static_assert(sizeof(SharedMemory) <= kSharedBytes);

INLINE void multiply_stage(Sums& sums, const Stage& stage) {
  const int line = threadIdx.x % 32 / 4;
  // Two turns at once would not fit in the registers, if the weights have parts too.
#pragma unroll(2 / kWeightParts)
  for (int turn = 0; turn < kTileDepth / 32; ++turn) {
    const int chunk = turn * 4 + threadIdx.x % 4;
    InputParts inputs[kWarpRows / 8];
    UNROLL for (int i = 0; i < kWarpRows / 8; ++i) {
      const int row = first_row_of_warp() + i * 8 + line;
      inputs[i] =
          cut_inputs({stage.inputs.at(row, chunk * 2), stage.inputs.at(row, chunk * 2 + 1)});
    }
    UNROLL for (int j = 0; j < kWarpColumns / 16; ++j) {
      const int column = first_column_of_warp() + j * 16 + line;
      const Chunk low = stage.weights.at(column, chunk);
      const Chunk high = stage.weights.at(column + 8, chunk);
      const WeightParts weights[2] = {cut_weights(low), cut_weights(high)};
      UNROLL for (int i = 0; i < kWarpRows / 8; ++i) {
        add_product(sums[i][j], weights, inputs[i]);
      }
    }
  }
}

/// Calls `visit` with each of a thread's sums, and its row and column in the tile.
template <class Visit>
INLINE void for_each_sum(Sums& sums, Visit visit) {
  const int first_row = first_row_of_warp() + threadIdx.x % 4 * 2;
  const int first_column = first_column_of_warp() + threadIdx.x % 32 / 4;
  UNROLL for (int i = 0; i < kWarpRows / 8; ++i) {
    UNROLL for (int j = 0; j < kWarpColumns / 16; ++j) {
      UNROLL for (int k = 0; k < 4; ++k) {
        visit(sums[i][j][k], first_row + i * 8 + k % 2, first_column + j * 16 + k / 2 * 8);
      }
    }
  }
}

/// Whether this block is the last of its tile. It then has the sums of all, added in a fixed order.
INLINE bool merge_splits(const Arguments& arguments, Sums& sums, uint32 tile) {
  constexpr int kQuads = sizeof(Sums) / 16;
  auto& quads = reinterpret_cast<float(&)[kQuads][4]>(sums);
  const auto place = [&](uint32 block, int quad) {
    float* const partials = reinterpret_cast<float*>(arguments.workspace);
    return partials + ((block * kQuads + quad) * kThreads + threadIdx.x) * 4;
  };
  UNROLL for (int quad = 0; quad < kQuads; ++quad) {
    store_pack(place(blockIdx.x, quad), quads[quad]);
  }
  if (!arrives_last(arguments.counters + tile, kSplits)) {
    return false;
  }
  for_each_sum(sums, [](float& sum, int, int) { sum = 0; });
#pragma unroll(16 / kQuads)
  for (int split = 0; split < kSplits; ++split) {
    UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      const auto partial = load_pack<4>(place(tile * kSplits + split, quad));
      UNROLL for (int k = 0; k < 4; ++k) {
        quads[quad][k] += partial[k];
      }
    }
  }
  return true;
}

/// Runs the body, with the loads of kBatch groups in flight.
INLINE void finish_tile(const Arguments& arguments, const SharedMemory& memory, index_t first_row,
                        index_t first_column) {
  constexpr int kBatch = 4;
  constexpr int kGroups = kTileColumns / kWidth;
  constexpr int kRowsPerPass = kThreads / kGroups;
  const int tile_column = threadIdx.x % kGroups * kWidth;
  const index_t column = first_column + tile_column;
  const int rows = column < kColumns ? lesser<index_t>(kRows - first_row, kTileRows) : 0;
  NO_UNROLL for (int first = threadIdx.x / kGroups; first < rows; first += kBatch * kRowsPerPass) {
    Body bodies[kBatch];
    UNROLL for (int i = 0; i < kBatch; ++i) {
      const index_t row = first_row + lesser(first + i * kRowsPerPass, rows - 1);
      bodies[i].prefetch(arguments, row, column / kWidth);
      bodies[i].fetch(arguments, row, column / kWidth);
    }
    UNROLL for (int i = 0; i < kBatch; ++i) {
      if (const int tile_row = first + i * kRowsPerPass; tile_row < rows) {
        const auto sums = load_pack<kWidth>(&memory.sums[tile_row][tile_column]);
        float values[kWidth];
        UNROLL for (int lane = 0; lane < kWidth; ++lane) {
          values[lane] = result_of(sums[lane], arguments, first_row + tile_row, column + lane);
        }
        bodies[i].finish(arguments, first_row + tile_row, column / kWidth, values);
      }
    }
  }
}

INLINE void run(const Arguments& arguments) {
  SharedMemory& memory = *reinterpret_cast<SharedMemory*>(shared_memory);
  const uint32 row_tiles = divide_up(kRows, kTileRows);
  const uint32 tile = blockIdx.x / uint32(kSplits);
  const int split = blockIdx.x % uint32(kSplits);
  const index_t first_row = index_t(tile % row_tiles) * kTileRows;
  const index_t first_column = index_t(tile / row_tiles) * kTileColumns;
  const int first_step = split * kDepthTiles / kSplits;
  const int steps = (split + 1) * kDepthTiles / kSplits - first_step;

  const auto depth_of = [&](int step) { return index_t(first_step + step) * kTileDepth; };
  const auto load_weights = [&](uint32 step) {
    if (step < steps) {
      memory.stages[step % kStages].weights.load(arguments.weights, kColumns, kDepth, first_column,
                                                 depth_of(step));
    }
  };
  const auto load_inputs = [&](uint32 step) {
    if (step < steps) {
      memory.stages[step % kStages].inputs.load(arguments.left, kRows, kRowPitch, first_row,
                                                depth_of(step));
    }
    commit_copies();
  };

  NO_UNROLL for (int step = 0; step < kAhead; ++step) {
    load_weights(step);
  }
  await_inputs();
  NO_UNROLL for (int step = 0; step < kAhead; ++step) {
    load_inputs(step);
  }
  Sums sums = {};
  NO_UNROLL for (uint32 step = 0; step < steps; ++step) {
    await_copies<kAhead - 1>();
    __syncthreads();
    load_weights(step + kAhead);
    load_inputs(step + kAhead);
    multiply_stage(sums, memory.stages[step % kStages]);
  }

  if (kSplits > 1 && !merge_splits(arguments, sums, tile)) {
    return;
  }
  __syncthreads();
  for_each_sum(sums, [&](float sum, int row, int column) { memory.sums[row][column] = sum; });
  __syncthreads();
  finish_tile(arguments, memory, first_row, first_column);
}
