#pragma once

// The blocks of a cluster, which can wait for each other and reach each other's shared memory.

INLINE void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
}

INLINE void await_cluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

/// The same place in the shared memory of the block of this rank, which must have started.
template <class T>
INLINE T* in_block(T* own, int rank) {
  T* other;
  asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(own), "r"(rank));
  return other;
}
