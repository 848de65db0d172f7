#include "runtime/state.h"

namespace envoi::runtime {

bool writes_state(const ir::Method& method, const ir::OutputRole& role) {
  return role.kind == ir::OutputRole::Kind::WriteInput && role.input >= method.input_names.size();
}

std::vector<Donation> state_donations(const ir::Method& method) {
  std::vector<Donation> donations;
  for (std::size_t output = 0; output < method.output_roles.size(); ++output) {
    if (writes_state(method, method.output_roles[output])) {
      donations.push_back({method.output_roles[output].input, output});
    }
  }
  return donations;
}

Array allocate_state(const ir::Weight& initial, Device& device) {
  const ir::Type& type = initial.type;
  return {type.dtype, {type.dims()}, device.allocate(type.bytes(), nullptr)};
}

void initialize_state(const Array& state, const ir::Weight& initial, Device& device) {
  if (const std::size_t size = state.buffer->bytes(); size > 0) {
    const ir::Bytes bytes = initial.read();
    const Buffer source(const_cast<std::byte*>(bytes.get()), size, Space::Host);
    device.copy(*state.buffer, source, nullptr);
  }
}

}  // namespace envoi::runtime
