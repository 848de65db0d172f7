#pragma once

// Asynchronous copies to shared memory. A chunk is 16 bytes.

extern __shared__ __align__(1024) uint8 shared_memory[];

INLINE uint32 shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

/// Starts to copy a chunk to shared memory. Unless `valid`, it writes zeros and reads nothing.
INLINE void copy_chunk(uint32 target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 16 : 0)
               : "memory");
}

INLINE void store_chunk(uint32 target, uint4 chunk) {
  *reinterpret_cast<uint4*>(__cvta_shared_to_generic(target)) = chunk;
}

INLINE void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits until only the latest kPending commits of this thread are unfinished.
template <int kPending>
INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}
