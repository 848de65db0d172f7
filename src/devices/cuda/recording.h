#pragma once

#include <functional>
#include <vector>

#include "devices/cuda/kernel_call.h"

namespace envoi::cuda {

/// A CUDA graph of work that runs in order. Kernels become nodes directly: while any stream is
/// being captured, another thread's wait for the whole GPU fails.
class Recording {
 public:
  /// With `overlap`, a kernel may start while the kernel before it runs.
  explicit Recording(bool overlap);

  CUgraphNode add(KernelCall& kernel);
  /// Captures what `enqueue` puts on `stream`, which is how a library's call gets in.
  void capture(CUstream stream, const std::function<void()>& enqueue);
  /// Comes once, after all is added.
  void finish();

  /// Gives a node the arguments as they are bound now.
  void patch(CUgraphNode node, KernelCall& kernel);
  void replay(CUstream stream) const;

 private:
  Owned<CUgraph, &DriverApi::cuGraphDestroy> graph_;
  Owned<CUgraphExec, &DriverApi::cuGraphExecDestroy> executable_;
  bool overlap_;
  /// What the next node follows.
  std::vector<CUgraphNode> last_nodes_;
  bool last_is_ours_ = false;
};

}  // namespace envoi::cuda
