#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "devices/cuda/generate/launch.h"
#include "devices/cuda/system/driver.h"

namespace envoi::cuda {

/// Where a plan's memory is.
struct AddressBook {
  std::vector<CUdeviceptr> buffers;
  CUdeviceptr workspace = 0;
  CUdeviceptr counters = 0;
  CUdeviceptr faults = 0;
  CUdeviceptr failed = 0;
};

/// Machine code that is loaded on the GPU.
class Module {
 public:
  Module(const std::string& binary, const Launch& launch);

  [[nodiscard]] CUfunction function() const { return function_; }

 private:
  Owned<CUmodule, &DriverApi::cuModuleUnload> module_;
  CUfunction function_ = nullptr;
};

using ModulePtr = std::shared_ptr<const Module>;

/// A loaded kernel with its arguments, at one set of sizes. The module and the launch outlive it.
class KernelCall {
 public:
  /// Throws UnsupportedError if CUDA cannot launch so many blocks.
  KernelCall(const Module& module, const Launch& launch, const ir::Bindings& bindings);
  KernelCall(KernelCall&&) noexcept = default;
  KernelCall& operator=(KernelCall&&) noexcept = default;
  ~KernelCall() = default;

  /// Looks the pointers up again, and tells whether any moved.
  bool bind(const AddressBook& book);

  /// With `overlap`, the kernel may start before the one before it, which is ours too, has ended.
  /// That is CUDA's programmatic dependent launch.
  void enqueue(CUstream stream, bool overlap);

  /// For a graph. It points into this call.
  CUDA_KERNEL_NODE_PARAMS node_parameters();

 private:
  /// A TensorMap's sizes, as the driver takes them.
  struct BoundMap {
    std::vector<std::uint64_t> dims;
    std::vector<std::uint64_t> strides;
    std::vector<int> lower;
    std::vector<int> upper;
  };

  void encode_map(std::size_t position);

  CUfunction function_;
  const Launch* launch_;
  unsigned blocks_;
  std::vector<std::uint64_t> offsets_;
  std::vector<BoundMap> maps_;
  std::vector<std::uint64_t> arguments_;
  std::vector<CUtensorMap> encoded_maps_;
  /// They point into the two above.
  std::array<void*, 2> parameters_;
};

}  // namespace envoi::cuda
