#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fusion/kernel.h"
#include "fusion/reuse.h"
#include "ir/graph.h"

/// Groups the nodes of a graph into as few steps as pay, for the devices that fuse.
namespace envoi::fusion {

enum class BufferKind : std::uint8_t { Input, Constant, Temporary, Output };

template <class Number>
struct BasicBuffer {
  using Kind = BufferKind;

  Kind kind = Kind::Temporary;
  DType dtype = DType::Float32;
  Number count = 0;
  /// For an Input, which of the graph's.
  std::size_t input = 0;
  /// For a Constant.
  ir::WeightPtr weight = nullptr;

  [[nodiscard]] Number bytes() const {
    return count * static_cast<std::int64_t>(dtype_size(dtype));
  }
};

/// An operand in memory. Strides are in elements: 0 where it is broadcast, and never negative. An
/// axis of size 1 has the stride that would make it dense with the axis after it.
template <class Number>
struct BasicView {
  BufferId buffer = -1;
  DType dtype = DType::Float32;
  Number offset = 0;
  std::vector<Number> dims;
  std::vector<Number> strides;

  [[nodiscard]] bool is_dense() const { return strides == ir::row_major_strides(dims); }
};

/// A Reduce, seen as that of the middle axis of [outer, length, inner].
template <class Number>
struct BasicReductionExtents {
  Number outer = 1;
  Number length = 1;
  Number inner = 1;
};

/// An operator that cannot be computed element by element (the anchor), with the views and
/// elementwise nodes before and after it; or such nodes alone.
///
///   anchor                         prologue grid            body grid
///   none                           -                        any
///   Reduce, inner == 1             outer x length           1 x outer
///   Reduce, otherwise              (outer length) x inner   outer x inner
///   Scan, ArgSort, Softmax, norms  leading axes x last      the same
///   TopK, Eliminate                leading axes x last      leading axes x last
///   matmuls, Convolution, Pool     -                        leading axes x last
///   Distance, Fft                  -                        leading axes x last
///   Attention, CachedAttention     -                        (B L) x (H E)
///   PagedAttention                 -                        T x (H E)
///   the recurrences                -                        (T + S K) x (H V)
template <class Number>
struct BasicStep {
  std::optional<ir::Op> anchor;
  /// The type of the anchor's result. The body takes it in the compute type, unrounded.
  ir::Type result;
  /// Computes the anchor's first operand.
  std::optional<BasicKernel<Number>> prologue;
  /// The anchor's other operands: all of them, where there is no prologue. A Matmul by a 2-D right
  /// operand has a 2-D left one, and a GatherMatmul has 2-D rows and experts.
  std::vector<BasicView<Number>> operands;
  BasicReductionExtents<Number> extents;
  /// Ends in the step's Store. It may load the very element that it stores, and no other element of
  /// that buffer, unless the target `holds_operands`.
  BasicKernel<Number> body;
  /// The body is a Scatter: it leaves some elements as they are and may store others many times.
  bool scatters = false;
  /// A device runs it in one kernel with the step before it, so their buffers live together.
  bool joins_previous = false;
  /// What Target::route gave for the anchor.
  int route = 0;
  /// Those of the nodes that it computes, with the anchor's first.
  ir::Origins origins;

  [[nodiscard]] BufferId target() const { return body.code.back().buffer; }
  /// Whether the body only stores the anchor's result, densely and in its own dtype.
  [[nodiscard]] bool stores_anchor_directly() const;
  /// Whether the body stores each element at its own place in the grid.
  [[nodiscard]] bool stores_densely() const;
  [[nodiscard]] bool can_fail() const;
  /// Every buffer that the step loads, each once.
  [[nodiscard]] std::vector<BufferId> sources() const;
};

template <class Number>
struct BasicSchedule {
  std::vector<BasicBuffer<Number>> buffers;
  /// In an order in which they can run. Several steps write one buffer for a Concat, Pad or
  /// Scatter.
  std::vector<BasicStep<Number>> steps;
  /// For each output of the graph, an Output buffer of its own or the Input donated to it.
  std::vector<BufferId> outputs;
  std::vector<std::string> messages;
};

using Buffer = BasicBuffer<ir::Size>;
using View = BasicView<ir::Size>;
using ReductionExtents = BasicReductionExtents<ir::Size>;
using Step = BasicStep<ir::Size>;
using Schedule = BasicSchedule<ir::Size>;

class Target;

/// `graph` is what a device is asked to plan, less the composites that it has no kernel for.
Schedule make_schedule(const ir::Graph& graph, const Target& target, std::span<const Reuse> reuses);

/// One line, such as "matmul float32[128, 768] + add gelu".
template <class Number>
std::string summary(const BasicStep<Number>& step);

}  // namespace envoi::fusion

namespace envoi::bound {

using Buffer = fusion::BasicBuffer<std::int64_t>;
using View = fusion::BasicView<std::int64_t>;
using ReductionExtents = fusion::BasicReductionExtents<std::int64_t>;
using Step = fusion::BasicStep<std::int64_t>;
using Schedule = fusion::BasicSchedule<std::int64_t>;

/// Each is as if it had been made for these sizes. Their types and operators hold only literals.
View bind(const fusion::View& view, const ir::Bindings& bindings);
Step bind(const fusion::Step& step, const ir::Bindings& bindings);
Schedule bind(const fusion::Schedule& schedule, const ir::Bindings& bindings);

}  // namespace envoi::bound
