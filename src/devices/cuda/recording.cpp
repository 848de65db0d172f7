#include "devices/cuda/recording.h"

namespace envoi::cuda {
namespace {

void check_recording(CUresult result) {
  check(result, "record a graph");
}

}  // namespace

Recording::Recording(bool overlap) : overlap_(overlap) {
  CUgraph graph = nullptr;
  check_recording(driver().cuGraphCreate(&graph, 0));
  graph_.reset(graph);
}

CUgraphNode Recording::add(KernelCall& kernel) {
  const CUDA_KERNEL_NODE_PARAMS parameters = kernel.node_parameters();
  const bool overlaps = overlap_ && last_is_ours_;
  CUgraphNode node = nullptr;
  check_recording(driver().cuGraphAddKernelNode(&node, graph_.get(), last_nodes_.data(),
                                                overlaps ? 0 : last_nodes_.size(), &parameters));
  if (overlaps) {
    const CUgraphEdgeData edge{.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
                               .type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC};
    check_recording(
        driver().cuGraphAddDependencies(graph_.get(), last_nodes_.data(), &node, &edge, 1));
  }
  last_nodes_ = {node};
  last_is_ours_ = true;
  return node;
}

void Recording::capture(CUstream stream, const std::function<void()>& enqueue) {
  check_recording(driver().cuStreamBeginCaptureToGraph(stream, graph_.get(), last_nodes_.data(),
                                                       nullptr, last_nodes_.size(),
                                                       CU_STREAM_CAPTURE_MODE_RELAXED));
  CUgraph graph = nullptr;
  try {
    enqueue();
    CUstreamCaptureStatus status{};
    const CUgraphNode* nodes = nullptr;
    const CUgraphEdgeData* edges = nullptr;
    std::size_t count = 0;
    check_recording(
        driver().cuStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count));
    last_nodes_.assign(nodes, nodes + count);
  } catch (...) {
    driver().cuStreamEndCapture(stream, &graph);
    throw;
  }
  check_recording(driver().cuStreamEndCapture(stream, &graph));
  last_is_ours_ = false;
}

void Recording::finish() {
  CUgraphExec executable = nullptr;
  check(driver().cuGraphInstantiate(&executable, graph_.get(), 0), "prepare a graph");
  executable_.reset(executable);
}

void Recording::patch(CUgraphNode node, KernelCall& kernel) {
  const CUDA_KERNEL_NODE_PARAMS parameters = kernel.node_parameters();
  check(driver().cuGraphExecKernelNodeSetParams(executable_.get(), node, &parameters),
        "update a graph");
}

void Recording::replay(CUstream stream) const {
  check(driver().cuGraphLaunch(executable_.get(), stream), "launch a graph");
}

}  // namespace envoi::cuda
