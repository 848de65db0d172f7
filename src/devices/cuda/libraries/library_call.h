#pragma once

#include <cuda.h>

#include <cstddef>
#include <memory>

#include "fusion/schedule.h"

namespace envoi::cuda {

/// A matmul, convolution or Fourier transform that one of NVIDIA's libraries runs, with its
/// algorithm chosen.
class LibraryCall {
 public:
  struct Pointers {
    const void* left;
    /// The same as `left` where there is one operand.
    const void* right;
    void* result;
    void* workspace;
  };

  virtual ~LibraryCall() = default;

  [[nodiscard]] virtual std::size_t workspace_bytes() const = 0;
  virtual void enqueue(const Pointers& pointers, CUstream stream) const = 0;
};

/// Each loads its library when it is first called. None uses TF32, or sums in a half type.
/// cuDNN's step is in float32. cuBLASLt's may have a float32 result of half operands.
std::unique_ptr<LibraryCall> make_cublas_call(const bound::Step& step);
std::unique_ptr<LibraryCall> make_cudnn_call(const bound::Step& step);
/// A RealInverse overwrites its operand.
std::unique_ptr<LibraryCall> make_cufft_call(const bound::Step& step);

/// Every buffer starts at a multiple of this, even one of the caller's.
inline constexpr std::size_t kOperandAlignment = 16;

/// The scratch memory that a matmul or convolution may ask for.
inline constexpr std::size_t kMaxLibraryWorkspace = 16 << 20;

}  // namespace envoi::cuda
