#pragma once

// Hopper's asynchronous units: mbarriers, TMA's descriptors, and wgmma on tiles whose rows of 128
// bytes are swizzled.

#include "shared_memory.cuh"

struct alignas(64) TensorMap {
  uint8 opaque[128];
};

#define COPY_TENSOR(kind) "cp.async.bulk.tensor." kind ".mbarrier::complete_tx::bytes [%0], [%1, "

INLINE void start_barrier(uint32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE void await_barrier(uint32 barrier, uint32 phase) {
  asm volatile(
      "{\n .reg .pred done;\n again:\n"
      " mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n @!done bra again;\n}" ::"r"(
          barrier),
      "r"(phase)
      : "memory");
}

/// Arrives, and has the barrier also wait for copies of so many bytes.
INLINE void expect_bytes(uint32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

INLINE void arrive(uint32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

/// Arrives once for the warp.
INLINE void release(uint32 barrier, bool is_due = true) {
  asm volatile(
      "{\n .reg .pred due;\n setp.ne.u32 due, %1, 0;\n"
      " @due mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(barrier),
      "r"(uint32(is_due && threadIdx.x % 32 == 0))
      : "memory");
}

/// A transposed tile of more than 64 columns lies in parts that are `part_bytes` apart.
INLINE uint64 describe_tile(uint32 address, uint32 part_bytes = 16) {
  constexpr uint64 kSwizzle128 = 1ULL << 62;
  constexpr uint64 kEightRowsApart = uint64(8 * 128 / 16) << 32;
  return kSwizzle128 | kEightRowsApart | part_bytes / 16 << 16 | (address & 0x3ffff) / 16;
}

/// Makes this thread's writes to a tile visible to the tensor cores.
INLINE void publish_tile() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

INLINE void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INLINE void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving uses of the registers across this point.
INLINE void pin(float& sum) {
  asm volatile("" : "+f"(sum)::"memory");
}

INLINE void pin(uint32& pair) {
  asm volatile("" : "+r"(pair)::"memory");
}

INLINE void pin(int32& sum) {
  asm volatile("" : "+r"(sum)::"memory");
}

template <class T, int kCount>
INLINE void pin(T (&all)[kCount]) {
  UNROLL for (int i = 0; i < kCount; ++i) {
    pin(all[i]);
  }
}
