#include "runtime/executor.h"

#include <algorithm>

#include "recipes/elementwise.h"
#include "runtime/drivers.h"

namespace envoi::runtime {
namespace {

/// Folds constants for every device. A device of its own for each graph keeps no weight alive.
ir::Bytes evaluate_on_cpu(const ir::Graph& graph) {
  const std::unique_ptr<Device> cpu = open_device("cpu", {.threads = 1});
  const BufferPtr result = cpu->plan(passes::specialize(graph, {}, {}), {})->run({}, nullptr).at(0);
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

}  // namespace

ir::Graph specialize(const Stage& stage, std::span<const Array> inputs,
                     const ir::Bindings& bindings) {
  std::vector<passes::Layout> layouts(inputs.size());
  std::ranges::transform(inputs, layouts.begin(), real_layout);
  return passes::specialize(stage.graph, bindings, layouts);
}

Stage Executor::prepare(const ir::Graph& graph, std::vector<Donation> donations) {
  Stage stage;
  for (const ir::ValueId output : graph.outputs()) {
    stage.output_dtypes.push_back(graph[output].type.dtype);
  }
  stage.graph = device_->optimize(recipes::expand_elementwise(graph), evaluate_on_cpu);
  for (const ir::Node& node : stage.graph) {
    if (!node.is<ir::Input>()) {
      collect_symbols(node.op, stage.symbols);
    }
  }
  stage.donations = std::move(donations);
  return stage;
}

std::vector<Array> Executor::run(const Stage& stage, std::vector<Array> inputs,
                                 const ir::Bindings& bindings, Stream stream) {
  const Entry& entry = find_plan(stage, inputs, bindings);
  std::vector<BufferPtr> buffers;
  buffers.reserve(inputs.size());
  for (Array& input : inputs) {
    buffers.push_back(to_device(std::move(input), *device_, stream).buffer);
  }
  for (const Donation& donation : stage.donations) {
    // A ReadSize hands on its operand, so a state can come in twice.
    BufferPtr& donated = buffers[donation.input];
    if (donated->bytes() > 0 && std::ranges::count(buffers, donated) > 1) {
      BufferPtr copy = device_->allocate(donated->bytes(), stream);
      device_->copy(*copy, *donated, stream);
      donated = std::move(copy);
    }
  }
  std::vector<BufferPtr> results = profile_ == nullptr
                                       ? entry.plan->run(buffers, stream)
                                       : entry.plan->run_timed(buffers, stream, *profile_);
  std::vector<Array> outputs;
  outputs.reserve(results.size());
  for (std::size_t output = 0; output < results.size(); ++output) {
    outputs.push_back(
        {stage.output_dtypes[output], {entry.output_dims[output]}, std::move(results[output])});
  }
  return outputs;
}

Executor::Entry& Executor::find_plan(const Stage& stage, const std::vector<Array>& inputs,
                                     const ir::Bindings& bindings) {
  Key key{&stage, {}};
  std::vector<std::int64_t>& numbers = key.second;
  numbers.reserve(stage.symbols.size() + 8 * inputs.size());
  for (const ir::SymbolId symbol : stage.symbols) {
    numbers.push_back(ir::Size::symbol(symbol).evaluate(bindings));
  }
  for (const Array& input : inputs) {
    for (const ir::Dims* list : {&input.layout.dims, &input.layout.strides}) {
      numbers.push_back(std::ssize(*list));
      numbers.insert(numbers.end(), list->begin(), list->end());
    }
  }

  if (const auto found = index_.find(key); found != index_.end()) {
    plans_.splice(plans_.end(), plans_, found->second);
  } else {
    ir::Graph graph = specialize(stage, inputs, bindings);
    if (!stage.symbols.empty()) {
      graph = passes::fold_scalars(graph, evaluate_on_cpu);
    }
    Entry entry{key, device_->plan(graph, stage.donations), {}};
    for (std::size_t output = 0; output < graph.outputs().size(); ++output) {
      entry.output_dims.push_back(graph[graph.outputs()[output]].type.dims());
      if (ir::is_complex(stage.output_dtypes[output])) {
        entry.output_dims.back().pop_back();
      }
    }
    index_.emplace(std::move(key), plans_.insert(plans_.end(), std::move(entry)));
    evict_old_plans();
  }
  plans_.back().last_call = call_;
  return plans_.back();
}

void Executor::evict_old_plans() {
  std::size_t held = 0;
  for (const Entry& entry : plans_) {
    held += entry.plan->held_bytes();
  }
  while (plans_.size() > 1 && (held > kMaxPlanBytes || plans_.size() > kMaxPlans)) {
    held -= plans_.front().plan->held_bytes();
    index_.erase(plans_.front().key);
    plans_.pop_front();
  }
}

void Executor::forget(Stage& stage) {
  auto entry = index_.lower_bound({&stage, {}});
  while (entry != index_.end() && entry->first.first == &stage) {
    plans_.erase(entry->second);
    entry = index_.erase(entry);
  }
  stage = {};
  device_->sweep();
}

std::string Executor::describe_call() const {
  std::string description;
  for (const Entry& entry : plans_) {
    if (entry.last_call == call_) {
      description += entry.plan->describe();
    }
  }
  return description;
}

}  // namespace envoi::runtime
