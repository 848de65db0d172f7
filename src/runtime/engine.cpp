#include "runtime/engine.h"

#include <map>
#include <utility>

#include "runtime/drivers.h"

namespace envoi::runtime {

Engine::Engine(const std::string& device)
    : name_(device),
      eager_(open_device(device, {}), Executor::Fit::Close),
      traced_(open_device(device, {})),
      space_(eager_.device().space()) {}

Engine& Engine::of(const std::string& device) {
  static Turns turns;
  // Never destroyed, since arrays and functions may be dropped after static objects are.
  static auto& engines = *new std::map<std::string, Engine*>();
  const std::string name = resolve_device(device);
  const std::scoped_lock lock(turns);
  if (!engines.contains(name)) {
    engines.emplace(name, new Engine(name));
  }
  return *engines.at(name);
}

Tensor Engine::copy_to(const Tensor& source, Space space) {
  const Array original = borrow(source);
  Device& device = eager_.device();
  const std::scoped_lock lock(turns_);
  if (space != space_) {
    return to_tensor(original, space, device, nullptr);
  }
  const Array copy{source.dtype, original.layout,
                   device.allocate(original.buffer->bytes(), nullptr)};
  write_back(copy, original, device, nullptr);
  return to_tensor(copy, space, device, nullptr);
}

void Engine::copy(const Tensor& target, const Tensor& source) {
  const std::scoped_lock lock(turns_);
  write_back(borrow(target), borrow(source), eager_.device(), nullptr);
}

Function::Function(Engine& engine, const ir::Graph& graph, Kind kind)
    : engine_(engine), executor_(kind == Kind::Traced ? engine.traced_ : engine.eager_) {
  const std::scoped_lock lock(engine_.turns_);
  stage_ = make_stage(graph, std::vector<Donation>(kind == Kind::InPlace ? 1 : 0, {0, 0}),
                      executor_.device());
}

Function::~Function() {
  if (engine_.turns_.is_abandoned()) {
    return;
  }
  const std::scoped_lock lock(engine_.turns_);
  maps_.clear();
  executor_.forget(stage_);
}

std::vector<Tensor> Function::run(std::span<const Tensor* const> inputs,
                                  const ir::Bindings& sizes) try {
  std::vector<Array> arrays;
  arrays.reserve(inputs.size());
  for (const Tensor* input : inputs) {
    arrays.push_back(borrow(*input));
  }
  const std::scoped_lock lock(engine_.turns_);
  executor_.begin_call();
  const std::vector<Array> outputs = executor_.run(stage_, std::move(arrays), {sizes}, nullptr);
  // A device is free to turn a donation down.
  if (!stage_.donations.empty() && outputs[0].buffer->data() != inputs[0]->data) {
    write_back(borrow(*inputs[0]), outputs[0], executor_.device(), nullptr);
  }
  std::vector<Tensor> results;
  results.reserve(outputs.size());
  for (const Array& output : std::span(outputs).subspan(stage_.donations.size())) {
    results.push_back(to_tensor(output, engine_.space(), executor_.device(), nullptr));
  }
  return results;
} catch (const ir::GraphError& error) {
  throw InputError(error.what());
}

BufferPtr Function::run_map(std::span<const void* const> inputs, unsigned singles,
                            std::int64_t length) {
  const std::scoped_lock lock(engine_.turns_);
  maps_.resize(std::size_t{1} << inputs.size());
  std::optional<std::unique_ptr<Map>>& map = maps_[singles];
  if (!map) {
    map = plan_map(singles);
  }
  return *map == nullptr ? nullptr : (*map)->run(inputs, length);
}

std::unique_ptr<Map> Function::plan_map(unsigned singles) {
  const ir::Size length = ir::Size::bounded_symbol(0, 1, ir::Symbol().max);
  std::vector<passes::SymbolicLayout> inputs;
  for (const ir::Type& type : stage_.input_types) {
    passes::SymbolicLayout input{{length}};
    if (ir::is_complex(type.dtype)) {
      input.dims.emplace_back(2);
    }
    if ((singles >> inputs.size() & 1U) != 0) {
      input.strides = {0, 1};
      input.strides.resize(input.dims.size());
      input.runs_backward.resize(input.dims.size());
    }
    inputs.push_back(std::move(input));
  }
  // An elementwise graph relies on nothing.
  ir::Conditions conditions({1});
  return executor_.device().plan_map(
      passes::specialize(stage_.graph, {&length, 1}, inputs, conditions));
}

std::string Function::describe_last_run() const {
  const std::scoped_lock lock(engine_.turns_);
  return executor_.describe_call();
}

}  // namespace envoi::runtime
