// One pass of a merge sort, which leaves sorted runs of kRun elements. The first pass sorts each
// run in shared memory, and every later one merges pairs of runs. The passes alternate between the
// halves of the workspace, and the last gives the positions to the body.

struct alignas(16) Entry {
  uint64 key;
  int64 position;

  INLINE bool operator<(const Entry& other) const {
    return key < other.key || (key == other.key && position < other.position);
  }
};

/// An unsigned number that orders as the value should.
template <class T>
INLINE uint64 key_of(T value) {
  constexpr uint64 kSign = 1ULL << 63;
  uint64 key;
  if constexpr (kIsFloat<T>) {
    const uint64 bits = value == 0 ? 0 : encode<double>(value);
    key = value != value ? ~0ULL : (bits & kSign) != 0 ? ~bits : bits | kSign;
  } else if constexpr (kSame<T, uint64>) {
    key = value;
  } else {
    key = uint64(int64(value)) ^ kSign;
  }
  return kDescending ? ~key : key;
}

INLINE Entry* entries_of(const Arguments& arguments, int pass, index_t row) {
  return reinterpret_cast<Entry*>(arguments.workspace) + (int64(pass % 2) * kRows + row) * kColumns;
}

INLINE void put(const Arguments& arguments, index_t row, index_t column, const Entry& entry) {
  if constexpr (kIsLastPass) {
    const int64 positions[1] = {entry.position};
    evaluate<Body>(arguments, row, column, positions);
  } else {
    entries_of(arguments, kPass, row)[column] = entry;
  }
}

INLINE void sort_run(const Arguments& arguments) {
  constexpr int kSize = kPass == 0 ? kRun : 1;
  const count_t runs = divide_up(kColumns, kSize);
  __shared__ Entry entries[kSize];
  const index_t row = blockIdx.x / runs;
  const index_t first = blockIdx.x % runs * kSize;

  for (int i = threadIdx.x; i < kSize; i += kThreads) {
    Number value[1];
    evaluate<Prologue>(arguments, row, lesser<index_t>(first + i, kColumns - 1), value);
    entries[i] = {first + i < kColumns ? key_of(value[0]) : ~0ULL, first + i};
  }
  __syncthreads();
  // A bitonic network.
  NO_UNROLL for (int span = 2; span <= kSize; span *= 2) {
    NO_UNROLL for (int distance = span / 2; distance > 0; distance /= 2) {
      for (int pair = threadIdx.x; pair < kSize / 2; pair += kThreads) {
        const int low = 2 * pair - (pair & (distance - 1));
        const Entry a = entries[low];
        const Entry b = entries[low + distance];
        if ((b < a) == ((low & span) == 0)) {
          entries[low] = b;
          entries[low + distance] = a;
        }
      }
      __syncthreads();
    }
  }
  for (int i = threadIdx.x; i < kSize && first + i < kColumns; i += kThreads) {
    put(arguments, row, first + i, entries[i]);
  }
}

/// Each entry moves past those of the other run that come before it.
INLINE void merge_runs(const Arguments& arguments) {
  constexpr int64 kHalf = (kRun + 1) / 2;
  const int64 item = int64(blockIdx.x) * kThreads + threadIdx.x;
  if (item >= int64(kRows) * kColumns) {
    return;
  }
  const index_t row = item / kColumns;
  const int64 column = item % kColumns;
  const Entry* entries = entries_of(arguments, kPass + 1, row);
  const Entry entry = entries[column];

  const int64 other = lesser<int64>((column / kHalf ^ 1) * kHalf, kColumns);
  int64 low = other;
  int64 high = lesser<int64>(other + kHalf, kColumns);
  while (low < high) {
    const int64 middle = (low + high) / 2;
    if (entries[middle] < entry) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  put(arguments, row, column / kRun * kRun + column % kHalf + (low - other), entry);
}

INLINE void run(const Arguments& arguments) {
  await_inputs();
  if constexpr (kPass == 0) {
    sort_run(arguments);
  } else {
    merge_runs(arguments);
  }
}
