#pragma once

#include <cstddef>
#include <optional>

#include "ir/weight.h"

/// Most checkpoints of language models are in a half type, and their decoding waits for memory. So
/// a device keeps a float32 weight in 16 bits where that loses nothing.
namespace envoi::runtime {

/// The half type from which every element of a float32 weight comes back bit for bit, bfloat16 if
/// both do. Nothing for another dtype, or if there is a NaN, whose bits a conversion may change.
std::optional<DType> exact_half_type(const ir::Weight& weight);

/// The same for a weight that has been read already, since reading a folded one computes it.
std::optional<DType> exact_half_type(const ir::Type& type, const std::byte* stored);

/// `weight` in its `exact_half_type`. It can be read only while `weight` lives, so a WeightCache
/// may keep it.
ir::WeightPtr narrowed(const ir::WeightPtr& weight, DType half);

}  // namespace envoi::runtime
