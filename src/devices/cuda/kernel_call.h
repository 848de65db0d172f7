#pragma once

#include <functional>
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
  /// Keeps the constants among `buffers` allocated, even those whose Weight is gone.
  std::vector<std::shared_ptr<const std::byte>> constants;

  [[nodiscard]] CUdeviceptr find(const Address& address) const;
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

/// Work that was captured once from a stream, and can be replayed on any.
class Recording {
 public:
  Recording(CUstream stream, const std::function<void()>& enqueue);

  void replay(CUstream stream) const;
  [[nodiscard]] CUgraphExec executable() const { return executable_.get(); }

 private:
  Owned<CUgraph, &DriverApi::cuGraphDestroy> graph_;
  Owned<CUgraphExec, &DriverApi::cuGraphExecDestroy> executable_;
};

/// A loaded kernel with its arguments.
class KernelCall {
 public:
  KernelCall(ModulePtr module, const Launch& launch);

  /// Looks the arguments up again, and tells whether any moved.
  bool bind(const AddressBook& book);

  /// With `overlap`, the kernel may start before the one before it, which is ours too, has ended.
  void enqueue(CUstream stream, bool overlap);

  /// Notes which node of a recording the latest `enqueue` became.
  void find_node(CUstream stream);
  /// Gives that node the arguments as they are bound now.
  void patch(const Recording& recording);

 private:
  ModulePtr module_;
  std::vector<Address> addresses_;
  std::vector<CUdeviceptr> arguments_;
  std::vector<TensorMap> maps_;
  std::vector<CUtensorMap> encoded_maps_;
  unsigned blocks_;
  unsigned threads_;
  unsigned shared_bytes_;
  CUgraphNode node_ = nullptr;
};

}  // namespace envoi::cuda
