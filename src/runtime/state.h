#pragma once

#include <vector>

#include "ir/program.h"
#include "runtime/array.h"

/// The tensors that a method keeps between calls.
namespace envoi::runtime {

bool writes_state(const ir::Method& method, const ir::OutputRole& role);

std::vector<Donation> state_donations(const ir::Method& method);

Array allocate_state(const ir::Weight& initial, Device& device);
void initialize_state(const Array& state, const ir::Weight& initial, Device& device);

}  // namespace envoi::runtime
