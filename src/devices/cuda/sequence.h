#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "devices/cuda/kernel_call.h"
#include "devices/cuda/libraries/library_call.h"

namespace envoi::cuda {

/// Kernels and library calls that run in order, as one CUDA graph unless they are very few.
class Sequence {
 public:
  /// `moves` says that an argument may be elsewhere at each launch.
  void add(KernelCall call, bool moves);
  void add(const LibraryCall& call, const LibraryCall::Pointers& pointers);

  /// Comes once, after all is added. With `overlap`, a kernel starts while the one before it runs.
  void record(CUstream stream, bool overlap);

  void launch(const AddressBook& book, CUstream stream);

  /// Launches each part by itself, outside the graph, and appends an event recorded after each.
  void launch_marked(const AddressBook& book, CUstream stream, std::vector<OwnedEvent>& marks);

  [[nodiscard]] bool empty() const { return order_.empty(); }

 private:
  void rebind(const AddressBook& book);

  std::vector<KernelCall> kernels_;
  std::vector<std::size_t> moving_kernels_;
  /// A library call, or nothing for the next kernel.
  std::vector<std::function<void(CUstream)>> order_;
  std::optional<Recording> recording_;
  bool overlap_ = false;
};

/// Appends an event that tells when the stream reaches this point.
void add_mark(CUstream stream, std::vector<OwnedEvent>& marks);

}  // namespace envoi::cuda
