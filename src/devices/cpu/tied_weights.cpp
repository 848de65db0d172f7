#include "devices/cpu/tied_weights.h"

#include <algorithm>
#include <map>
#include <optional>
#include <vector>

#include "devices/cpu/halves.h"
#include "devices/cpu/steps/quantized_panels.h"

namespace envoi::cpu {
namespace {

using bound::Instruction;

/// The loads of constants at positions that depend on data, by their buffer.
using Lookups = std::map<fusion::BufferId, std::vector<Instruction*>>;

void add_lookups(bound::Kernel& kernel, const Planner& planner, Lookups& lookups) {
  const auto is_computed = [](const bound::Term& term) {
    return term.atom->kind == bound::Atom::Kind::Computed;
  };
  for (Instruction& code : kernel.code) {
    if (code.kind == Instruction::Kind::Load && planner.weight(code.buffer) &&
        std::ranges::any_of(code.index.terms(), is_computed)) {
      lookups[code.buffer].push_back(&code);
    }
  }
}

/// Nothing unless the step multiplies by all of a weight that has a row for each of its columns.
std::optional<PackedRows> pack(const bound::Step& step, Planner& planner) {
  if (anchor_if<ir::QuantizedMatmul>(step) != nullptr) {
    return QuantizedPanels(step, planner).packed_rows();
  }
  if (multiplies_bytes(step)) {
    return std::nullopt;
  }
  const bound::View& view = step.operands[1];
  if (anchor_if<ir::Matmul>(step) == nullptr || view.strides != ir::Dims{1, view.dims[0]} ||
      ir::product(view.dims) != planner.weight(view.buffer)->type.count()) {
    return std::nullopt;
  }
  return Panels(view, planner, reads_bfloat16(step, planner.kernels)).packed_rows();
}

}  // namespace

void look_up_in_panels(bound::Schedule& schedule, Planner planner) {
  Lookups lookups;
  for (bound::Step& step : schedule.steps) {
    add_lookups(step.body, planner, lookups);
    if (step.prologue) {
      add_lookups(*step.prologue, planner, lookups);
    }
  }
  for (const bound::Step& step : schedule.steps) {
    const auto found =
        step.operands.size() > 1 ? lookups.find(step.operands[1].buffer) : lookups.end();
    const std::optional<PackedRows> packed =
        found != lookups.end() ? pack(step, planner) : std::nullopt;
    if (!packed) {
      continue;
    }
    for (Instruction* load : found->second) {
      load->buffer = static_cast<fusion::BufferId>(schedule.buffers.size());
      load->storage = packed->dtype;
      load->index = packed->position(divide(load->index, packed->row_length),
                                     modulo(load->index, packed->row_length));
    }
    schedule.buffers.push_back({bound::Buffer::Kind::Constant, packed->dtype, packed->count});
    planner.addresses.push_back(const_cast<std::byte*>(packed->data));
    lookups.erase(found);
  }
}

}  // namespace envoi::cpu
