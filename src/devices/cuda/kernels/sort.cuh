// One pass of a merge sort. The first sorts runs of kFirstRun elements in shared memory, and every
// later one merges pairs of runs of kHalf. The passes alternate between the
// halves of the workspace, and the last gives the places from kStart on to the body. Only the first
// kKept entries of a run are written, which makes a top-k of the sort.

struct alignas(2 * sizeof(Word)) Entry {
  Word position;
  Word key;

  INLINE bool operator<(const Entry& other) const {
    if constexpr (sizeof(Word) == 4) {
      return (uint64(key) << 32 | position) < (uint64(other.key) << 32 | other.position);
    } else {
      return key < other.key || (key == other.key && position < other.position);
    }
  }
};

constexpr Word kLastKey = ~Word(0);

/// An unsigned number that orders as the value should.
template <class T>
INLINE Word key_of(T value) {
  constexpr Word kSign = Word(1) << (8 * sizeof(Word) - 1);
  Word key;
  if constexpr (kIsFloat<T>) {
    const Word bits = value == 0 ? 0 : encode<Choose<sizeof(Word) == 4, float, double>>(value);
    key = value != value ? kLastKey : (bits & kSign) != 0 ? ~bits : bits | kSign;
  } else if constexpr (kSame<T, uint64> || kSame<T, uint32>) {
    key = value;
  } else {
    key = Word(int64(value)) ^ kSign;
  }
  return kDescending ? ~key : key;
}

INLINE Entry* entries_of(const Arguments& arguments, int pass, index_t row) {
  return reinterpret_cast<Entry*>(arguments.workspace) + (int64(pass % 2) * kRows + row) * kColumns;
}

INLINE void put(const Arguments& arguments, index_t row, index_t column, const Entry& entry) {
  if (kColumns <= (kFirstRun > 0 ? kFirstRun : 2 * kHalf)) {
    const int64 positions[1] = {int64(entry.position)};
    if (column >= kStart) {
      evaluate<Body>(arguments, row, column - kStart, positions);
    }
  } else {
    entries_of(arguments, kPass, row)[column] = entry;
  }
}

INLINE void sort_run(const Arguments& arguments) {
  constexpr int kSize = kFirstRun > 0 ? kFirstRun : 1;
  const count_t runs = divide_up(kColumns, kSize);
  __shared__ Entry entries[kSize];
  const index_t row = blockIdx.x / runs;
  const index_t first = blockIdx.x % runs * kSize;

  for (int i = threadIdx.x; i < kSize; i += kThreads) {
    Number value[1];
    evaluate<Prologue>(arguments, row, lesser<index_t>(first + i, kColumns - 1), value);
    entries[i] = {Word(first + i), first + i < kColumns ? key_of(value[0]) : kLastKey};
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
  for (int i = threadIdx.x; i < kSize && i < kKept && first + i < kColumns; i += kThreads) {
    put(arguments, row, first + i, entries[i]);
  }
}

/// Each entry moves past those of the other run that come before it.
INLINE void merge_runs(const Arguments& arguments) {
  const int64 each_half = lesser<int64>(kHalf, kKept);
  const int64 each_row = divide_up(kColumns, kHalf) * each_half;
  const int64 item = int64(blockIdx.x) * kThreads + threadIdx.x;
  const index_t row = item / each_row;
  const int64 half = item % each_row / each_half;
  const int64 offset = item % each_half;
  if (row >= kRows || half * kHalf + offset >= kColumns) {
    return;
  }
  const Entry* entries = entries_of(arguments, kPass + 1, row);
  const Entry entry = entries[half * kHalf + offset];

  const int64 other = lesser<int64>((half ^ 1) * kHalf, kColumns);
  int64 low = other;
  int64 high = lesser<int64>(other + each_half, kColumns);
  while (low < high) {
    const int64 middle = (low + high) / 2;
    if (entries[middle] < entry) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  if (const int64 place = offset + (low - other); place < kKept) {
    put(arguments, row, half / 2 * 2 * kHalf + place, entry);
  }
}

INLINE void run(const Arguments& arguments) {
  await_inputs();
  if constexpr (kFirstRun > 0) {
    sort_run(arguments);
  } else {
    merge_runs(arguments);
  }
}
