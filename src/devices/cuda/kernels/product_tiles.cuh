#pragma once

// The operand tiles of product.cuh in shared memory: how they get there, and how they are
// multiplied. A tile has 64 elements of depth in each row, with the row's chunks permuted as
// Hopper's 128-byte swizzle wants them, which also spares ldmatrix any bank conflict.

#include "geometry.cuh"
#include "tensor_core.cuh"

constexpr int kTileDepth = 64;
constexpr int kRowBytes = 128;
constexpr int kLeftBytes = kTileRows * kRowBytes;
constexpr int kStageBytes = kLeftBytes + kTileColumns * kRowBytes;
constexpr int kRowsPerPass = kThreads / 8;
/// A slab is the 64 rows that four warps multiply together. Each four take kSlabs of them.
constexpr int kSlabs = kTileRows / 64 / (kThreads / 128);

using Sums = float[kSlabs][kTileColumns / 2];

INLINE uint32 chunk_offset(int row, int chunk) {
  return row * kRowBytes + (chunk ^ row % 8) * 16;
}

/// Fills a chunk element by element. `find(i, source)` says whether there is an element i.
template <class Find>
INLINE void gather_chunk(uint32 target, Find find) {
  uint32 words[4] = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    const Element* source;
    const uint32 bits = find(i, source) ? source->bits : 0;
    words[i / 2] |= bits << (i % 2 * 16);
  }
  *reinterpret_cast<uint4*>(__cvta_shared_to_generic(target)) = {words[0], words[1], words[2],
                                                                 words[3]};
}

/// Loads the windows of the input as rows.
struct LeftLoader {
  static constexpr int kPasses = kTileRows / kRowsPerPass;
  const Element* input;
  Point origins[kPasses];
  bool exists[kPasses];

  INLINE LeftLoader(const Element* input, index_t first_row) : input(input) {
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const index_t row = first_row + pass * kRowsPerPass + threadIdx.x / 8;
      exists[pass] = kRows % kTileRows == 0 || row < kRows;
      origins[pass] = window_origin(lesser<index_t>(row, kRows - 1));
    }
  }

  INLINE bool find(int pass, count_t depth, const Element*& source) const {
    const bool in_depth = kWholeDepth || depth < kDepth;
    const Point tap = tap_distance(kTaps == 1 ? 0 : depth / kChannels);
    const index_t channel = kTaps == 1 ? depth : depth % kChannels;
    source = input + (origins[pass].offset + (tap.offset + channel * kChannelPitch));
    return exists[pass] & in_depth & is_inside(origins[pass], tap);
  }

  INLINE void load(uint32 stage, index_t first_depth) const {
    const count_t depth = first_depth + threadIdx.x % 8 * 8;
    const uint32 first_target = stage + chunk_offset(threadIdx.x / 8, threadIdx.x % 8);
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const uint32 target = first_target + pass * kRowsPerPass * kRowBytes;
      if constexpr (kLeftInChunks) {
        const Element* source;
        const bool valid = find(pass, depth, source);
        copy_chunk(target, source, valid);
      } else {
        gather_chunk(target, [&](int i, auto& source) { return find(pass, depth + i, source); });
      }
    }
  }
};

/// Loads the weights, with a row for each column of the result.
struct RightLoader {
  const Element* weights;
  index_t first_column;

  INLINE bool find(int row, index_t depth, const Element*& source) const {
    const index_t column = first_column + row;
    source = weights + (column * kRightColumnPitch + depth * kRightDepthPitch);
    return (kColumns % kTileColumns == 0 || column < kColumns) & (kWholeDepth || depth < kDepth);
  }

  INLINE void load(uint32 stage, index_t first_depth) const {
    const index_t depth = first_depth + threadIdx.x % 8 * 8;
    const uint32 first_target = stage + kLeftBytes + chunk_offset(threadIdx.x / 8, threadIdx.x % 8);
    UNROLL for (int first_row = 0; first_row < kTileColumns; first_row += kRowsPerPass) {
      const int row = first_row + threadIdx.x / 8;
      const uint32 target = first_target + first_row * kRowBytes;
      if (kTileColumns % kRowsPerPass != 0 && row >= kTileColumns) {
        break;
      }
      if constexpr (kRightInChunks) {
        const Element* source;
        const bool valid = find(row, depth, source);
        copy_chunk(target, source, valid);
      } else {
        gather_chunk(target, [&](int i, auto& source) { return find(row, depth + i, source); });
      }
    }
  }

  /// Brings kCount tiles into the L2 cache.
  template <int kCount>
  INLINE void warm(index_t first_depth) const {
    NO_UNROLL for (uint32 line = threadIdx.x; line < kTileColumns * kCount; line += kThreads) {
      const Element* source;
      if (find(line / kCount, first_depth + line % kCount * kTileDepth, source)) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(source));
      }
    }
  }
};

/// The first of the 16 rows that this warp has in a slab.
INLINE int first_row_of_warp(int slab) {
  return (threadIdx.x / 128 * kSlabs + slab) * 64 + threadIdx.x / 32 % 4 * 16;
}

constexpr int kSlices = lesser<int64>(divide_up(kDepth, 16), kTileDepth / 16);

#if USES_WGMMA

INLINE uint64 describe_tile(uint32 address) {
  constexpr uint64 kSwizzle128 = 1ULL << 62;
  constexpr uint64 kEightRowsApart = uint64(8 * kRowBytes / 16) << 32;
  return kSwizzle128 | kEightRowsApart | 1 << 16 | (address & 0x3ffff) / 16;
}

/// Makes this thread's writes to a tile visible to the tensor cores.
INLINE void publish_tile() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Keeps the compiler from moving uses of the sums across this point.
INLINE void pin(Sums& sums) {
  UNROLL for (auto& slab : sums) {
    UNROLL for (float& sum : slab) {
      asm volatile("" : "+f"(sum)::"memory");
    }
  }
}

INLINE void start_multiplying(Sums& sums, uint32 stage) {
  const uint64 left = describe_tile(stage + threadIdx.x / 128 * kSlabs * 64 * kRowBytes);
  const uint64 right = describe_tile(stage + kLeftBytes);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int slice = 0; slice < kSlices; ++slice) {
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      wgmma(sums[slab], left + (slab * 64 * kRowBytes + slice * 32) / 16, right + slice * 32 / 16);
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

#else

INLINE void publish_tile() {}

INLINE void pin(Sums&) {}

INLINE void start_multiplying(Sums& sums, uint32 stage) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int slice = 0; slice < kSlices; ++slice) {
    uint32 left[kSlabs][4];
    UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
      const int row = first_row_of_warp(slab) + lane % 16;
      load_matrices(left[slab], stage + chunk_offset(row, slice * 2 + lane / 16));
    }
    UNROLL for (int column = 0; column < kTileColumns; column += 16) {
      uint32 right[4];
      const int row = column + lane / 16 * 8 + lane % 8;
      load_matrices(right, stage + kLeftBytes + chunk_offset(row, slice * 2 + lane / 8 % 2));
      UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
        multiply_add(&sums[slab][column / 2], left[slab], right[0], right[1]);
        multiply_add(&sums[slab][column / 2 + 4], left[slab], right[2], right[3]);
      }
    }
  }
}

template <int kPending>
INLINE void await_products() {}

#endif
