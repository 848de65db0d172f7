#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "fusion/kernel.h"

namespace envoi::cuda {

/// The size of the zeroed memory that Address::Kind::Counters names.
inline constexpr std::size_t kCounterBytes = 1 << 14;

/// What a pointer argument points to.
struct Address {
  enum class Kind : std::uint8_t {
    Buffer,
    Workspace,  ///< Scratch memory that holds nothing from one step to the next.
    Counters,   ///< Zeros, which a kernel must leave as zeros.
    Faults,     ///< An int for each of the schedule's messages.
    Failed,     ///< An int on the GPU that is 0 unless one of this call's checks has failed.
    Size,       ///< No pointer, but the number `offset`.
  };

  Kind kind = Kind::Buffer;
  fusion::BufferId buffer = -1;
  std::size_t offset = 0;
};

/// Tells Hopper's copy engine how to fetch tiles of a half type. Lists have the innermost axis
/// first.
struct TensorMap {
  /// Which of the kernel's arguments points to the tensor.
  std::size_t argument = 0;
  std::vector<std::uint64_t> dims;
  /// In bytes, without that of the innermost axis.
  std::vector<std::uint64_t> strides;
  std::vector<std::uint32_t> box;
  std::vector<std::uint32_t> steps;
  /// If these are set, the box is (channels, pixels) of a convolution's windows, whose first
  /// corners range over the spatial axes moved by so much at their lower and upper ends.
  std::vector<int> lower = {};
  std::vector<int> upper = {};
};

/// A kernel and how to run it. No address is in the source, and every size is unless
/// Gpu::any_size says otherwise.
struct Launch {
  std::string name;
  std::string source;
  std::vector<Address> arguments;
  std::vector<TensorMap> maps;
  std::int64_t blocks = 1;
  int threads = 1;
  std::int64_t shared_bytes = 0;
  std::size_t workspace_bytes = 0;
  /// What sets it apart from other kernels for the same step.
  std::string variant;
};

/// Launches that do the same thing, the most promising first.
using Choices = std::vector<Launch>;

}  // namespace envoi::cuda
