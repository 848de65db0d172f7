// A linear recurrence, a token at a time. A block takes some columns of one head through a span. A
// team of kTeam lanes holds each column of the state in registers, and the operands of the next
// kChunkTokens arrive in shared memory while it works on those before.

#include "shared_memory.cuh"
#include "team.cuh"

constexpr int kBlockColumns = kThreads / kTeam;
constexpr uint32 kColumnBlocks = divide_up(kValueSize, kBlockColumns);
constexpr int kOwnRows = kPaddedSize / kTeam;
constexpr index_t kWidth = kHeads * kValueSize;

struct Work {
  index_t span = blockIdx.x / kColumnBlocks / uint32(kHeads);
  index_t head = blockIdx.x / kColumnBlocks % uint32(kHeads);
  index_t first_column = blockIdx.x % kColumnBlocks * kBlockColumns;
  index_t first_token = 0;
  index_t count;
  index_t slot = 0;
  bool has_state = true;

  INLINE explicit Work(const Arguments& arguments) : count(kTokens) {
#if IS_PAGED
    first_token = arguments.spans[span * 3];
    count = arguments.spans[span * 3 + 1];
    has_state = arguments.spans[span * 3 + 2] > 0;
    slot = arguments.slots[span];
#endif
  }

  /// Places beyond the last column stand for that one.
  INLINE index_t column(int place) const {
    return lesser<index_t>(first_column + place, kValueSize - 1);
  }
};

/// A lane's rows come in runs of 4, so that a team reads its keys without a bank conflict.
INLINE int row_of(int own) {
  return (own / 4 * kTeam + threadIdx.x % kTeam) * 4 + own % 4;
}

/// Unless `valid`, it writes a zero.
INLINE void copy_number(float& target, const float* source, bool valid = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(&target)),
               "l"(source), "r"(valid ? 4 : 0)
               : "memory");
}

struct alignas(16) Chunk {
  using Rows = float[kChunkTokens][kPaddedSize];

  Rows queries;
  Rows keys;
  float values[kChunkTokens][kBlockColumns];
  float decays[kDecayHasRows ? 1 : kChunkTokens][kDecayPitch3 == 0 ? 1 : kBlockColumns];
  float betas[kChunkTokens];

  static INLINE void load_rows(Rows& rows, const float* source, index_t pitch, int count) {
    constexpr int kRun = kIsInChunks ? 4 : 1;
    for (uint32 item = threadIdx.x * kRun; item < count * kPaddedSize; item += kThreads * kRun) {
      const int row = item % kPaddedSize;
      float& target = rows[item / kPaddedSize][row];
      const float* from = source + (item / kPaddedSize * pitch + (row < kKeySize ? row : 0));
      kIsInChunks ? copy_chunk(shared_address(&target), from, row < kKeySize)
                  : copy_number(target, from, row < kKeySize);
    }
  }

  INLINE void load(const Arguments& arguments, const Work& work, index_t done) {
    const int count = op::clip<index_t>(work.count - done, 0, kChunkTokens);
    const index_t first = work.first_token + done;
    const index_t group = work.head / kHeadsPerGroup;
    load_rows(queries, arguments.queries + (first * kQueryPitch0 + group * kQueryPitch1),
              kQueryPitch0, count);
    load_rows(keys, arguments.keys + (first * kKeyPitch0 + group * kKeyPitch1), kKeyPitch0, count);
    for (uint32 item = threadIdx.x; item < count * kBlockColumns; item += kThreads) {
      const int at = item / kBlockColumns;
      const int place = item % kBlockColumns;
      const index_t token = first + at;
      const index_t column = work.column(place);
      copy_number(values[at][place],
                  arguments.values +
                      (token * kValuePitch0 + work.head * kValuePitch1 + column * kValuePitch2));
      if (!kDecayHasRows && (kDecayPitch3 != 0 || place == 0)) {
        copy_number(decays[at][place],
                    arguments.decay +
                        (token * kDecayPitch0 + work.head * kDecayPitch2 + column * kDecayPitch3));
      }
      if (place == 0) {
        copy_number(betas[at], arguments.beta + (token * kBetaPitch0 + work.head * kBetaPitch1));
      }
    }
    commit_copies();
  }
};

/// The product of a column of the state with a query or a key.
INLINE float project(const float (&state)[kOwnRows], const float (&vector)[kOwnRows]) {
  float sums[4] = {};
  UNROLL for (int own = 0; own < kOwnRows; ++own) {
    sums[own % 4] = fmaf(state[own], vector[own], sums[own % 4]);
  }
  return sum_team<kTeam>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

INLINE void read_own_rows(float (&own_rows)[kOwnRows], const float* vector) {
  UNROLL for (int own = 0; own < kOwnRows; own += 4) {
    const Pack<float, 4> run = load_pack<4>(vector + row_of(own));
    UNROLL for (int i = 0; i < 4; ++i) {
      own_rows[own + i] = run[i];
    }
  }
}

INLINE bool has_row(int own) {
  return kPaddedSize == kKeySize || row_of(own) < kKeySize;
}

/// Takes in token `at` of the chunk, and gives the column's result.
INLINE float advance(const Arguments& arguments, const Work& work, const Chunk& chunk, int at,
                     index_t token, float (&state)[kOwnRows]) {
  const int place = threadIdx.x / kTeam;
  float keys[kOwnRows];
  float queries[kOwnRows];
  read_own_rows(keys, chunk.keys[at]);
  read_own_rows(queries, chunk.queries[at]);
  const float* decay = arguments.decay + (token * kDecayPitch0 + work.head * kDecayPitch2 +
                                          work.column(place) * kDecayPitch3);
  UNROLL for (int own = 0; own < kOwnRows; ++own) {
    if (has_row(own)) {
      state[own] *= kDecayHasRows ? decay[row_of(own) * kDecayPitch1]
                                  : chunk.decays[at][kDecayPitch3 == 0 ? 0 : place];
    }
  }
  const float recalled = kIsDelta ? project(state, keys) : 0;
  const float update = (chunk.values[at][place] - recalled) * chunk.betas[at];
  UNROLL for (int own = 0; own < kOwnRows; ++own) {
    state[own] = has_row(own) ? fmaf(update, keys[own], state[own]) : 0;
  }
  return project(state, queries);
}

INLINE void run(const Arguments& arguments) {
  __shared__ Chunk chunks[2];
  await_inputs();
  const Work work(arguments);
  const bool exists = work.first_column + threadIdx.x / kTeam < kValueSize;
  const index_t column = work.head * kValueSize + work.column(threadIdx.x / kTeam);
  chunks[0].load(arguments, work, 0);
  float state[kOwnRows] = {};
  UNROLL for (int own = 0; own < kOwnRows; ++own) {
    if (work.has_state && has_row(own)) {
      state[own] = arguments.states[(work.slot * kKeySize + row_of(own)) * kWidth + column];
    }
  }

  int turn = 0;
  NO_UNROLL for (index_t done = 0; done < work.count; done += kChunkTokens, turn ^= 1) {
    await_copies<0>();
    __syncthreads();
    chunks[turn ^ 1].load(arguments, work, done + kChunkTokens);
    const int count = lesser<index_t>(work.count - done, kChunkTokens);
#pragma unroll 4
    for (int at = 0; at < count; ++at) {
      const index_t token = work.first_token + done + at;
      const float result = advance(arguments, work, chunks[turn], at, token, state);
      if (exists && threadIdx.x % kTeam == 0) {
        arguments.results[token * kWidth + column] = result;
      }
    }
  }
  UNROLL for (int own = 0; own < kOwnRows; ++own) {
    if (exists && has_row(own)) {
      arguments.results[(kTokens + work.span * kKeySize + row_of(own)) * kWidth + column] =
          state[own];
    }
  }
}
