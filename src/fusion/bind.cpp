#include "fusion/schedule.h"

namespace envoi::bound {
namespace {

using fusion::kRow;

Kernel bind(const fusion::Kernel& kernel, const ir::Bindings& bindings) {
  Kernel result{kernel.rows.evaluate(bindings), kernel.columns.evaluate(bindings)};
  result.code.reserve(kernel.code.size());
  for (const fusion::Instruction& instruction : kernel.code) {
    result.code.push_back({.kind = instruction.kind,
                           .dtype = instruction.dtype,
                           .operands = instruction.operands,
                           .storage = instruction.storage,
                           .op = instruction.op,
                           .bits = instruction.bits,
                           .buffer = instruction.buffer,
                           .index = bound::bind(instruction.index, bindings),
                           .extent = instruction.extent.evaluate(bindings),
                           .combine = instruction.combine,
                           .message = instruction.message});
  }
  return result;
}

/// Walks a kernel of one column in rows of `columns`.
void fold_rows(Kernel& kernel, std::int64_t columns) {
  kernel.rows /= columns;
  kernel.columns = columns;
  const Index position = kernel.position();
  for (Instruction& instruction : kernel.code) {
    instruction.index = substitute(instruction.index, [&](const AtomPtr& atom) {
      return atom->kind == Atom::Kind::Variable && atom->id == kRow ? position : Index(atom);
    });
  }
}

}  // namespace

View bind(const fusion::View& view, const ir::Bindings& bindings) {
  View result{view.buffer, view.dtype, view.offset.evaluate(bindings),
              ir::evaluate(view.dims, bindings), ir::evaluate(view.strides, bindings)};
  std::int64_t dense = 1;
  for (std::size_t axis = result.dims.size(); axis-- > 0;) {
    if (result.dims[axis] == 1) {
      result.strides[axis] = dense;
    }
    dense = result.strides[axis] * result.dims[axis];
  }
  return result;
}

Step bind(const fusion::Step& step, const ir::Bindings& bindings) {
  Step result{
      .anchor = step.anchor,
      .result = {step.result.dtype, ir::to_shape(evaluate(step.result.shape, bindings))},
      .extents = {step.extents.outer.evaluate(bindings), step.extents.length.evaluate(bindings),
                  step.extents.inner.evaluate(bindings)},
      .body = bind(step.body, bindings),
      .scatters = step.scatters,
      .joins_previous = step.joins_previous,
      .route = step.route,
      .origins = step.origins};
  if (result.anchor) {
    for_each_size(*result.anchor, [&](ir::Size& size) { size = size.evaluate(bindings); });
  }
  for (const fusion::View& operand : step.operands) {
    result.operands.push_back(bound::bind(operand, bindings));
  }
  if (step.prologue) {
    result.prologue = bind(*step.prologue, bindings);
    if (result.extents.inner == 1 && step.extents.inner != 1) {
      fold_rows(*result.prologue, result.extents.length);
      fold_rows(result.body, result.extents.outer);
    }
  }
  if (!step.anchor && result.body.columns == 1) {
    fold_rows(result.body, result.body.rows);
  }
  return result;
}

Schedule bind(const fusion::Schedule& schedule, const ir::Bindings& bindings) {
  Schedule result{.outputs = schedule.outputs, .messages = schedule.messages};
  result.buffers.reserve(schedule.buffers.size());
  for (const fusion::Buffer& buffer : schedule.buffers) {
    result.buffers.push_back(
        {buffer.kind, buffer.dtype, buffer.count.evaluate(bindings), buffer.input, buffer.weight});
  }
  result.steps.reserve(schedule.steps.size());
  for (const fusion::Step& step : schedule.steps) {
    result.steps.push_back(bound::bind(step, bindings));
  }
  return result;
}

}  // namespace envoi::bound
