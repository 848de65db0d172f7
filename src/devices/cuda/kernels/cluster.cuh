#pragma once

// The barrier and the distributed shared memory of a cluster of blocks.

INLINE void arrive_in_cluster() {
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
}

INLINE void await_cluster() {
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

INLINE void synchronize_cluster() {
  arrive_in_cluster();
  await_cluster();
}

/// The same place as `address` in the shared memory of one of the cluster's blocks.
INLINE uint32 address_in_block(uint32 address, uint32 block) {
  uint32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(block));
  return remote;
}
