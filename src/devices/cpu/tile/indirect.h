#pragma once

#include <cstddef>
#include <cstdint>

#include "devices/cpu/kernels.h"
#include "devices/cpu/tile/index_walk.h"

/// Loads and stores with an address, in elements, for each value.
namespace envoi::cpu {

void gather(std::size_t element_bytes, void* out, const void* source, const std::int64_t* addresses,
            std::int64_t count);

/// Each element of `piece` is at `rest` plus its column's offset.
void gather_columns(std::size_t element_bytes, void* out, std::int64_t out_stride,
                    const void* source, const Linear& rest, const std::int64_t* offsets,
                    const Box& piece);

/// The values have the target's `dtype` for Replace, and its compute type otherwise.
void scatter(const Kernels& kernels, ir::Combine combine, DType dtype, void* target,
             const std::int64_t* addresses, const void* values, std::int64_t count);

}  // namespace envoi::cpu
