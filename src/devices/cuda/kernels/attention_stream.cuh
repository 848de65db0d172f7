// A persistent kernel for an Attention on Hopper. Each block stays on its multiprocessor and takes
// one tile of queries after another, and scores a tile's first keys while it weighs the last values
// of the tile before. Keys are taken from the last to the first. See attention_consumer.cuh.
//
// TMA gives zeros beyond the end of a head or a sequence.

#include "attention_consumer.cuh"

struct Maps {
  TensorMap queries;
  TensorMap keys;
  TensorMap values;
};

/// A tile of queries. The producer hands it to the consumers with the queries themselves.
struct alignas(16) Work {
  int batch;
  int head;
  int first_query;
  /// How many tiles of keys it sees. 0 means that the block has finished.
  int steps;
};

INLINE Work& work_in(const QuerySlot& slot) {
  return reinterpret_cast<Work*>(shared_memory + kConsumerBytes)[slot.index];
}

/// What a mask that is the same for all queries adds to the scores of a tile's keys.
struct alignas(8) TileBiases {
  float biases[kTileKeys];
  bool are_zeros;
};

INLINE TileBiases& biases_in(const KeySlot& slot) {
  uint8* start = shared_memory + kConsumerBytes + kQueryStages * sizeof(Work);
  return reinterpret_cast<TileBiases*>(start)[slot.index];
}

#if MASKS_KEYS || MASKS_PAIRS
INLINE const MaskEntry* mask_row(const Arguments& arguments, const Work& work, index_t query) {
  return arguments.mask +
         (work.batch * index_t(MaskPitch::batch(arguments)) +
          work.head * index_t(MaskPitch::head(arguments)) + query * MaskPitch::query(arguments));
}

INLINE float bias_of(Value<MaskEntry> entry) {
  if constexpr (kSame<MaskEntry, bool>) {
    return entry ? 0 : negative_infinity();
  } else {
    return entry;
  }
}

INLINE float biased(float product, float bias) {
  return kScoresAreScaled ? fmaf(product, float(kScale), bias) : product + bias;
}
#endif

/// A lane's share of the biases of a tile of keys.
struct KeyBiases {
#if MASKS_KEYS
  static constexpr int kCount = divide_up(kTileKeys, 32);
  float own[kCount];

  INLINE KeyBiases(const Arguments& arguments, const Work& work, int tile) {
    const MaskEntry* row = mask_row(arguments, work, 0);
    UNROLL for (int i = 0; i < kCount; ++i) {
      const int place = i * 32 + threadIdx.x % 32;
      const index_t key = tile * kTileKeys + place;
      const auto entry = load(row + lesser<index_t>(key, kKeys - 1) * MaskPitch::key(arguments));
      own[i] = place < kTileKeys && key < kKeys ? bias_of(entry) : negative_infinity();
    }
  }

  INLINE bool hide_all() const {
    bool hidden = true;
    UNROLL for (const float bias : own) {
      hidden &= bias == negative_infinity();
    }
    return __all_sync(kWholeWarp, hidden);
  }

  INLINE void put(const KeySlot& slot) const {
    bool are_zeros = true;
    UNROLL for (int i = 0; i < kCount; ++i) {
      const int place = i * 32 + threadIdx.x % 32;
      if (place < kTileKeys) {
        biases_in(slot).biases[place] = own[i];
        are_zeros &= own[i] == 0;
      }
    }
    are_zeros = __all_sync(kWholeWarp, are_zeros);
    if (threadIdx.x % 32 == 0) {
      biases_in(slot).are_zeros = are_zeros;
    }
    arrive(slot.full());
  }
#else
  INLINE KeyBiases(const Arguments&, const Work&, int) {}
  INLINE bool hide_all() const { return false; }
  INLINE void put(const KeySlot&) const {}
#endif
};

/// The later queries of a causal attention take longer, so they start first, within a section of
/// heads whose keys and values fit in the L2 cache. A section that is not whole comes first.
INLINE Work find_work(const Arguments& arguments, uint32 number) {
  const uint32 from_end = kTiles - 1 - number;
  const uint32 section_tiles = kSectionHeads * kQueryTiles;
  const uint32 first_head = from_end / section_tiles * kSectionHeads;
  const uint32 heads = kCausal ? lesser<uint32>(kSectionHeads, kAllHeads - first_head) : 1;
  const uint32 head = first_head + from_end % section_tiles % heads;
  // The tile that is not whole is the one that sees the fewest keys, and starts before query 0.
  const int shift = kCausal ? kQueryTiles * kTileQueries - kQueries : 0;
  const int first_query = int(from_end % section_tiles / heads) * kTileQueries - shift;
  const uint32 seen = kCausal ? lesser<int>(first_query + kTileQueries, kKeys) : kKeys;
  return {int(head / uint32(kHeads)), int(head % uint32(kHeads)), first_query,
          int((seen + kTileKeys - 1) / kTileKeys)};
}

/// Tiles that differ in length go to whichever block is free. Each tile draws one number, so the
/// counter ends at zero again.
INLINE uint32 next_number(const Arguments& arguments, uint32 number) {
  if constexpr (kCausal) {
    number = threadIdx.x % 32 == 0 ? atomicInc(arguments.counters, kTiles - 1) : 0;
    number = __shfl_sync(kWholeWarp, number, 0);
  }
  return number + gridDim.x;
}

/// `Steps` has 0 for an axis along which the operand is broadcast, and else 1.
template <class Steps, class AnySlot>
INLINE void fill(const AnySlot& slot, const TensorMap& map, int batch, int head, int row) {
  if (threadIdx.x % 32 == 0) {
    expect_bytes(slot.full(), AnySlot::kTileBytes);
    UNROLL for (int part = 0; part < AnySlot::kParts; ++part) {
      asm volatile(COPY_TENSOR("4d.shared::cluster.global") "{%3, %4, %5, %6}], [%2];" ::"r"(
                       slot.buffer() + part * AnySlot::kPartBytes),
                   "l"(&map), "r"(slot.full()), "r"(part * 64), "r"(row), "r"(head * Steps::kHead),
                   "r"(batch * Steps::kBatch)
                   : "memory");
    }
  }
  __syncwarp();
}

/// One warp. The keys are a step ahead of the values, as they are used.
struct Producer {
  const Arguments& arguments;
  const Maps& maps;
  uint32 position = 0;
  uint32 round = 0;
  /// Of the latest keys.
  int batch;
  int key_head;
  int first_key;

  INLINE void fill_values() const {
    const ValueSlot slot(position - 1);
    slot.await_free();
    fill<ValueSteps>(slot, maps.values, batch, key_head, first_key);
  }

  INLINE void step(const Work& work, int tile, const KeyBiases& biases) {
    const KeySlot slot(position);
    const int own_head = uint32(work.head) / uint32(kHeadsPerGroup);
    slot.await_free();
    biases.put(slot);
    fill<KeySteps>(slot, maps.keys, work.batch, own_head, tile * kTileKeys);
    if (position > 0) {
      fill_values();
    }
    ++position;
    batch = work.batch;
    key_head = own_head;
    first_key = tile * kTileKeys;
  }

  INLINE QuerySlot hand_over(const Work& work) {
    const QuerySlot slot(round++);
    slot.await_free();
    if (threadIdx.x % 32 == 0) {
      work_in(slot) = work;
    }
    return slot;
  }

  INLINE void run() {
    NO_UNROLL for (uint32 number = blockIdx.x; number < kTiles;
                   number = next_number(arguments, number)) {
      Work work = find_work(arguments, number);
      KeyBiases biases(arguments, work, work.steps - 1);
      // Padding at the end of a sequence is left out.
      NO_UNROLL while (work.steps > 1 && biases.hide_all()) {
        biases = KeyBiases(arguments, work, --work.steps - 1);
      }
      step(work, work.steps - 1, biases);
      fill<QuerySteps>(hand_over(work), maps.queries, work.batch, work.head, work.first_query);
      NO_UNROLL for (int tile = work.steps - 2; tile >= 0; --tile) {
        step(work, tile, KeyBiases(arguments, work, tile));
      }
    }
    fill_values();
    release(hand_over({}).full());
  }
};

/// Transposes the 4 x 4 words of four neighbouring lanes.
INLINE void transpose_in_team(uint32 (&words)[4]) {
  UNROLL for (int distance = 1; distance < 4; distance *= 2) {
    const bool is_upper = threadIdx.x & distance;
    UNROLL for (int pair = 0; pair < 2; ++pair) {
      uint32& low = words[pair * (3 - distance)];
      uint32& high = words[pair * (3 - distance) + distance];
      const uint32 taken = __shfl_xor_sync(kWholeWarp, is_upper ? low : high, distance);
      low = is_upper ? taken : low;
      high = is_upper ? high : taken;
    }
  }
}

/// A lane's entries of a mask that differs between queries. They load while the keys are scored.
struct PairBiases {
#if MASKS_PAIRS
  Pack<MaskEntry, kMaskWidth> packs[2][kTileKeys / 4 / kMaskWidth] = {};

  INLINE PairBiases(const Arguments& arguments, const Consumer& consumer, const Work& work,
                    int tile) {
    const index_t first_key = tile * kTileKeys + Consumer::first_column();
    UNROLL for (int half = 0; half < 2; ++half) {
      const index_t query = lesser<count_t>(work.first_query + consumer.row(half), kQueries - 1);
      const MaskEntry* row =
          mask_row(arguments, work, query) + first_key * MaskPitch::key(arguments);
      UNROLL for (int i = 0; i < kTileKeys / 4; i += kMaskWidth) {
        if (!kHasRaggedKeys || Consumer::column(i) < kKeys - first_key) {
          packs[half][i / kMaskWidth] =
              load_pack<kMaskWidth>(row + Consumer::column(i) * index_t(MaskPitch::key(arguments)));
        }
      }
    }
  }

  INLINE void add_to(Consumer& consumer) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int i = 0; i < kTileKeys / 4; ++i) {
        float& score = consumer.scores[Consumer::place(half, i)];
        score = biased(score, bias_of(packs[half][i / kMaskWidth][i % kMaskWidth]));
      }
    }
  }
#else
  INLINE PairBiases(const Arguments&, const Consumer&, const Work&, int) {}
  INLINE void add_to(Consumer&) const {}
#endif
};

struct DenseConsumer : Consumer {
  const Arguments& arguments;
  uint32 round = 0;
  Work work;

  INLINE DenseConsumer(const Arguments& arguments, int group)
      : Consumer(group), arguments(arguments) {}

  INLINE void await_work() {
    const QuerySlot slot(round);
    slot.await_full();
    // The lane that will free the slot is the one that reads it.
    Work own = {};
    if (threadIdx.x % 32 == 0) {
      own = work_in(slot);
    }
    const auto of_first = [](int number) { return __shfl_sync(kWholeWarp, number, 0); };
    work = {of_first(own.batch), of_first(own.head), of_first(own.first_query),
            of_first(own.steps)};
  }

  INLINE void add_key_biases(const KeySlot& keys) {
#if MASKS_KEYS
    const TileBiases& tile = biases_in(keys);
    if (kScoresAreScaled || !__all_sync(kWholeWarp, tile.are_zeros)) {
      UNROLL for (int i = 0; i < kTileKeys / 4; i += 2) {
        const Pack<float, 2> pair = load_pack<2>(tile.biases + column(i) + first_column());
        UNROLL for (int j = 0; j < 4; ++j) {
          scores[i * 2 + j] = biased(scores[i * 2 + j], pair[j % 2]);
        }
      }
    }
#endif
  }

  /// Only the last tile of keys can reach beyond them.
  template <bool kIsLast>
  INLINE void hide_unseen(int tile) {
    const int start = tile * kTileKeys;
    const bool is_ragged = kIsLast && kHasRaggedKeys && !MASKS_KEYS && start + kTileKeys > kKeys;
    const bool has_future = kCausal && start + kTileKeys > work.first_query + group * 64 + 1;
    if (is_ragged || has_future) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int last = kCausal ? lesser<int>(work.first_query + row(half), kKeys - 1) : kKeys - 1;
        hide_outside<false>(half, 0, last - start);
      }
    }
  }

  /// Gives what `begin` and `advance` call once a tile is scored.
  template <bool kIsLast>
  INLINE auto masking(int tile) {
    return [this, tile, biases = PairBiases(arguments, *this, work, tile)](const KeySlot& keys) {
      release(QuerySlot(round).free(), tile == 0);
      biases.add_to(*this);
      add_key_biases(keys);
      hide_unseen<kIsLast>(tile);
    };
  }

  /// Four lanes exchange their results, so that each runs the body on a chunk of 8.
  INLINE void store(const Work& done, const float (&own_totals)[2]) const {
    constexpr int kChunks = kValueSize / 8;
    const float factors[2] = {normalizer(sum_team<4>(own_totals[0])),
                              normalizer(sum_team<4>(own_totals[1]))};
    UNROLL for (int first = 0; first < 2 * kChunks; first += 4) {
      Pack<Element, 8> results = {};
      UNROLL for (int item = first; item < lesser(first + 4, 2 * kChunks); ++item) {
        const int half = item / kChunks;
        const float* pair = sums + place(half, item % kChunks * 2);
        results.words[item - first] =
            encode_pair<Element>(pair[0] * factors[half], pair[1] * factors[half]);
      }
      transpose_in_team(results.words);

      const int item = first + threadIdx.x % 4;
      const int half = item >= kChunks;
      const index_t query = done.first_query + row(half);
      const index_t chunk = index_t(done.head) * kChunks + item - half * kChunks;
      if (item < 2 * kChunks && count_t(query) < count_t(kQueries)) {
        UNROLL for (int start = 0; start < 8; start += kWidth) {
          float values[kWidth];
          UNROLL for (int lane = 0; lane < kWidth; ++lane) {
            values[lane] = results[start + lane];
          }
          evaluate<Body>(arguments, done.batch * index_t(kQueries) + query,
                         chunk * (8 / kWidth) + start / kWidth, values);
        }
      }
    }
  }

  INLINE void run() {
    await_work();
    begin(QuerySlot(round), masking<true>(work.steps - 1));
    NO_UNROLL while (true) {
      if constexpr (kHasSeveralSteps) {
        NO_UNROLL for (int tile = work.steps - 2; tile >= 0; --tile) {
          advance(QuerySlot(round), masking<false>(tile));
          rescale();
        }
      }
      const Work done = work;
      const float done_totals[2] = {totals[0], totals[1]};
      if constexpr (kHasSeveralRounds) {
        ++round;
        await_work();
      }
      if (!kHasSeveralRounds || work.steps == 0) {
        end();
        store(done, done_totals);
        return;
      }
      clear_softmax();
      advance(QuerySlot(round), masking<true>(work.steps - 1));
      store(done, done_totals);
      // The compiler then knows that the warp agrees again, and keeps the loop's counters uniform.
      __syncwarp();
      clear_sums();
    }
  }
};

INLINE void run(const Arguments& arguments, const Maps& maps) {
  if (threadIdx.x == kConsumers * 128) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.keys));
    asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.queries));
    asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.values));
  }
  start_rings();
  await_inputs();
  specialize([&] { Producer{arguments, maps}.run(); },
             [&](int group) { DenseConsumer(arguments, group).run(); });
}
