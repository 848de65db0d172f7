#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "fusion/kernel.h"

namespace envoi::cuda {

/// The size of the zeroed memory that Address::Kind::Counters names.
inline constexpr std::size_t kCounterBytes = 1 << 14;

/// One of a kernel's 64-bit arguments, most of which are pointers.
struct Address {
  enum class Kind : std::uint8_t {
    Buffer,
    Workspace,   ///< Scratch memory that holds nothing from one step to the next.
    Counters,    ///< Zeros, which a kernel must leave as zeros.
    Faults,      ///< An int for each of the schedule's messages.
    Failed,      ///< An int on the GPU that is 0 unless one of this call's checks has failed.
    Size,        ///< No pointer, but the number `offset`.
    Reciprocal,  ///< No pointer, but the multiplier and the shift that divide by `offset`.
  };

  Kind kind = Kind::Buffer;
  fusion::BufferId buffer = -1;
  /// In bytes.
  ir::Size offset = 0;
};

/// Tells TMA how to fetch tiles. Lists have the innermost axis first.
struct TensorMap {
  /// Which of the kernel's arguments points to the tensor.
  std::size_t argument = 0;
  ir::Shape dims;
  /// In bytes, without that of the innermost axis.
  ir::Shape strides;
  std::vector<std::uint32_t> box;
  std::vector<std::uint32_t> steps;
  /// If these are set, the box is (channels, pixels) of a convolution's windows, whose first
  /// corners range over the spatial axes moved by so much at their lower and upper ends.
  ir::Shape lower = {};
  ir::Shape upper = {};
  /// 1, 2 or 4.
  std::size_t element_bytes = 2;
};

/// A kernel and how to run it. Literal sizes are in the source; symbolic ones and addresses are
/// arguments.
struct Launch {
  std::string name;
  std::string source;
  std::vector<Address> arguments;
  std::vector<TensorMap> maps;
  /// A call for whose sizes this is 0 skips the kernel.
  ir::Size blocks = 1;
  int threads = 1;
  std::int64_t shared_bytes = 0;
  ir::Size workspace_bytes = 0;
  /// What sets it apart from other kernels for the same step.
  std::string variant;
  /// Whether a large L1 cache matters more to it than starting beside the kernel before it.
  bool prefers_l1 = false;
  /// Where a step has kernels for different sizes, a call takes the one that costs least. It is
  /// infinite for sizes that the kernel cannot take, though never for a step's first kernel.
  std::function<double(const ir::Bindings&)> cost = nullptr;
};

/// Launches that do the same thing, the most promising first.
using Choices = std::vector<Launch>;

}  // namespace envoi::cuda
