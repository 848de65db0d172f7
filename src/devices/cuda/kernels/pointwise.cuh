// A body with no anchor. Each thread takes kItems of the kTotal groups, of which a row has kGroups.

INLINE void run(const Arguments& arguments) {
  const count_t total = kTotal;
  const count_t first = count_t(blockIdx.x) * (kThreads * kItems) + threadIdx.x;

  Body bodies[kItems];
  index_t rows[kItems];
  index_t groups[kItems];
  UNROLL for (int i = 0; i < kItems; ++i) {
    const count_t item = kRagged ? lesser(first + i * kThreads, total - 1) : first + i * kThreads;
    rows[i] = kOneRow ? 0 : item / kGroups;
    groups[i] = kOneRow ? item : item % kGroups;
    bodies[i].prefetch(arguments, rows[i], groups[i]);
  }
  await_inputs();
  UNROLL for (int i = 0; i < kItems; ++i) {
    bodies[i].fetch(arguments, rows[i], groups[i]);
  }
  UNROLL for (int i = 0; i < kItems; ++i) {
    if (!kRagged || first + i * kThreads < total) {
      const int no_anchor = 0;
      bodies[i].finish(arguments, rows[i], groups[i], no_anchor);
    }
  }
}
