#pragma once

#include <executorch/runtime/core/evalue.h>

#include "envoi/tensor.h"

/// The arguments of a delegate call, between ExecuTorch and Envoi.
namespace envoi::delegate {

namespace et = ::executorch::runtime;

/// A tensor's memory in its own dim order, or a number as a 0-d tensor. A tensor of a lower rank
/// gets leading axes of size 1, as a result does, so that one program can serve a .pte with another
/// signature. Throws InputError.
Tensor to_input(const et::EValue& argument, std::size_t rank);

/// Resizes `argument` and fills it, in its own dim order, from a dense host tensor.
/// Throws InputError if it does not fit.
void write_output(const Tensor& result, et::EValue& argument);

}  // namespace envoi::delegate
