// Gaussian elimination of kMatrices matrices of [kRows, kColumns]. A block does the whole of one
// that fits its shared memory. A larger one lies in the workspace, and takes a right-looking
// blocked LU with two kernels for each panel of 32 columns, from kFirst on.
//
// The entries under the diagonal stay as they were when their column was eliminated, and whoever
// needs a multiplier divides. So no thread writes what another reads in the same step.

#include "team.cuh"

enum Pass { kWhole, kLoad, kPanel, kUpdate, kStore };
constexpr int kWarps = kThreads / 32;
constexpr int kPanelWidth = 32;
constexpr bool kPanelIsShared = kSharedBytes > 0;

/// Rows that are `pitch` apart, in shared or global memory.
struct Matrix {
  Number* data;
  index_t pitch;

  INLINE Number* operator[](index_t row) const { return data + row * pitch; }
};

INLINE Number multiple(Number entry, Number pivot) {
  return entry == 0 ? entry : entry / pivot;
}

/// A NaN is the largest, and the first of equals wins.
struct Candidate {
  Number size;
  index_t row;
};

INLINE Candidate better(Candidate a, Candidate b) {
  const bool ties = a.size == b.size || (a.size != a.size && b.size != b.size);
  return (ties ? a.row < b.row : a.size > b.size || a.size != a.size) ? a : b;
}

INLINE Candidate best_of_warp(Candidate best) {
  return combine_team<32>(best, [](Candidate a, Candidate b) { return better(a, b); });
}

/// The whole block calls it, and must pass a barrier before it does so again.
INLINE index_t find_pivot(Matrix matrix, index_t rows, index_t k) {
  __shared__ Candidate of_warps[kWarps];
  Candidate best = {-1, k};
  for (index_t row = k + threadIdx.x; row < rows; row += kThreads) {
    best = better(best, {op::abs(matrix[row][k]), row});
  }
  best = best_of_warp(best);
  if (threadIdx.x % 32 == 0) {
    of_warps[threadIdx.x / 32] = best;
  }
  __syncthreads();
  return best_of_warp(of_warps[threadIdx.x % kWarps]).row;
}

INLINE void swap_entries(Number& upper, Number& lower) {
  const Number old = upper;
  upper = -lower;
  lower = old;
}

/// Eliminates the first `steps` columns, in the columns from `untouched` on. `pivots`, if it is not
/// null, gets the row that each step brings up.
INLINE void eliminate(Matrix matrix, index_t rows, index_t columns, index_t steps,
                      index_t untouched, index_t* pivots) {
  for (index_t k = 0; k < steps; ++k) {
    if constexpr (kPivots) {
      const index_t pivot = find_pivot(matrix, rows, k);
      for (index_t j = threadIdx.x; j < columns && pivot != k; j += kThreads) {
        swap_entries(matrix[k][j], matrix[pivot][j]);
      }
      if (pivots != nullptr && threadIdx.x == 0) {
        pivots[k] = pivot;
      }
      __syncthreads();
    }
    // A row takes as few threads as leaves none idle, since each of them divides.
    const index_t first = untouched > k ? untouched : k + 1;
    int team = 1;
    while (team < 32 && 2 * team * (rows - k - 1) <= kThreads) {
      team *= 2;
    }
    for (index_t row = k + 1 + threadIdx.x / team; row < rows; row += kThreads / team) {
      const Number factor = multiple(matrix[row][k], matrix[k][k]);
#pragma unroll 4
      for (index_t j = first + threadIdx.x % team; j < columns; j += team) {
        matrix[row][j] -= factor * matrix[k][j];
      }
    }
    __syncthreads();
  }
}

INLINE Number load_entry(const Arguments& arguments, index_t row, index_t column) {
  Number value[1];
  evaluate<Prologue>(arguments, row, column, value);
  return value[0];
}

INLINE void store_entry(const Arguments& arguments, index_t row, index_t column, Number entry) {
  const Number value[1] = {column < row % kRows ? 0 : entry};
  evaluate<Body>(arguments, row, column, value);
}

/// The rows have an odd pitch, so that a column lies in all the banks.
INLINE Matrix in_shared_memory(index_t columns) {
  extern __shared__ __align__(16) uint8 shared_bytes[];
  return {reinterpret_cast<Number*>(shared_bytes), columns | 1};
}

INLINE void run_whole(const Arguments& arguments) {
  const Matrix matrix = in_shared_memory(kColumns);
  const index_t first_row = blockIdx.x * kRows;
  for (index_t i = threadIdx.x; i < kRows * kColumns; i += kThreads) {
    matrix[i / kColumns][i % kColumns] =
        load_entry(arguments, first_row + i / kColumns, i % kColumns);
  }
  __syncthreads();
  eliminate(matrix, kRows, kColumns, kRows - 1, kTriangular ? kRows : 0, nullptr);
  for (index_t i = threadIdx.x; i < kRows * kColumns; i += kThreads) {
    store_entry(arguments, first_row + i / kColumns, i % kColumns,
                matrix[i / kColumns][i % kColumns]);
  }
}

/// The part of a matrix from row and column kFirst on.
INLINE Matrix unfinished(const Arguments& arguments, index_t matrix) {
  Number* all = reinterpret_cast<Number*>(arguments.workspace);
  return {all + (matrix * kRows + kFirst) * kColumns + kFirst, kColumns};
}

/// They follow the matrices in the workspace, at a multiple of 8 bytes.
INLINE index_t* pivots_of(const Arguments& arguments, index_t matrix) {
  int64* end = reinterpret_cast<int64*>(arguments.workspace) +
               divide_up(int64(kMatrices) * kRows * kColumns * sizeof(Number), 8);
  return reinterpret_cast<index_t*>(end) + matrix * kPanelWidth;
}

INLINE void copy_panel(Matrix to, Matrix from, index_t rows, int width) {
  for (index_t row = threadIdx.x / 32; row < rows && threadIdx.x % 32 < width; row += kWarps) {
    to[row][threadIdx.x % 32] = from[row][threadIdx.x % 32];
  }
  __syncthreads();
}

INLINE void run_panel(const Arguments& arguments) {
  const index_t rows = kRows - kFirst;
  const int width = lesser<index_t>(kPanelWidth, rows);
  const Matrix stored = unfinished(arguments, blockIdx.x);
  const Matrix panel = kPanelIsShared ? in_shared_memory(width) : stored;
  if constexpr (kPanelIsShared) {
    copy_panel(panel, stored, rows, width);
  }
  eliminate(panel, rows, width, width, 0, pivots_of(arguments, blockIdx.x));
  if constexpr (kPanelIsShared) {
    copy_panel(stored, panel, rows, width);
  }
}

/// A block applies the panel's steps to 32 of the columns after it, one for each lane.
INLINE void run_update(const Arguments& arguments) {
  __shared__ Number multiples[kPanelWidth][kPanelWidth + 1];
  __shared__ Number finished[kPanelWidth][32];
  const index_t rows = kRows - kFirst;
  const index_t columns = kColumns - kFirst;
  const int width = lesser<index_t>(kPanelWidth, rows);
  const index_t first_column = kTriangular ? rows : width;
  const count_t tiles = divide_up(columns - first_column, 32);
  const Matrix matrix = unfinished(arguments, blockIdx.x / tiles);
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const index_t column = first_column + blockIdx.x % tiles * 32 + lane;
  const bool has_column = column < columns;

  const Number pivot = lane < width ? matrix[lane][lane] : 1;
  for (int row = warp; row < kPanelWidth; row += kWarps) {
    multiples[row][lane] = row < width && lane < row ? multiple(matrix[row][lane], pivot) : 0;
  }
  if (kPivots && warp == 0 && has_column) {
    const index_t* pivots = pivots_of(arguments, blockIdx.x / tiles);
    for (int k = 0; k < width; ++k) {
      if (pivots[k] != k) {
        swap_entries(matrix[k][column], matrix[pivots[k]][column]);
      }
    }
  }
  __syncthreads();

  Number top[kPanelWidth];
  if (warp == 0) {
    UNROLL for (int k = 0; k < kPanelWidth; ++k) {
      top[k] = k < width && has_column ? matrix[k][column] : 0;
    }
    UNROLL for (int k = 0; k < kPanelWidth; ++k) {
      UNROLL for (int earlier = 0; earlier < k; ++earlier) {
        top[k] -= multiples[k][earlier] * top[earlier];
      }
      finished[k][lane] = top[k];
      if (k < width && has_column) {
        matrix[k][column] = top[k];
      }
    }
  }
  __syncthreads();

  // Only a whole panel has rows below it.
  UNROLL for (int k = 0; k < kPanelWidth; ++k) {
    top[k] = finished[k][lane];
  }
#pragma unroll 2
  for (index_t row = kPanelWidth + warp; row < rows; row += kWarps) {
    const Number factor = multiple(matrix[row][lane], pivot);
    Number entry = has_column ? matrix[row][column] : 0;
    UNROLL for (int k = 0; k < kPanelWidth; ++k) {
      entry -= shuffle(factor, k) * top[k];
    }
    if (has_column) {
      matrix[row][column] = entry;
    }
  }
}

INLINE void run_copy(const Arguments& arguments) {
  Number* entries = reinterpret_cast<Number*>(arguments.workspace);
  const index_t i = index_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i < kMatrices * kRows * kColumns) {
    if constexpr (kPass == kLoad) {
      entries[i] = load_entry(arguments, i / kColumns, i % kColumns);
    } else {
      store_entry(arguments, i / kColumns, i % kColumns, entries[i]);
    }
  }
}

INLINE void run(const Arguments& arguments) {
  await_inputs();
  if constexpr (kPass == kWhole) {
    run_whole(arguments);
  } else if constexpr (kPass == kPanel) {
    run_panel(arguments);
  } else if constexpr (kPass == kUpdate) {
    run_update(arguments);
  } else {
    run_copy(arguments);
  }
}
