// The distances between the rows of [kRows, kDepth] and the columns of [kDepth, kColumns], tiled as
// a SIMT GEMM. A block computes a square tile, and each of its 16 x 16 threads kShare x kShare
// elements that lie 16 apart.

constexpr int kTile = 16 * kShare;
constexpr int kTileDepth = 32;

/// The padding spares neighbouring rows any bank conflict.
using Tile = float[kTile][kTileDepth + 4];

/// Both operands get zeros past their depth, whose difference adds nothing.
template <class Code>
INLINE void fill(Tile& tile, const Arguments& arguments, index_t first, index_t last,
                 index_t first_depth) {
  const index_t depth = first_depth + threadIdx.x % kTileDepth;
  UNROLL for (int step = 0; step < kTile; step += kThreads / kTileDepth) {
    const int row = step + threadIdx.x / kTileDepth;
    float value[1];
    evaluate<Code>(arguments, lesser(first + row, last), lesser<index_t>(depth, kDepth - 1), value);
    tile[row][threadIdx.x % kTileDepth] = depth < kDepth ? value[0] : 0;
  }
}

INLINE void run(const Arguments& arguments) {
  __shared__ __align__(16) Tile left;
  __shared__ __align__(16) Tile right;
  const count_t row_tiles = divide_up(kRows, kTile);
  const count_t column_tiles = divide_up(kColumns, kTile);
  const index_t first_row = blockIdx.x % row_tiles * kTile;
  const index_t first_column = blockIdx.x / row_tiles % column_tiles * kTile;
  const index_t matrix = blockIdx.x / row_tiles / column_tiles;
  const int own_row = threadIdx.x / 16;
  const int own_column = threadIdx.x % 16;

  await_inputs();
  float sums[kShare][kShare] = {};
  NO_UNROLL for (index_t first_depth = 0; first_depth < kDepth; first_depth += kTileDepth) {
    fill<Left>(left, arguments, matrix * kRows + first_row, (matrix + 1) * kRows - 1, first_depth);
    fill<Right>(right, arguments, matrix * kColumns + first_column, (matrix + 1) * kColumns - 1,
                first_depth);
    __syncthreads();
    const int depths = lesser<index_t>(kTileDepth, kDepth - first_depth);
#pragma unroll 2
    for (int depth = 0; depth < depths; depth += 4) {
      UNROLL for (int i = 0; i < kShare; ++i) {
        const auto a = load_pack<4>(&left[i * 16 + own_row][depth]);
        UNROLL for (int j = 0; j < kShare; ++j) {
          const auto b = load_pack<4>(&right[j * 16 + own_column][depth]);
          UNROLL for (int lane = 0; lane < 4; ++lane) {
            const float difference = a[lane] - b[lane];
            sums[i][j] = kSquared ? fmaf(difference, difference, sums[i][j])
                                  : sums[i][j] + fabsf(difference);
          }
        }
      }
    }
    __syncthreads();
  }

  UNROLL for (int i = 0; i < kShare; ++i) {
    UNROLL for (int j = 0; j < kShare; ++j) {
      const index_t row = first_row + i * 16 + own_row;
      const index_t column = first_column + j * 16 + own_column;
      if (row < kRows && column < kColumns) {
        const float result[1] = {sums[i][j]};
        evaluate<Body>(arguments, matrix * kRows + row, column, result);
      }
    }
  }
}
