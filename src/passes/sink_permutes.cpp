#include <algorithm>

#include "ir/rewrite.h"
#include "passes/matching.h"
#include "passes/optimize.h"

namespace envoi::passes {
namespace {

using ir::Value;
using ir::Values;

/// A reshape of a permute as a permute of a reshape, if it only merges axes that were neighbours
/// all along. That is how an image becomes a sequence of patches.
std::optional<Value> merge_before_permute(Value x) {
  if (!x.node().is<ir::Reshape>() || !x.input(0).node().is<ir::Permute>()) {
    return std::nullopt;
  }
  const ir::Dims& axes = x.input(0).node().as<ir::Permute>()->axes;
  const ir::Shape& sizes = x.input(0).shape();
  ir::Dims first_axes;
  std::size_t next = 0;
  for (const ir::Size& wanted : x.shape()) {
    if (next == axes.size()) {
      return std::nullopt;
    }
    first_axes.push_back(axes[next]);
    ir::Size merged = sizes[next++];
    for (; merged != wanted && next < axes.size() && axes[next] == axes[next - 1] + 1; ++next) {
      merged = merged * sizes[next];
    }
    if (merged != wanted) {
      return std::nullopt;
    }
  }
  if (next != axes.size()) {
    return std::nullopt;
  }
  ir::Dims order = ir::identity_axes(first_axes.size());
  std::ranges::sort(order, {}, [&](std::int64_t axis) { return first_axes[axis]; });
  return permute(reshape(x.input(0).input(0), ir::permuted(x.shape(), order)),
                 ir::inverse_axes(order));
}

/// Permute{axes} of x. If x only splits axes of a permute, as when a sequence becomes an image
/// again, and `axes` undoes that permute, a reshape is all that is left.
Value permute_back(Value x, const ir::Dims& axes) {
  if (!x.node().is<ir::Reshape>() || !x.input(0).node().is<ir::Permute>()) {
    return permute_once(x, axes);
  }
  // For each axis of x, the one beneath the permute that it is a part of.
  ir::Dims sources;
  const Value source = x.input(0).input(0);
  for (const std::int64_t axis : x.input(0).node().as<ir::Permute>()->axes) {
    ir::Size covered = 1;
    do {
      if (std::ssize(sources) == x.rank()) {
        return permute_once(x, axes);
      }
      covered = covered * x.shape()[sources.size()];
      sources.push_back(axis);
    } while (covered != source.shape()[axis]);
  }
  const auto place = [&](std::int64_t axis) { return std::pair(sources[axis], axis); };
  return std::ssize(sources) == x.rank() && std::ranges::is_sorted(axes, {}, place)
             ? reshape(source, ir::permuted(x.shape(), axes))
             : permute_once(x, axes);
}

/// The operator that does before Permute{axes} what `node` does after it.
std::optional<ir::Op> before_permute(const ir::Node& node, const ir::Dims& axes) {
  if (node.is<ir::Elementwise, ir::Cast, ir::Bitcast, ir::Check>()) {
    return node.op;
  }
  if (const auto* slice = node.as<ir::Slice>()) {
    return ir::Slice{axes[slice->axis], slice->start, slice->length, slice->step};
  }
  if (const auto* roll = node.as<ir::Roll>()) {
    return ir::Roll{axes[roll->axis], roll->shift};
  }
  if (const auto* concat = node.as<ir::Concat>()) {
    return ir::Concat{axes[concat->axis]};
  }
  if (const auto* pad = node.as<ir::Pad>()) {
    const ir::Dims inverse = ir::inverse_axes(axes);
    return ir::Pad{ir::permuted(pad->before, inverse), ir::permuted(pad->after, inverse)};
  }
  if (const auto* reduce = node.as<ir::Reduce>()) {
    ir::Dims reduced = ir::permuted(axes, reduce->axes);
    std::ranges::sort(reduced);
    return ir::Reduce{reduce->kind, reduced};
  }
  return std::nullopt;
}

/// Gathers slices that keep the order of their axes in memory, and permutes them afterwards.
Value gather_before_permute(Values inputs) {
  const auto indexed = std::ssize(inputs) - 1;
  const std::int64_t index_rank = inputs[1].rank();
  const ir::Dims wanted = inputs[0].node().as<ir::Permute>()->axes;
  ir::Dims kept = wanted;
  std::sort(kept.begin() + indexed, kept.end());
  inputs[0] = permute(inputs[0].input(0), kept);

  const ir::Dims places = ir::inverse_axes(kept);
  ir::Dims axes = ir::identity_axes(index_rank);
  for (auto axis = wanted.begin() + indexed; axis != wanted.end(); ++axis) {
    axes.push_back(places[*axis] - indexed + index_rank);
  }
  return permute(emit(ir::Gather{}, inputs), axes);
}

std::optional<Value> sink(const ir::Node& node, Values inputs) {
  if (const auto* permute = node.as<ir::Permute>()) {
    return permute_back(merge_before_permute(inputs[0]).value_or(inputs[0]), permute->axes);
  }
  if (node.is<ir::Gather>() && inputs[0].node().is<ir::Permute>()) {
    return gather_before_permute(std::move(inputs));
  }
  const auto leader =
      std::ranges::find_if(inputs, [](Value input) { return input.node().is<ir::Permute>(); });
  if (leader == inputs.end()) {
    return std::nullopt;
  }
  const ir::Dims axes = leader->node().as<ir::Permute>()->axes;
  const std::optional<ir::Op> op = before_permute(node, axes);
  if (!op) {
    return std::nullopt;
  }
  for (Value& input : inputs) {
    const bool is_fill = input.rank() == 0;
    input = is_fill ? input : permute_back(input, ir::inverse_axes(axes));
  }
  return permute(emit(*op, inputs), axes);
}

}  // namespace

ir::Graph sink_permutes(const ir::Graph& graph) {
  return rewrite(graph, [&](ir::Graph& /*result*/, ir::ValueId old, const Values& inputs) {
    return sink(graph[old], inputs);
  });
}

}  // namespace envoi::passes
