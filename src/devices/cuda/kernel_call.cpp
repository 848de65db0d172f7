#include "devices/cuda/kernel_call.h"

#include <array>
#include <utility>

namespace envoi::cuda {
namespace {

CUtensorMap encode(const TensorMap& map, CUdeviceptr address) {
  CUtensorMap encoded{};
  const auto encode_with = [&](auto function, auto... box) {
    return function(&encoded, CU_TENSOR_MAP_DATA_TYPE_UINT16, map.dims.size(),
                    reinterpret_cast<void*>(address), map.dims.data(), map.strides.data(), box...,
                    map.steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  check(map.lower.empty() ? encode_with(driver().cuTensorMapEncodeTiled, map.box.data())
                          : encode_with(driver().cuTensorMapEncodeIm2col, map.lower.data(),
                                        map.upper.data(), map.box[0], map.box[1]),
        "describe a tensor to the copy engine");
  return encoded;
}

}  // namespace

CUdeviceptr AddressBook::find(const Address& address) const {
  switch (address.kind) {
    case Address::Kind::Workspace:
      return workspace;
    case Address::Kind::Counters:
      return counters;
    case Address::Kind::Faults:
      return faults;
    case Address::Kind::Failed:
      return failed;
    case Address::Kind::Size:
      return address.offset;
    default:
      return buffers[address.buffer] + address.offset;
  }
}

Module::Module(const std::string& binary, const Launch& launch) {
  CUmodule module = nullptr;
  check(driver().cuModuleLoadData(&module, binary.data()), "load a kernel");
  module_.reset(module);
  check(driver().cuModuleGetFunction(&function_, module, launch.name.c_str()), "load a kernel");
  const auto set = [&](CUfunction_attribute attribute, int value) {
    check(driver().cuFuncSetAttribute(function_, attribute, value), "reserve shared memory");
  };
  if (launch.shared_bytes > 0) {
    set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, static_cast<int>(launch.shared_bytes));
  }
  // Kernels can overlap on a multiprocessor only if they divide its memory alike. To a long kernel
  // that matters less than a large L1 cache.
  constexpr std::int64_t kMaxThreadsOfShortKernel = 1 << 18;
  if (launch.blocks * launch.threads <= kMaxThreadsOfShortKernel) {
    set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
  }
}

Recording::Recording(CUstream stream, const std::function<void()>& enqueue) {
  check(driver().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), "record a graph");
  const auto end = [&] {
    CUgraph graph = nullptr;
    const CUresult result = driver().cuStreamEndCapture(stream, &graph);
    graph_.reset(graph);
    return result;
  };
  try {
    enqueue();
  } catch (...) {
    end();
    throw;
  }
  check(end(), "record a graph");
  CUgraphExec executable = nullptr;
  check(driver().cuGraphInstantiate(&executable, graph_.get(), 0), "prepare a graph");
  executable_.reset(executable);
}

void Recording::replay(CUstream stream) const {
  check(driver().cuGraphLaunch(executable_.get(), stream), "launch a graph");
}

KernelCall::KernelCall(ModulePtr module, const Launch& launch)
    : module_(std::move(module)),
      addresses_(launch.arguments),
      arguments_(addresses_.size()),
      maps_(launch.maps),
      encoded_maps_(maps_.size()),
      blocks_(launch.blocks),
      threads_(launch.threads),
      shared_bytes_(launch.shared_bytes) {}

bool KernelCall::bind(const AddressBook& book) {
  bool moved = false;
  for (std::size_t position = 0; position < addresses_.size(); ++position) {
    const CUdeviceptr address = book.find(addresses_[position]);
    moved = std::exchange(arguments_[position], address) != address || moved;
  }
  for (std::size_t position = 0; moved && position < maps_.size(); ++position) {
    encoded_maps_[position] = encode(maps_[position], arguments_[maps_[position].argument]);
  }
  return moved;
}

void KernelCall::enqueue(CUstream stream, bool overlap) {
  CUlaunchAttribute attribute{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  attribute.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{.gridDimX = blocks_,
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = threads_,
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = shared_bytes_,
                              .hStream = stream,
                              .attrs = &attribute,
                              .numAttrs = overlap ? 1U : 0U};
  std::array<void*, 2> parameters = {arguments_.data(), encoded_maps_.data()};
  check(driver().cuLaunchKernelEx(&config, module_->function(), parameters.data(), nullptr),
        "launch a kernel");
}

void KernelCall::find_node(CUstream stream) {
  CUstreamCaptureStatus status{};
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  check(driver().cuStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count),
        "record a graph");
  check(count == 1 ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "record a graph");
  node_ = nodes[0];
}

void KernelCall::patch(const Recording& recording) {
  std::array<void*, 2> parameters = {arguments_.data(), encoded_maps_.data()};
  const CUDA_KERNEL_NODE_PARAMS node{.func = module_->function(),
                                     .gridDimX = blocks_,
                                     .gridDimY = 1,
                                     .gridDimZ = 1,
                                     .blockDimX = threads_,
                                     .blockDimY = 1,
                                     .blockDimZ = 1,
                                     .sharedMemBytes = shared_bytes_,
                                     .kernelParams = parameters.data()};
  check(driver().cuGraphExecKernelNodeSetParams(recording.executable(), node_, &node),
        "update a graph");
}

}  // namespace envoi::cuda
