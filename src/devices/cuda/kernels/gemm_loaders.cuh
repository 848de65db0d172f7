#pragma once

// Brings the operand tiles of gemm.cuh into shared memory, with every thread copying a share.

#include "gemm_tiles.cuh"
#include "geometry.cuh"
#include "tile_rows.cuh"
#if IS_QUANTIZED
#include "quantized.cuh"
#endif

constexpr int kRowsPerPass = kThreads / 8;

/// Fills a chunk element by element. `find(i, source)` says whether there is an element i.
template <class Find>
INLINE void gather_chunk(uint32 target, Find find) {
  uint32 words[4] = {};
  UNROLL for (int i = 0; i < kChunkDepth; ++i) {
    const Element* source;
    const uint32 bits =
        find(i, source) ? *reinterpret_cast<const Bits<sizeof(Element)>*>(source) : 0;
    const int byte = i * sizeof(Element);
    words[byte / 4] |= bits << (byte % 4 * 8);
  }
  store_chunk(target, {words[0], words[1], words[2], words[3]});
}

/// Loads the windows of the input as rows.
struct LeftLoader {
  static constexpr int kPasses = kTileRows / kRowsPerPass;
  const Arguments& arguments;
  const Element* input;
  Point origins[kPasses];
  bool exists[kPasses];

  INLINE LeftLoader(const Arguments& arguments, index_t section, const TileRows<kTileRows>& rows)
      : arguments(arguments), input(arguments.left + section * kSectionInputs * kChannelPitch) {
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const index_t place = rows.first + pass * kRowsPerPass + threadIdx.x / 8;
      const index_t limit = rows.limit(arguments);
      exists[pass] = !kRaggedRows || place < limit;
      origins[pass] = window_origin(arguments, rows.input(arguments, lesser(place, limit - 1)));
    }
  }

  INLINE bool find(int pass, count_t depth, const Element*& source) const {
    const bool in_depth = kWholeDepth || depth < kDepth;
    const Point tap = tap_distance(arguments, kTaps == 1 ? 0 : depth / kSectionInputs);
    const index_t channel = kTaps == 1 ? depth : depth % kSectionInputs;
    source = input + (origins[pass].offset + (tap.offset + channel * kChannelPitch));
    return exists[pass] & in_depth & is_inside(arguments, origins[pass], tap);
  }

  INLINE void load(uint32 stage, index_t first_depth) const {
    const count_t depth = first_depth + threadIdx.x % 8 * kChunkDepth;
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

#if IS_QUANTIZED

/// Expands the weights, with a row for each column of the result.
struct RightLoader {
  static constexpr int kPasses = divide_up(kTileColumns, kRowsPerPass);
  const Arguments& arguments;
  index_t first_column;
  /// Always 0.
  index_t section;

  INLINE index_t column_of(int row) const {
    return column_of_slot<kWidth>(lesser<index_t>(first_column + row, kColumns - 1));
  }

  INLINE void load(uint32 stage, index_t first_depth) const {
    const index_t wanted_depth = first_depth + threadIdx.x % 8 * 8;
    const index_t depth = kWholeDepth ? wanted_depth : lesser<index_t>(wanted_depth, kDepth - 8);
    Run codes[kPasses];
    Group groups[kPasses];
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const index_t column = column_of(pass * kRowsPerPass + threadIdx.x / 8);
      codes[pass] = load_run(arguments, column, depth);
      groups[pass] = load_group(arguments, column, depth);
    }
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kRowsPerPass + threadIdx.x / 8;
      float weights[8];
      UNROLL for (int i = 0; i < 8; ++i) {
        weights[i] = depth == wanted_depth ? groups[pass].weight(codes[pass].words, i) : 0;
      }
      if (kTileColumns % kRowsPerPass == 0 || row < kTileColumns) {
        const uint32 target = stage + kLeftBytes + chunk_offset(row, threadIdx.x % 8);
        store_pack(static_cast<Element*>(__cvta_shared_to_generic(target)), weights);
      }
    }
  }

  /// Brings the codes of kCount tiles into the L2 cache.
  template <int kCount>
  INLINE void warm(index_t first_depth) const {
    constexpr int kLineDepth = 128 / kBits * 8;
    constexpr int kLines = divide_up(kCount * kTileDepth, kLineDepth);
    NO_UNROLL for (uint32 line = threadIdx.x; line < kTileColumns * kLines; line += kThreads) {
      const index_t depth = lesser<index_t>(first_depth + line % kLines * kLineDepth, kDepth - 8);
      prefetch_to_l2(arguments.codes + code_offset(column_of(line / kLines), depth));
    }
  }
};

#else

/// Loads the weights, with a row for each column of the result.
struct RightLoader {
  const Arguments& arguments;
  index_t first_column;
  index_t section;

  INLINE bool find(int row, index_t depth, const Element*& source) const {
    const index_t slot = first_column + row;
    const index_t column = column_of_slot<kWidth>(slot);
    source = reinterpret_cast<const Element*>(arguments.weights) +
             ((section * kColumns + column) * kRightColumnPitch + depth * kRightDepthPitch);
    return (kColumns % kTileColumns == 0 || slot < kColumns) & (kWholeDepth || depth < kDepth);
  }

  INLINE void load(uint32 stage, index_t first_depth) const {
    const index_t depth = first_depth + threadIdx.x % 8 * kChunkDepth;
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
        prefetch_to_l2(source);
      }
    }
  }
};

#endif
