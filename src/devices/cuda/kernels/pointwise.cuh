// A body with no anchor. Each thread takes kItems of the kRows x kGroups groups.

INLINE void run(const Arguments& arguments) {
  constexpr count_t kTotal = count_t(kRows) * kGroups;
  constexpr bool kRagged = kTotal % (kThreads * kItems) != 0;
  const count_t first = count_t(blockIdx.x) * (kThreads * kItems) + threadIdx.x;

  Body bodies[kItems];
  count_t items[kItems];
  UNROLL for (int i = 0; i < kItems; ++i) {
    items[i] = kRagged ? lesser(first + i * kThreads, kTotal - 1) : first + i * kThreads;
    bodies[i].prefetch(arguments, items[i] / kGroups, items[i] % kGroups);
  }
  await_inputs();
  UNROLL for (int i = 0; i < kItems; ++i) {
    bodies[i].fetch(arguments, items[i] / kGroups, items[i] % kGroups);
  }
  UNROLL for (int i = 0; i < kItems; ++i) {
    if (!kRagged || first + i * kThreads < kTotal) {
      const int no_anchor = 0;
      bodies[i].finish(arguments, items[i] / kGroups, items[i] % kGroups, no_anchor);
    }
  }
}
