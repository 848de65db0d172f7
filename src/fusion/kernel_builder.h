#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "fusion/kernel.h"
#include "fusion/placement.h"
#include "ir/graph.h"

namespace envoi::fusion {

/// What the kernels of one schedule share.
struct KernelContext {
  const ir::Graph& graph;
  /// For each value, its buffer, or -1 if it has none and must be computed.
  const std::vector<BufferId>& buffers;
  const Placements& placements;
  std::vector<std::string>& messages;
};

/// Writes the instructions that compute single elements of a graph's values. An int here is the
/// position of an instruction.
class KernelBuilder {
 public:
  KernelBuilder(const KernelContext& context, const ir::Size& rows, const ir::Size& columns);

  /// The row-major position of (row, column) in the grid.
  [[nodiscard]] Index position() const;

  /// Every use of `value` then means the element that the step's anchor gives.
  void set_anchor(ir::ValueId value) { anchor_ = value; }

  /// Where a Permute, a Roll or a Slice after the anchor puts its operand's element at `position`.
  /// If a Slice leaves that out, the kernel stores nothing for it.
  Index follow(ir::ValueId view, const Index& position);

  /// Loads the value if it has a buffer, else computes it.
  int element(ir::ValueId value, const Index& position);
  /// The element with no more precision than its dtype has.
  int rounded_element(ir::ValueId value, const Index& position);
  /// Computes the value, even if it has a buffer.
  int compute(ir::ValueId value, const Index& position);

  /// Where in the data of a Gather or Scatter the element at `position` of its slices lies.
  /// `first` is the operand that holds its first index.
  Index indexed_position(const ir::Node& node, std::size_t first, const Index& position);

  Kernel finish_with_value(int value) &&;
  Kernel finish_with_store(int value, ir::ValueId target, const Index& position,
                           ir::Combine combine = ir::Combine::Replace) &&;

 private:
  int append(Instruction instruction);
  int apply(ir::ElementOp op, DType dtype, std::vector<int> operands);
  int literal(const ir::Literal& literal);
  int convert(const ir::Node& node, const Index& position);
  int elementwise(const ir::Node& node, const Index& position);
  int scale_shift(const ir::Node& node, const Index& position);
  int check(const ir::Node& node, const Index& position);
  int pad(const ir::Node& node, const Index& position);
  int concat(const ir::Node& node, const Index& position);
  int in_range(const Index& index, const ir::Size& extent);
  Index coordinate(ir::ValueId indices, Index position, const ir::Size& extent);

  const KernelContext& context_;
  const ir::Graph& graph_;
  Kernel kernel_;
  std::optional<ir::ValueId> anchor_;
  /// For each view that was followed, the positions in its operand and in its result.
  std::unordered_map<ir::ValueId, std::pair<Index, Index>> followed_;
  /// The instruction that tells whether every such Slice keeps the element.
  std::optional<int> is_kept_;
  std::unordered_map<ir::ValueId, std::vector<std::pair<Index, int>>> built_;
};

}  // namespace envoi::fusion
