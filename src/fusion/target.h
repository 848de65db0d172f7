#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "fusion/follower.h"
#include "fusion/schedule.h"

namespace envoi::fusion {

/// What becomes of the elementwise work on an anchor's result.
enum class Epilogue : std::uint8_t {
  /// The anchor stores its result as the graph types it.
  None,
  /// The anchor's kernel does it.
  Fused,
  /// A library runs the anchor, and a step of its own does the rest. A result that a sum follows
  /// reaches that step unrounded.
  Separate,
};

/// What a device's kernels can do. A schedule asks for nothing else.
class Target {
 public:
  virtual ~Target() = default;

  /// Which of the device's kernels runs the anchor, for a device that chooses by the graph.
  [[nodiscard]] virtual int route(const ir::Graph& /*graph*/, const ir::Node& /*anchor*/) const {
    return 0;
  }

  /// What the anchor's kernel reads for an operand: that, or the bytes that it was widened from.
  [[nodiscard]] virtual ir::ValueId operand(const ir::Graph& /*graph*/, const ir::Node& anchor,
                                            std::size_t position) const {
    return anchor.inputs[position];
  }

  [[nodiscard]] virtual Epilogue epilogue(const ir::Graph& graph, const ir::Node& anchor) const = 0;

  /// Whether the anchor can read its operand `position` as `view`. If not, it gets a dense copy.
  [[nodiscard]] virtual bool reads(const ir::Graph& graph, const ir::Node& anchor,
                                   std::size_t position, const View& view) const = 0;

  /// Whether a Concat or Pad takes a step for each operand. Else it is computed inside its
  /// consumer, which evaluates every operand for each element. `is_stored` says that it goes to
  /// memory anyway.
  [[nodiscard]] virtual bool writes_in_parts(const ir::Node& node, bool is_stored) const = 0;

  /// Whether the node is a Concat that is written in parts, and inside which its operands may lie,
  /// as placement.h says. A step may then load other elements of the buffer that it stores to.
  [[nodiscard]] virtual bool holds_operands(const ir::Graph& /*graph*/,
                                            const ir::Node& /*node*/) const {
    return false;
  }

  /// Whether an epilogue can leave out some of its anchor's result. Its Store then has a second
  /// operand, and happens only where that is true.
  [[nodiscard]] virtual bool crops() const { return false; }

  /// Whether a Gather of short slices can compute its data, where strides do not describe that.
  [[nodiscard]] virtual bool gathers_from_formulas() const = 0;

  /// Whether the anchor is a norm that group_norm.h describes, and runs with its channels last. Its
  /// step then has no operands, the extents [pictures, pixels, groups], and a row for each pixel.
  [[nodiscard]] virtual bool runs_as_group_norm(const ir::Graph& /*graph*/,
                                                const ir::Node& /*anchor*/) const {
    return false;
  }

  /// Whether the step is a GEMV whose kernel can also run norms, as join.h says.
  [[nodiscard]] virtual bool takes_in_norm(const Step& /*step*/) const { return false; }

  /// Whether the step's kernel can run any follower, and whether it should run this one.
  [[nodiscard]] virtual bool leads(const Step& /*step*/) const { return false; }
  [[nodiscard]] virtual bool takes_in(const Step& /*leader*/, const Follower& /*follower*/) const {
    return false;
  }

  /// Whether a GEMV's kernel can end with these steps: norms of its result, each with its
  /// followers.
  [[nodiscard]] virtual bool takes_in_trailers(std::span<const Step> /*trailers*/) const {
    return false;
  }

  /// Whether the step writes nothing to an input once a check has failed.
  [[nodiscard]] virtual bool heeds_checks(const Step& /*step*/) const { return true; }
};

}  // namespace envoi::fusion
