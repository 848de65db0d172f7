#pragma once

#include <cuda.h>

#include <cstddef>
#include <memory>

#include "fusion/schedule.h"

namespace envoi::cuda {

/// A matmul or convolution that one of NVIDIA's libraries runs, with its algorithm chosen.
class LibraryCall {
 public:
  struct Pointers {
    const void* left;
    const void* right;
    void* result;
    void* workspace;
  };

  virtual ~LibraryCall() = default;

  [[nodiscard]] virtual std::size_t workspace_bytes() const = 0;
  virtual void enqueue(const Pointers& pointers, CUstream stream) const = 0;
};

/// Each loads its library when it is first called. Neither uses TF32, nor sums in a half type.
/// cuDNN's step is in float32. cuBLASLt's may have a float32 result of half operands.
std::unique_ptr<LibraryCall> make_cublas_call(const fusion::Step& step);
std::unique_ptr<LibraryCall> make_cudnn_call(const fusion::Step& step);

/// The scratch memory that any algorithm may ask for.
inline constexpr std::size_t kMaxLibraryWorkspace = 16 << 20;

}  // namespace envoi::cuda
