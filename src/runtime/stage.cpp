#include "runtime/stage.h"

#include <algorithm>
#include <set>
#include <utility>

#include "passes/autocast.h"
#include "passes/float8_products.h"
#include "recipes/elementwise.h"
#include "recipes/float8.h"
#include "runtime/drivers.h"

namespace envoi::runtime {
namespace {

/// Folds constants for every device. A device of its own for each graph keeps no weight alive.
ir::Bytes evaluate_on_cpu(const ir::Graph& graph) {
  const std::unique_ptr<Device> cpu = open_device("cpu", {.threads = 1});
  const ir::Graph specialized = passes::specialize(recipes::expand_float8_codes(graph), {}, {});
  const BufferPtr result = cpu->plan(specialized, {})->run({}, nullptr).at(0);
  return {result, static_cast<const std::byte*>(result->data())};
}

/// A device sees a complex array as a real one with a last axis of 2.
passes::Layout real_layout(const Array& array) {
  passes::Layout layout = array.layout;
  if (ir::is_complex(array.dtype)) {
    for (std::int64_t& stride : layout.strides) {
      stride *= 2;
    }
    if (!layout.is_dense()) {
      layout.strides.push_back(1);
    }
    layout.dims.push_back(2);
  }
  return layout;
}

ir::Graph fold_for_sizes(const ir::Graph& specialized) {
  return passes::simplify(passes::fold_constants(passes::simplify(specialized), evaluate_on_cpu));
}

std::size_t bytes_of_new_weights(const ir::Graph& graph, const ir::Graph& before) {
  std::set<ir::WeightPtr> seen;
  const auto add_weights = [&](const ir::Graph& holder) {
    std::size_t bytes = 0;
    for (const ir::Node& node : holder) {
      const auto* constant = node.as<ir::Constant>();
      bytes += constant != nullptr && seen.insert(constant->weight).second ? node.type.bytes() : 0;
    }
    return bytes;
  };
  add_weights(before);
  return add_weights(graph);
}

}  // namespace

Stage make_stage(const ir::Graph& graph, std::vector<Donation> donations, Device& device,
                 DType precision) {
  Stage stage;
  for (ir::ValueId input = 0; input < graph.input_count(); ++input) {
    stage.input_types.push_back(graph[input].type);
  }
  for (const ir::ValueId output : graph.outputs()) {
    stage.output_dtypes.push_back(graph[output].type.dtype);
  }
  const ir::Graph expanded = device.multiplies_float8()
                                 ? recipes::expand_elementwise(passes::expose_float8_codes(graph))
                                 : recipes::expand_elementwise(graph);
  stage.graph = device.optimize(expanded, evaluate_on_cpu);
  if (precision == DType::BFloat16) {
    stage.graph = device.optimize(passes::autocast_to_bfloat16(stage.graph), evaluate_on_cpu);
  } else if (precision == DType::Int8) {
    stage.graph = passes::round_rows_to_int8(stage.graph);
  }
  for (const ir::Node& node : stage.graph) {
    collect_symbols(node.op, stage.symbols);
  }
  stage.donations = std::move(donations);
  return stage;
}

passes::CallSizes sizes_of(const Stage& stage, std::span<const Array> inputs,
                           const ir::Bindings& bindings) {
  passes::CallSizes call;
  for (const ir::SymbolId symbol : stage.symbols) {
    call.bindings.resize(std::max<std::size_t>(call.bindings.size(), symbol + 1));
    call.bindings[symbol] = ir::Size::symbol(symbol).evaluate(bindings);
  }
  call.inputs.resize(inputs.size());
  std::ranges::transform(inputs, call.inputs.begin(), real_layout);
  return call;
}

ir::Graph specialize(const Stage& stage, const passes::CallSizes& call) {
  ir::Graph graph = passes::specialize(stage.graph, call.bindings, call.inputs);
  return stage.symbols.empty() ? graph : passes::fold_scalars(graph, evaluate_on_cpu);
}

OwnPlan plan_own(const ir::Graph& specialized, std::span<const Donation> donations,
                 Device& device) {
  // Folding saves a few small kernels, which matters only where each is a launch. Its passes would
  // not leave empty values in the one form that devices expect.
  const auto is_empty = [](const ir::Node& node) { return node.type.count() == 0; };
  const bool folds =
      device.planning() == Planning::Compiling && std::ranges::none_of(specialized, is_empty);
  const ir::Graph graph = folds ? fold_for_sizes(specialized) : specialized;
  std::unique_ptr<Plan> plan = device.plan(graph, donations);
  const std::size_t held_bytes = plan->held_bytes() + bytes_of_new_weights(graph, specialized);
  return {std::move(plan), held_bytes};
}

std::shared_ptr<PlannedRange> plan_range(const Stage& stage, const passes::CallSizes& call,
                                         std::span<const ir::Symbol> declared,
                                         passes::SizeRange::Fit fit, Device& device) {
  // Literal sizes give the clearest message for a rule that is broken.
  passes::specialize(stage.graph, call.bindings, call.inputs);
  try {
    passes::SizeRange range(stage.graph, call, declared, fit);
    while (true) {
      const ir::Graph graph = range.specialize(stage.graph);
      if (range.is_one_call()) {
        return nullptr;
      }
      try {
        std::unique_ptr<RangePlan> plan =
            device.plan_range(graph, stage.donations, range.conditions());
        return std::make_shared<PlannedRange>(
            PlannedRange{std::move(range), std::move(plan), output_shapes(graph)});
      } catch (const ir::NotLiteral& error) {
        range.fix(error.symbols);
      }
    }
  } catch (const ir::SizeOverflow&) {
    // An expression outgrew 64 bits or the limit on terms, which the numbers themselves did not.
    return nullptr;
  }
}

std::vector<ir::Shape> output_shapes(const ir::Graph& graph) {
  std::vector<ir::Shape> shapes;
  shapes.reserve(graph.outputs().size());
  for (const ir::ValueId output : graph.outputs()) {
    shapes.push_back(graph[output].type.shape);
  }
  return shapes;
}

}  // namespace envoi::runtime
