#include "fusion/steps.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "fusion/group_norm.h"
#include "fusion/views.h"
#include "ir/division.h"
#include "ir/value.h"

namespace envoi::fusion {
namespace {

using ir::ValueId;
using KernelWriter = std::function<Kernel(KernelBuilder)>;

/// The greatest common divisor of `width` and every place at which `index` splits `position`.
ir::Size unsplit_width(const Index& index, const Index& position, ir::Size width) {
  for (const Term& term : index.terms()) {
    const Atom& atom = *term.atom;
    if (atom.kind == Atom::Kind::Digit && atom.operand == position) {
      width = common_factor(width, atom.divisor != 1 ? atom.divisor : atom.modulus);
    } else {
      width = unsplit_width(atom.operand, position, width);
    }
  }
  return width;
}

/// A kernel over all of `type`, with rows as long as they can be without a division in a row.
Kernel build_on_best_grid(const KernelContext& context, const ir::Type& type,
                          const KernelWriter& write) {
  const ir::Size count = type.elements();
  Kernel flat = write(KernelBuilder(context, 1, count));
  const Index position = variable(kColumn, count);
  ir::Size columns = count;
  for (const Instruction& instruction : flat.code) {
    columns = unsplit_width(instruction.index, position, columns);
  }
  if (columns == count || columns == 1) {
    return flat;
  }
  return write(KernelBuilder(context, floor_divide(count, columns), columns));
}

/// The value that the group computes.
ValueId written_value(const ir::Graph& graph, const Group& group) {
  const ir::Node& owner = graph[group.owner];
  const bool is_fill = owner.is<ir::Pad>() && group.part == 1;
  return group.part && !is_fill ? owner.inputs[*group.part] : group.owner;
}

Kernel write_pad_part(const ir::Graph& graph, const Group& group, const Index& position,
                      KernelBuilder builder) {
  const ir::Node& pad = graph[group.owner];
  if (group.part == 1) {
    const int fill = builder.element(pad.inputs[1], 0);
    return std::move(builder).finish_with_store(fill, group.owner, position);
  }
  const int value = builder.element(pad.inputs[0], position);
  std::vector<Index> coordinates = unravel(position, graph[pad.inputs[0]].type.shape);
  for (std::size_t axis = 0; axis < coordinates.size(); ++axis) {
    coordinates[axis] = coordinates[axis] + pad.as<ir::Pad>()->before[axis];
  }
  return std::move(builder).finish_with_store(value, group.owner,
                                              ravel(coordinates, pad.type.shape));
}

Kernel write_body(const ir::Graph& graph, const Group& group, KernelBuilder builder) {
  Index position = builder.position();
  if (group.anchor) {
    builder.set_anchor(*group.anchor);
  }
  std::span shuffles(group.shuffles);
  if (group.grouping_view && !shuffles.empty() && ends_group_norm(graph, graph[shuffles[0]])) {
    shuffles = shuffles.subspan(1);
  } else if (group.grouping_view) {
    position = target_position(graph, graph[*group.grouping_view], position);
  }
  for (const ValueId shuffle : shuffles) {
    position = builder.follow(shuffle, position);
  }
  if (!group.part) {
    const int value = builder.compute(group.owner, position);
    return std::move(builder).finish_with_store(value, group.owner, position);
  }

  const ir::Node& owner = graph[group.owner];
  if (owner.is<ir::Pad>()) {
    return write_pad_part(graph, group, position, std::move(builder));
  }
  const int value = builder.element(owner.inputs[*group.part], position);
  ir::Combine combine = ir::Combine::Replace;
  if (owner.is<ir::Concat>()) {
    position = position_in_concat(graph, owner, *group.part, position);
  } else if (group.part == 1) {
    position = builder.indexed_position(owner, 2, position);
    combine = owner.as<ir::Scatter>()->combine;
  }
  return std::move(builder).finish_with_store(value, group.owner, position, combine);
}

/// How a Reduce walks its operand.
struct ReductionOrder {
  ReductionExtents extents;
  /// The operand's axes as [outer, length, inner] runs over them.
  ir::Dims axes;
};

ReductionOrder reduction_order(const ir::Shape& dims, ir::Dims reduced) {
  // Reducing a last axis of size 1 would keep the contiguous axis before it from being innermost.
  while (reduced.size() > 1 && dims[reduced.back()] == 1) {
    reduced.pop_back();
  }
  const auto is_reduced = [&](std::int64_t axis) {
    return std::ranges::binary_search(reduced, axis);
  };
  // The kept axes after the last reduced one stay innermost, where they are contiguous.
  ReductionOrder order{{}, ir::identity_axes(dims.size())};
  const auto inner = order.axes.begin() + (reduced.empty() ? 0 : reduced.back() + 1);
  std::stable_partition(order.axes.begin(), inner, std::not_fn(is_reduced));
  for (auto axis = order.axes.begin(); axis != order.axes.end(); ++axis) {
    ir::Size& kept = axis < inner ? order.extents.outer : order.extents.inner;
    ir::Size& extent = is_reduced(*axis) ? order.extents.length : kept;
    extent = extent * dims[*axis];
  }
  return order;
}

struct Grid {
  ir::Size rows;
  ir::Size columns;
};

Grid rows_of(const ir::Type& type, std::size_t axes_in_row) {
  const std::span shape(type.shape);
  return {ir::product(shape.first(shape.size() - axes_in_row)),
          ir::product(shape.last(axes_in_row))};
}

/// Sets the step's extents and prologue. Returns the grid of its body.
Grid build_reduction(const KernelContext& context, const ir::Node& node, Step& step) {
  const ir::Shape& dims = context.graph[node.inputs[0]].type.shape;
  const ReductionOrder order = reduction_order(dims, node.as<ir::Reduce>()->axes);
  step.extents = order.extents;
  const auto& [outer, length, inner] = order.extents;
  KernelBuilder builder = inner == 1 ? KernelBuilder(context, outer, length)
                                     : KernelBuilder(context, outer * length, inner);
  Index position = builder.position();
  if (!std::ranges::is_sorted(order.axes)) {
    const std::vector<Index> walked = unravel(position, ir::permuted(dims, order.axes));
    position = ravel(ir::permuted(walked, ir::inverse_axes(order.axes)), dims);
  }
  const bool finds_position = node.as<ir::Reduce>()->kind >= ir::Reduction::ArgMinimum;
  const int value = finds_position ? builder.rounded_element(node.inputs[0], position)
                                   : builder.element(node.inputs[0], position);
  step.prologue = std::move(builder).finish_with_value(value);
  return inner == 1 ? Grid{1, outer} : Grid{outer, inner};
}

/// The same for a group norm, which takes its operand as it is before `view`.
Grid build_group_norm(const KernelContext& context, ValueId view, Step& step) {
  const ValueId grouped = context.graph[view].inputs[0];
  const ir::Type& type = context.graph[grouped].type;
  step.extents = {type.shape[0], type.shape[1], type.shape[2]};
  const Grid grid = rows_of(type, 2);
  KernelBuilder builder(context, grid.rows, grid.columns);
  const int value = builder.element(grouped, builder.position());
  step.prologue = std::move(builder).finish_with_value(value);
  return grid;
}

/// Sets the step's prologue, if it has one. Returns the grid of its body.
Grid build_anchor(const KernelContext& context, const ir::Node& node, Step& step) {
  if (node.is<ir::Reduce>()) {
    return build_reduction(context, node, step);
  }
  const bool has_heads = node.is<ir::Attention, ir::CachedAttention, ir::PagedAttention,
                                 ir::Recurrence, ir::PagedRecurrence>();
  const Grid grid = rows_of(node.type, has_heads ? 2 : 1);
  if (has_prologue(node)) {
    const Grid operand = rows_of(context.graph[node.inputs[0]].type, 1);
    KernelBuilder builder(context, operand.rows, operand.columns);
    const int value = node.is<ir::ArgSort, ir::TopK>()
                          ? builder.rounded_element(node.inputs[0], builder.position())
                          : builder.element(node.inputs[0], builder.position());
    step.prologue = std::move(builder).finish_with_value(value);
  }
  return grid;
}

/// Stores the first instruction's result where `load` reads, in another buffer or the same.
Instruction as_store(Instruction load, BufferId target) {
  load.kind = Instruction::Kind::Store;
  load.operands = {0};
  load.buffer = target;
  return load;
}

bool adds_floats(const Instruction& instruction) {
  return instruction.kind == Instruction::Kind::Apply && instruction.op == ir::ElementOp::Add &&
         ir::is_float(instruction.dtype);
}

}  // namespace

Step build_step(const KernelContext& context, const Group& group) {
  const ir::Graph& graph = context.graph;
  const auto write = [&](KernelBuilder builder) {
    return write_body(graph, group, std::move(builder));
  };
  Step step;
  if (!group.anchor) {
    step.result = graph[written_value(graph, group)].type;
    step.scatters = graph[group.owner].is<ir::Scatter>() && group.part == 1;
    step.body = build_on_best_grid(context, step.result, write);
    return step;
  }
  const ir::Node& anchor = graph[*group.anchor];
  step.anchor = anchor.op;
  step.result = anchor.type;
  step.route = group.route;
  for (const Operand& operand : group.operands) {
    step.operands.push_back(
        context.placements.locate(operand.base, operand.view).value_or(operand.view));
    step.operands.back().buffer = context.buffers[operand.base];
  }
  const Grid grid = group.grouping_view ? build_group_norm(context, *group.grouping_view, step)
                                        : build_anchor(context, anchor, step);
  step.body = write(KernelBuilder(context, grid.rows, grid.columns));
  return step;
}

Step split_off_epilogue(Step& step, std::vector<Buffer>& buffers) {
  Step epilogue{.result = step.result, .body = step.body};
  // A sum may cancel all the digits that a half type would keep.
  if (std::ranges::any_of(step.body.code, adds_floats)) {
    step.result.dtype = ir::compute_type(step.result.dtype);
  }
  const Instruction load{.kind = Instruction::Kind::Load,
                         .dtype = ir::compute_type(step.result.dtype),
                         .storage = step.result.dtype,
                         .buffer = static_cast<BufferId>(buffers.size()),
                         .index = step.body.position()};
  buffers.push_back({.dtype = step.result.dtype, .count = step.result.elements()});
  for (Instruction& instruction : epilogue.body.code) {
    instruction = instruction.kind == Instruction::Kind::Anchor ? load : instruction;
  }
  step.body.code = {{.kind = Instruction::Kind::Anchor, .dtype = load.dtype},
                    as_store(load, load.buffer)};
  return epilogue;
}

Step copy_step(BufferId source, BufferId target, const Buffer& like) {
  const Instruction load{.kind = Instruction::Kind::Load,
                         .dtype = ir::compute_type(like.dtype),
                         .storage = like.dtype,
                         .buffer = source,
                         .index = variable(kColumn, like.count)};
  Step step;
  step.result = {like.dtype, {like.count}};
  step.body = {1, like.count, {load, as_store(load, target)}};
  return step;
}

}  // namespace envoi::fusion
