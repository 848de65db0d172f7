#pragma once

// The inner loop of paged_decode.cuh on the tensor cores. The keys are the 16 rows of each product
// and the heads its 8 columns, which halves the sums that a lane holds. The order of the depth and
// of the result's columns is free, so every lane loads whole chunks.

#include "tensor_core.cuh"

/// So many tiles of 16 keys are loaded together.
constexpr int kTiles = kKeySize + kValueSize <= 128 ? 2 : 1;
constexpr int kStepKeys = kWarps * kTiles * 16;
/// A key's chunks go to 4 lanes in turn, and a value's to 8.
constexpr int kKeyRounds = divide_up(kKeySize, 32);
constexpr int kValueRounds = divide_up(kValueSize, 64);

/// Lane 4 g + t has the keys g and g + 8, and the values 2 t, 2 t + 1, and those 8 further on.
struct KeyTile {
  RowChunk<Stored> keys[2][kKeyRounds];
  RowChunk<Stored> values[4][kValueRounds];

  INLINE void load(const Arguments& arguments, const Work& work, index_t first) {
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    const index_t first_row = first < work.limit ? work.span.row_of(work.group, first) : 0;
    UNROLL for (int i = 0; i < 2; ++i) {
      const int key = g + i * 8;
      UNROLL for (int round = 0; round < kKeyRounds; ++round) {
        if (work.has(first + key) && (round * 4 + t) * 8 < kKeySize) {
          keys[i][round] = {key_at(arguments, first_row + key), round * 4 + t};
        }
      }
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      const int key = 2 * t + i % 2 + i / 2 * 8;
      UNROLL for (int round = 0; round < kValueRounds; ++round) {
        if (work.has(first + key) && (round * 8 + g) * 8 < kValueSize) {
          values[i][round] = {value_at(arguments, first_row + key), round * 8 + g};
        }
      }
    }
  }

  INLINE void score(float (&products)[4], const RowChunk<Element> (&query)[kKeyRounds]) const {
    UNROLL for (int round = 0; round < kKeyRounds; ++round) {
      UNROLL for (int i = 0; i < 4; i += 2) {
        const uint32 left[4] = {keys[0][round].pair(i), keys[1][round].pair(i),
                                keys[0][round].pair(i + 1), keys[1][round].pair(i + 1)};
        multiply_add(products, left, query[round].pair(i), query[round].pair(i + 1));
      }
    }
  }

  /// Product i of a round has the elements 2 i and 2 i + 1 of each chunk as its rows g and g + 8.
  INLINE void mix(float (&sums)[kValueRounds][4][4], const float (&weights)[4]) const {
    const uint32 low = transpose_matrix(encode_pair<Element>(weights[0], weights[1]));
    const uint32 high = transpose_matrix(encode_pair<Element>(weights[2], weights[3]));
    UNROLL for (int round = 0; round < kValueRounds; ++round) {
      UNROLL for (int i = 0; i < 4; ++i) {
        uint32 left[4];
        UNROLL for (int part = 0; part < 4; ++part) {
          left[part] =
              __byte_perm(values[part / 2 * 2][round].pair(i),
                          values[part / 2 * 2 + 1][round].pair(i), part % 2 == 0 ? 0x5410 : 0x7632);
        }
        multiply_add(sums[round][i], left, low, high);
      }
    }
  }
};

INLINE void attend(const Arguments& arguments, const Work& work, OfWarps& of_warps) {
  const int g = threadIdx.x % 32 / 4;
  const int t = threadIdx.x % 4;
  const int warp = threadIdx.x / 32;
  RowChunk<Element> query[kKeyRounds];
  UNROLL for (int round = 0; round < kKeyRounds; ++round) {
    if (g < work.heads && (round * 4 + t) * 8 < kKeySize) {
      query[round] = {query_at(arguments, work.token, work.first_head + g), round * 4 + t};
    }
  }

  // In every four sums, the even ones are of head 2 t and the odd ones of the next.
  float peaks[2] = {negative_infinity(), negative_infinity()};
  float totals[2] = {};
  float sums[kValueRounds][4][4] = {};
  NO_UNROLL for (index_t first = work.first / 16 * 16 + warp * kTiles * 16; first < work.limit;
                 first += kStepKeys) {
    KeyTile tiles[kTiles];
    UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      tiles[tile].load(arguments, work, first + tile * 16);
    }
    // Prefetching further ahead than this was slower than not prefetching at all.
    prefetch_rows<kTiles * 16, 32>(arguments, work, first + kStepKeys);
    float scores[kTiles][4] = {};
    UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      tiles[tile].score(scores[tile], query);
      UNROLL for (int i = 0; i < 4; ++i) {
        const bool is_seen = work.has(first + tile * 16 + g + i / 2 * 8);
        scores[tile][i] = score_of(scores[tile][i], 0, !is_seen);
      }
    }
    UNROLL for (int head = 0; head < 2; ++head) {
      float peak = peaks[head];
      UNROLL for (auto& tile : scores) {
        peak = larger(peak, larger(tile[head], tile[head + 2]));
      }
      peak = combine_team<8, 4>(peak, larger);
      const float decay = weight_of(peaks[head], peak);
      peaks[head] = peak;
      totals[head] *= decay;
      UNROLL for (int i = head; i < 4; i += 2) {
        UNROLL for (auto& tile : scores) {
          tile[i] = weight_of(tile[i], peak);
          totals[head] += tile[i];
        }
        UNROLL for (int product = 0; product < kValueRounds * 4; ++product) {
          sums[product / 4][product % 4][i] *= decay;
        }
      }
    }
    UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      tiles[tile].mix(sums, scores[tile]);
    }
  }

  UNROLL for (int head = 0; head < 2; ++head) {
    Partial<8> own = {{}, peaks[head], sum_team<8, 4>(totals[head])};
    UNROLL for (int round = 0; round < kValueRounds; ++round) {
      UNROLL for (int i = 0; i < 8; ++i) {
        own.sums[i] = sums[round][i / 2][i % 2 * 2 + head];
      }
      if (2 * t + head < kTileHeads && (round * 8 + g) * 8 < kValueSize) {
        put(of_warps[2 * t + head][warp], (round * 8 + g) * 8, own);
      }
    }
  }
}
