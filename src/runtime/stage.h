#pragma once

#include <memory>
#include <span>
#include <vector>

#include "passes/size_range.h"
#include "runtime/array.h"

namespace envoi::runtime {

/// A graph without host operators, optimized for a device and ready to be planned.
struct Stage {
  ir::Graph graph;
  /// Of the graph before complex values were split, which is how arrays are typed between plans.
  std::vector<ir::Type> input_types;
  std::vector<DType> output_dtypes;
  /// The symbols that its plans depend on.
  std::vector<ir::SymbolId> symbols;
  std::vector<Donation> donations;
  /// Whether sizes that keep coming should get a plan of their own.
  bool specializes = true;
};

/// `precision` is that of LoadOptions.
Stage make_stage(const ir::Graph& graph, std::vector<Donation> donations, Device& device,
                 DType precision = DType::Float32);

/// The values of a method's symbols in one call, and their declared bounds if they have any.
struct Symbols {
  const ir::Bindings& values;
  std::span<const ir::Symbol> declared = {};
};

/// The sizes of a call as the stage's graph sees them.
passes::CallSizes sizes_of(const Stage& stage, std::span<const Array> inputs,
                           const ir::Bindings& bindings);

/// The stage's graph with literal sizes. Throws GraphError if they break a shape rule.
ir::Graph specialize(const Stage& stage, const passes::CallSizes& call);

/// A plan for one set of sizes, in place of a bound one.
struct OwnPlan {
  std::unique_ptr<Plan> plan;
  /// With the constants that were folded for it.
  std::size_t held_bytes = 0;
};

/// Plans such a graph for sizes that will keep coming. It may fold and keep what became constant
/// with them, such as positions and masks.
OwnPlan plan_own(const ir::Graph& specialized, std::span<const Donation> donations, Device& device);

/// A device's plan for a range of calls.
struct PlannedRange {
  passes::SizeRange range;
  std::unique_ptr<RangePlan> plan;
  std::vector<ir::Shape> output_shapes;
};

/// Plans for as many calls like this one as can share a plan. Null if no other can. Throws
/// GraphError if the call's sizes break a shape rule.
std::shared_ptr<PlannedRange> plan_range(const Stage& stage, const passes::CallSizes& call,
                                         std::span<const ir::Symbol> declared,
                                         passes::SizeRange::Fit fit, Device& device);

std::vector<ir::Shape> output_shapes(const ir::Graph& graph);

}  // namespace envoi::runtime
