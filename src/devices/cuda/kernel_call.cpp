#include "devices/cuda/kernel_call.h"

#include <array>
#include <bit>
#include <limits>
#include <utility>

namespace envoi::cuda {
namespace {

/// The multiplier and, above it, the shift of a Divisor in kernels/types.cuh.
std::uint64_t reciprocal_of(std::uint64_t divisor) {
  if (divisor > std::numeric_limits<std::int32_t>::max()) {
    // The kernel's indices have 64 bits, and it divides.
    return 0;
  }
  const std::uint64_t shift = std::bit_width(divisor - 1);
  const std::uint64_t multiplier = (((std::uint64_t{1} << shift) - divisor) << 32U) / divisor + 1;
  return shift << 32U | multiplier;
}

CUdeviceptr base_of(const Address& address, const AddressBook& book) {
  switch (address.kind) {
    case Address::Kind::Buffer:
      return book.buffers[address.buffer];
    case Address::Kind::Workspace:
      return book.workspace;
    case Address::Kind::Counters:
      return book.counters;
    case Address::Kind::Faults:
      return book.faults;
    case Address::Kind::Failed:
      return book.failed;
    case Address::Kind::Size:
    case Address::Kind::Reciprocal:
      break;
  }
  return 0;
}

template <class Number>
std::vector<Number> evaluate_as(const ir::Shape& sizes, const ir::Bindings& bindings) {
  const ir::Dims numbers = evaluate(sizes, bindings);
  return {numbers.begin(), numbers.end()};
}

unsigned count_blocks(const Launch& launch, const ir::Bindings& bindings) {
  const std::int64_t blocks = launch.blocks.evaluate(bindings);
  if (blocks > std::numeric_limits<std::int32_t>::max()) {
    throw UnsupportedError(ir::text("A ", launch.name, " kernel would need ", blocks,
                                    " blocks, which is more than CUDA can launch"));
  }
  return blocks;
}

}  // namespace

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
  if (!launch.prefers_l1) {
    set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
  }
}

KernelCall::KernelCall(const Module& module, const Launch& launch, const ir::Bindings& bindings)
    : function_(module.function()),
      launch_(&launch),
      blocks_(count_blocks(launch, bindings)),
      arguments_(launch.arguments.size()),
      encoded_maps_(launch.maps.size()),
      parameters_{arguments_.data(), encoded_maps_.data()} {
  offsets_.reserve(arguments_.size());
  for (const Address& address : launch.arguments) {
    const std::uint64_t offset = address.offset.evaluate(bindings);
    offsets_.push_back(address.kind == Address::Kind::Reciprocal ? reciprocal_of(offset) : offset);
  }
  for (const TensorMap& map : launch.maps) {
    maps_.push_back({evaluate_as<std::uint64_t>(map.dims, bindings),
                     evaluate_as<std::uint64_t>(map.strides, bindings),
                     evaluate_as<int>(map.lower, bindings), evaluate_as<int>(map.upper, bindings)});
  }
}

bool KernelCall::bind(const AddressBook& book) {
  bool moved = false;
  for (std::size_t position = 0; position < arguments_.size(); ++position) {
    const CUdeviceptr address = base_of(launch_->arguments[position], book) + offsets_[position];
    moved = std::exchange(arguments_[position], address) != address || moved;
  }
  for (std::size_t position = 0; moved && position < maps_.size(); ++position) {
    encode_map(position);
  }
  return moved;
}

void KernelCall::encode_map(std::size_t position) {
  const TensorMap& map = launch_->maps[position];
  const BoundMap& sizes = maps_[position];
  constexpr std::array kTypes = {CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                 CU_TENSOR_MAP_DATA_TYPE_UINT32};
  const CUtensorMapDataType type = kTypes.at(std::countr_zero(map.element_bytes));
  const auto encode_with = [&](auto function, auto... box) {
    return function(&encoded_maps_[position], type, sizes.dims.size(),
                    reinterpret_cast<void*>(arguments_[map.argument]), sizes.dims.data(),
                    sizes.strides.data(), box..., map.steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                    CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  check(map.lower.empty() ? encode_with(driver().cuTensorMapEncodeTiled, map.box.data())
                          : encode_with(driver().cuTensorMapEncodeIm2col, sizes.lower.data(),
                                        sizes.upper.data(), map.box[0], map.box[1]),
        "describe a tensor to TMA");
}

void KernelCall::enqueue(CUstream stream, bool overlap) {
  CUlaunchAttribute attribute{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  attribute.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{.gridDimX = blocks_,
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(launch_->threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(launch_->shared_bytes),
                              .hStream = stream,
                              .attrs = &attribute,
                              .numAttrs = overlap ? 1U : 0U};
  check(driver().cuLaunchKernelEx(&config, function_, parameters_.data(), nullptr),
        "launch a kernel");
}

CUDA_KERNEL_NODE_PARAMS KernelCall::node_parameters() {
  return {.func = function_,
          .gridDimX = blocks_,
          .gridDimY = 1,
          .gridDimZ = 1,
          .blockDimX = static_cast<unsigned>(launch_->threads),
          .blockDimY = 1,
          .blockDimZ = 1,
          .sharedMemBytes = static_cast<unsigned>(launch_->shared_bytes),
          .kernelParams = parameters_.data()};
}

}  // namespace envoi::cuda
