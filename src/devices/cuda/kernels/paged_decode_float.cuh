#pragma once

// The inner loop of paged_decode.cuh in float32 arithmetic. A team of kTeam lanes takes a key, and
// each of them 8 of its elements.

constexpr int kTeams = kThreads / kTeam;
/// So many keys of a team are loaded together.
constexpr int kPasses = 2;
constexpr int kStepKeys = kPasses * kTeams;

INLINE void attend(const Arguments& arguments, const Work& work, OfWarps& of_warps) {
  const int chunk = threadIdx.x % kTeam;
  RowChunk<Element> queries[kTileHeads];
  Partial<8> own[kTileHeads];
  UNROLL for (int head = 0; head < kTileHeads; ++head) {
    own[head] = {{}, negative_infinity(), 0};
    if (head < work.heads && chunk * 8 < kKeySize) {
      queries[head] = {query_at(arguments, work.token, work.first_head + head), chunk};
    }
  }

  NO_UNROLL for (index_t first = work.first; first < work.limit; first += kStepKeys) {
    const auto key_of = [&](int pass) -> index_t {
      return first + pass * kTeams + threadIdx.x / kTeam;
    };
    RowChunk<Stored> keys[kPasses];
    RowChunk<Stored> values[kPasses];
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const bool exists = work.has(key_of(pass));
      const index_t row = exists ? work.span.row_of(work.group, key_of(pass)) : 0;
      if (exists && chunk * 8 < kKeySize) {
        keys[pass] = {key_at(arguments, row), chunk};
      }
      if (exists && chunk * 8 < kValueSize) {
        values[pass] = {value_at(arguments, row), chunk};
      }
    }
    UNROLL for (int head = 0; head < kTileHeads; ++head) {
      float scores[kPasses];
      float peak = own[head].peak;
      UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        float product = 0;
        UNROLL for (int i = 0; i < 8; ++i) {
          product = fmaf(queries[head][i], keys[pass][i], product);
        }
        scores[pass] = score_of(sum_team<kTeam>(product), 0, !work.has(key_of(pass)));
        peak = larger(peak, scores[pass]);
      }
      peak = combine_team<32 / kTeam, kTeam>(peak, larger);
      const float decay = weight_of(own[head].peak, peak);
      own[head].peak = peak;
      own[head].total *= decay;
      UNROLL for (float& sum : own[head].sums) {
        sum *= decay;
      }
      UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        const float weight = weight_of(scores[pass], peak);
        own[head].total += weight;
        UNROLL for (int i = 0; i < 8; ++i) {
          own[head].sums[i] = fmaf(weight, values[pass][i], own[head].sums[i]);
        }
      }
    }
  }

  UNROLL for (int head = 0; head < kTileHeads; ++head) {
    own[head].total = sum_team<32 / kTeam, kTeam>(own[head].total);
    UNROLL for (float& sum : own[head].sums) {
      sum = sum_team<32 / kTeam, kTeam>(sum);
    }
    if (const int first_column = threadIdx.x % 32 * 8; first_column < kValueSize) {
      put(of_warps[head][threadIdx.x / 32], first_column, own[head]);
    }
  }
}
