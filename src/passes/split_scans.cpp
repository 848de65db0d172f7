#include "ir/bounds.h"
#include "ir/rewrite.h"
#include "passes/optimize.h"

namespace envoi::passes {
namespace {

using ir::Value;

constexpr std::int64_t kChunk = 4096;
/// A shorter row takes less time than the two launches that splitting adds.
constexpr std::int64_t kShortestLongRow = 16 * kChunk;
/// About the multiprocessors of a GPU, which so many rows fill by themselves.
constexpr std::int64_t kEnoughRows = 128;

bool has_few_long_rows(const ir::Node& node) {
  if (!node.is<ir::Scan>() || node.type.dtype == DType::Bool) {
    return false;
  }
  const ir::Shape& shape = node.type.shape;
  const ir::Size rows = ir::product(std::span(shape).first(shape.size() - 1));
  return estimate(shape.back()) >= kShortestLongRow && estimate(rows) < kEnoughRows;
}

ir::ElementOp step_of(ir::Reduction kind) {
  switch (kind) {
    case ir::Reduction::Sum:
      return ir::ElementOp::Add;
    case ir::Reduction::Product:
      return ir::ElementOp::Multiply;
    case ir::Reduction::Minimum:
      return ir::ElementOp::Minimum;
    default:
      return ir::ElementOp::Maximum;
  }
}

/// Adds zeros along one axis.
Value extend(Value x, std::int64_t axis, const ir::Size& before, const ir::Size& after) {
  ir::Shape lower(x.rank());
  ir::Shape upper(x.rank());
  lower[axis] = before;
  upper[axis] = after;
  return pad(x, lower, upper, {x.dtype(), 0});
}

Value scan_in_chunks(const ir::Scan& op, Value x) {
  const std::int64_t axis = x.rank() - 1;
  const ir::Size length = x.shape().back();
  const ir::Size count = floor_divide(length + (kChunk - 1), kChunk);
  const auto with_last = [&](const ir::Shape& sizes) {
    ir::Shape shape(x.shape().begin(), x.shape().end() - 1);
    shape.insert(shape.end(), sizes.begin(), sizes.end());
    return shape;
  };
  // Only what is cut off again comes after the zeros.
  const Value padded = extend(x, axis, 0, count * kChunk - length);
  const Value narrow = reshape(padded, with_last({count, kChunk}));
  const DType dtype = ir::is_half(x.dtype()) ? DType::Float32 : x.dtype();
  const Value chunks = cast(narrow, dtype);

  const Value totals = reshape(reduce(op.kind, chunks, {axis + 1}), with_last({count}));
  const Value earlier = slice(extend(emit(op, {totals}), axis, 1, 0), axis, 0, count);
  const Value carried = broadcast(reshape(earlier, with_last({count, 1})), chunks.shape());
  const Value within = emit(op, {chunks});
  const Value chunk = coordinates(x.graph(), chunks.shape(), axis);
  const Value whole =
      select(equal(chunk, full_like(chunk, 0)), within, apply(step_of(op.kind), {carried, within}));
  return slice(reshape(cast(whole, x.dtype()), with_last({count * kChunk})), axis, 0, length);
}

}  // namespace

ir::Graph split_scans(const ir::Graph& graph) {
  const auto split = [](const ir::Node& node, const ir::Values& inputs) {
    return scan_in_chunks(*node.as<ir::Scan>(), inputs[0]);
  };
  return rewrite_matching(graph, has_few_long_rows, split);
}

}  // namespace envoi::passes
