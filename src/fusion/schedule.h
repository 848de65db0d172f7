#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "fusion/kernel.h"
#include "ir/graph.h"

/// Groups the nodes of a graph into as few steps as pay, for the devices that fuse.
namespace envoi::fusion {

struct Buffer {
  enum class Kind : std::uint8_t { Input, Constant, Temporary, Output };

  Kind kind = Kind::Temporary;
  DType dtype = DType::Float32;
  std::int64_t count = 0;
  /// For an Input, which of the graph's.
  std::size_t input = 0;
  /// For a Constant.
  ir::WeightPtr weight = nullptr;

  [[nodiscard]] std::size_t bytes() const {
    return static_cast<std::size_t>(count) * dtype_size(dtype);
  }
};

/// An operand in memory. Strides are in elements: 0 where it is broadcast, and never negative. An
/// axis of size 1 has the stride that would make it dense with the axis after it.
struct View {
  BufferId buffer = -1;
  DType dtype = DType::Float32;
  std::int64_t offset = 0;
  ir::Dims dims;
  ir::Dims strides;

  [[nodiscard]] bool is_dense() const { return strides == ir::row_major_strides(dims); }
};

/// A Reduce, seen as that of the middle axis of [outer, length, inner].
struct ReductionExtents {
  std::int64_t outer = 1;
  std::int64_t length = 1;
  std::int64_t inner = 1;
};

/// An operator that cannot be computed element by element (the anchor), with the views and
/// elementwise nodes before and after it; or such nodes alone.
///
///   anchor                         prologue grid            body grid
///   none                           -                        any
///   Reduce, inner == 1             outer x length           1 x outer
///   Reduce, inner > 1              (outer length) x inner   outer x inner
///   Scan, ArgSort, Softmax, norms  leading axes x last      the same
///   TopK, Eliminate                leading axes x last      leading axes x last
///   matmuls, Convolution, Pool     -                        leading axes x last
///   Distance, Fft                  -                        leading axes x last
///   Attention, CachedAttention     -                        (B L) x (H E)
struct Step {
  std::optional<ir::Op> anchor;
  /// The type of the anchor's result. The body takes it in the compute type, unrounded.
  ir::Type result;
  /// Computes the anchor's first operand.
  std::optional<Kernel> prologue;
  /// The anchor's other operands: all of them, where there is no prologue. A Matmul by a 2-D right
  /// operand has a 2-D left one.
  std::vector<View> operands;
  ReductionExtents extents;
  /// Ends in the step's Store. It may load the very element that it stores, and no other element of
  /// that buffer.
  Kernel body;
  /// The body is a Scatter: it leaves some elements as they are and may store others many times.
  bool scatters = false;
  /// A device runs it in one kernel with the step before it, so their buffers live together.
  bool joins_previous = false;

  [[nodiscard]] BufferId target() const { return body.code.back().buffer; }
  /// Whether the body only stores the anchor's result, densely and in its own dtype.
  [[nodiscard]] bool stores_anchor_directly() const;
  /// Whether the body stores each element at its own place in the grid.
  [[nodiscard]] bool stores_densely() const;
  [[nodiscard]] bool can_fail() const;
  /// Every buffer that the step loads, each once.
  [[nodiscard]] std::vector<BufferId> sources() const;
};

struct Schedule {
  std::vector<Buffer> buffers;
  /// In an order in which they can run. Several steps write one buffer for a Concat, Pad or
  /// Scatter.
  std::vector<Step> steps;
  /// For each output of the graph, an Output buffer of its own or the Input donated to it.
  std::vector<BufferId> outputs;
  std::vector<std::string> messages;
};

/// What a device's kernels can do.
class Target {
 public:
  virtual ~Target() = default;

  /// Whether the anchor's step may have a body that does more than store the result.
  [[nodiscard]] virtual bool fuses_epilogue(const ir::Graph& graph,
                                            const ir::Node& anchor) const = 0;

  /// Whether the anchor can read its operand `position` as `view`. If not, it gets a dense copy.
  [[nodiscard]] virtual bool reads(const ir::Node& anchor, std::size_t position,
                                   const View& view) const = 0;

  /// Whether a Concat or Pad takes a step for each operand. Else it is computed inside its
  /// consumer, which evaluates every operand for each element. `is_stored` says that it goes to
  /// memory anyway.
  [[nodiscard]] virtual bool writes_in_parts(const ir::Node& node, bool is_stored) const = 0;

  /// Whether a Gather of short slices can compute its data, where strides do not describe that.
  [[nodiscard]] virtual bool gathers_from_formulas() const = 0;
};

/// An input that the schedule may overwrite with an output: (input, output).
using Reuse = std::pair<std::size_t, std::size_t>;

/// `graph` is what Device::plan gets, less the composites that the device has no kernel for.
Schedule make_schedule(const ir::Graph& graph, const Target& target, std::span<const Reuse> reuses);

/// One line, such as "matmul float32[128, 768] + add gelu".
std::string summary(const Step& step);
std::string to_string(const Schedule& schedule);

}  // namespace envoi::fusion
