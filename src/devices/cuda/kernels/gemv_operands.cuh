#pragma once

// How the vector and the weights of gemv.cuh pass through shared memory. A chunk of 16 bytes
// holds kChunkDepth weights of one column, and a piece of 16 bytes kPieceDepth of the vector.

#include "shared_memory.cuh"
#if IS_QUANTIZED
#include "quantized.cuh"
#endif

constexpr int kChunks = kDepth / kChunkDepth;
constexpr int kPieceDepth = 16 / sizeof(Element);
constexpr int kPieces = kChunkDepth / kPieceDepth;
using Piece = Pack<Element, kPieceDepth>;

/// Threads take neighbouring chunks, so those pieces are neighbours here. The padding spares the
/// writers a bank conflict.
struct Vector {
  Piece pieces[kPieces][divide_up(kChunks, 8) * 8 + 8 / kPieces];

  /// Takes kCount values, which start at a multiple of that.
  template <int kCount>
  INLINE void put(uint32 first, const float (&values)[kCount]) {
    constexpr int kTogether = lesser(kCount, kPieceDepth);
    UNROLL for (int part = 0; part < kCount; part += kTogether) {
      const uint32 depth = first + part;
      Piece& piece = pieces[depth / kPieceDepth % kPieces][depth / kChunkDepth];
      store_pack(reinterpret_cast<Element*>(&piece) + depth % kPieceDepth,
                 reinterpret_cast<const float(&)[kTogether]>(values[part]));
    }
  }
};

// A stage has a chunk of each of kBatch columns for every thread, which reads only what it copied.

/// Sums of unscaled codes are kept so much smaller, or they could overflow before the result does.
constexpr float kShrinkage = IS_QUANTIZED ? 4096 : 1;

#if IS_QUANTIZED

INLINE const void* chunk_address(const Arguments& arguments, index_t column, int chunk) {
  return arguments.codes + code_offset(column, chunk * kChunkDepth);
}

/// No copy is narrower than a word, so this brings the one that holds an element.
template <class T>
INLINE void copy_word(uint32& target, const T* elements, count_t offset) {
  const uint32* word = reinterpret_cast<const uint32*>(elements) + offset / (4 / sizeof(T));
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(&target)), "l"(word)
               : "memory");
}

template <class T>
INLINE float element_in(uint32 word, count_t offset) {
  return decode<T>(word >> (offset % (4 / sizeof(T)) * sizeof(T) * 8));
}

struct Stage {
  Pack<uint32, 4> codes[kBatch][kThreads];
  /// The scales, and then any zeros.
  uint32 groups[1 + HAS_ZEROS][kBatch][kThreads];

  INLINE void load(const Arguments& arguments, int place, index_t column, int chunk) {
    const index_t group = group_offset(column, chunk * kChunkDepth);
    copy_chunk(shared_address(&codes[place][threadIdx.x]), chunk_address(arguments, column, chunk),
               true);
    copy_word(groups[0][place][threadIdx.x], arguments.scales, group);
#if HAS_ZEROS
    copy_word(groups[1][place][threadIdx.x], arguments.zeros, group);
#endif
  }

  INLINE float multiply(const Piece (&inputs)[kPieces], int place, index_t column,
                        int chunk) const {
    const index_t group = group_offset(column, chunk * kChunkDepth);
    const Pack<uint32, 4> words = codes[place][threadIdx.x];
    const float zero = zero_of(place, group);
    float sum = 0;
    UNROLL for (int i = 0; i < kChunkDepth; ++i) {
      const float steps =
          centered_code(words[i / kCodesPerWord], i % kCodesPerWord, zero, 1 / kShrinkage);
      sum = fmaf(steps, inputs[i / kPieceDepth][i % kPieceDepth], sum);
    }
    return sum * element_in<Scale>(groups[0][place][threadIdx.x], group);
  }

  /// The weights, rounded to a half type.
  INLINE void expand(Piece (&pieces)[kPieces], int place, index_t column, int chunk) const {
    const index_t group = group_offset(column, chunk * kChunkDepth);
    const Pack<uint32, 4> words = codes[place][threadIdx.x];
    const float zero = zero_of(place, group);
    const float scale = element_in<Scale>(groups[0][place][threadIdx.x], group);
    const auto weight = [&](int i) {
      return centered_code(words[i / kCodesPerWord], i % kCodesPerWord, zero) * scale;
    };
    UNROLL for (int i = 0; i < kChunkDepth; i += 2) {
      pieces[i / 8].words[i % 8 / 2] = encode_pair<Element>(weight(i), weight(i + 1));
    }
  }

  INLINE float zero_of(int place, index_t group) const {
    return HAS_ZEROS ? element_in<uint8>(groups[HAS_ZEROS][place][threadIdx.x], group) : kUsualZero;
  }
};

#else

INLINE const void* chunk_address(const Arguments& arguments, index_t column, int chunk) {
  return arguments.weights + (column * kDepth + chunk * kChunkDepth);
}

struct Stage {
  Pack<Weight, kChunkDepth> weights[kBatch][kThreads];

  INLINE void load(const Arguments& arguments, int place, index_t column, int chunk) {
    copy_chunk(shared_address(&weights[place][threadIdx.x]),
               chunk_address(arguments, column, chunk), true);
  }

  INLINE float multiply(const Piece (&inputs)[kPieces], int place, index_t, int) const {
    const auto own = weights[place][threadIdx.x];
    float sum = 0;
    UNROLL for (int i = 0; i < kChunkDepth; ++i) {
      sum = fmaf(own[i], inputs[i / kPieceDepth][i % kPieceDepth], sum);
    }
    return sum;
  }

#if !IS_NARROWED
  INLINE void expand(Piece (&pieces)[kPieces], int place, index_t, int) const {
    pieces[0] = weights[place][threadIdx.x];
  }
#endif
};

#endif
