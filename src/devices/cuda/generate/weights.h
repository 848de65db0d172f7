#pragma once

#include <cstdint>

#include "devices/cuda/generate/kernel_writer.h"

/// The form of the weights in a product's step.
namespace envoi::cuda {

bool is_quantized(const fusion::Step& step);

/// How many weights 16 bytes hold.
std::int64_t chunk_depth(const fusion::Step& step);

/// How many weights of a matmul share a scale. Plain ones count as one group.
std::int64_t group_depth(const fusion::Step& step);

/// Whether a matmul's weights arrive in little more than the memory's latency.
bool has_few_weights(const fusion::Step& step, const Gpu& gpu);

/// Defines IS_QUANTIZED and, if that holds, what kernels/quantized.cuh expects besides kDepth.
void write_quantization(KernelWriter& writer, const fusion::Step& step);

}  // namespace envoi::cuda
