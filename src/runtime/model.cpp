#include "envoi/model.h"

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <new>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "runtime/contents.h"
#include "runtime/model_group.h"
#include "runtime/overlap.h"
#include "runtime/state.h"

namespace envoi {
namespace {

using runtime::Array;
using runtime::writes_state;
using RoleKind = ir::OutputRole::Kind;

void require_input_count(const ir::Method& method, std::size_t count) {
  if (count == method.input_names.size()) {
    return;
  }
  std::string names;
  for (const std::string& name : method.input_names) {
    names += (names.empty() ? "" : ", ") + name;
  }
  throw InputError(ir::text(method.name, ": expected ", method.input_names.size(), " inputs (",
                            names, "), got ", count));
}

/// The graph reads every input as it was before the call, where PyTorch would see the change.
void require_written_inputs_apart(const ir::Method& method, const std::vector<Array>& inputs) {
  for (const ir::OutputRole& role : method.output_roles) {
    if (role.kind != RoleKind::WriteInput || writes_state(method, role)) {
      continue;
    }
    if (runtime::overlaps_itself(inputs[role.input])) {
      throw InputError(ir::text("input '", method.input_names[role.input],
                                "' is changed by the model, so its elements cannot share memory"));
    }
    for (std::size_t other = 0; other < inputs.size(); ++other) {
      if (other != role.input && runtime::overlap(inputs[role.input], inputs[other])) {
        throw InputError(ir::text("input '", method.input_names[role.input],
                                  "' is changed by the model, so it cannot share memory with '",
                                  method.input_names[other], "'"));
      }
    }
  }
}

/// Turns a failure of the heap into a DeviceError.
template <class Action>
auto needing_memory(std::string_view purpose, const Action& action) {
  try {
    return action();
  } catch (const std::bad_alloc&) {
    throw DeviceError(ir::text("out of host memory while ", purpose, " the model"));
  } catch (const std::length_error&) {
    throw DeviceError(ir::text("out of host memory while ", purpose, " the model"));
  }
}

}  // namespace

class Model::Implementation {
 public:
  Implementation(std::shared_ptr<Group> group, const Program& program,
                 const std::set<std::string>& shared_states)
      : group_(std::move(group)) {
    const auto turn = group_->turns().wait();
    loaded_ = group_->find_or_add(program);
    states_ = group_->make_states(program, shared_states);
  }

  [[nodiscard]] const std::shared_ptr<Group>& group() const { return group_; }
  [[nodiscard]] const Program& program() const { return loaded_->program; }

  std::vector<Tensor> run(std::span<const Tensor> tensors, const RunOptions& options) {
    const std::size_t position = loaded_->program.contents().find_method(options.method);
    const ir::Method& method = loaded_->program.contents().program.methods[position];
    require_reachable(options.output_space, "the outputs are wanted");
    std::vector<Array> inputs = convert_inputs(method, tensors, runtime::borrow);
    require_written_inputs_apart(method, inputs);

    const auto turn = group_->turns().wait();
    group_->executor().begin_call(options.profile);
    for (const std::uint32_t state : method.states) {
      inputs.push_back(*states_[state]);
    }
    std::vector<Array> outputs =
        loaded_->routines[position].run(inputs, runtime::Scope(method.symbols), options.stream);

    std::vector<Tensor> results;
    for (std::size_t output = 0; output < outputs.size(); ++output) {
      const ir::OutputRole& role = method.output_roles[output];
      Array& value = outputs[output];
      if (role.kind == RoleKind::Result) {
        results.push_back(to_tensor(value, options.output_space, device(), options.stream));
      } else if (role.kind == RoleKind::WriteInput) {
        ir::require(value.layout.dims == inputs[role.input].layout.dims,
                    "an update changes the shape of input ", role.input);
        if (writes_state(method, role)) {
          *states_[method.states[role.input - tensors.size()]] = std::move(value);
        } else {
          write_back(inputs[role.input], value, device(), options.stream);
        }
      }
    }
    return results;
  }

  void prepare(std::span<const Tensor> tensors, std::string_view name) {
    const std::size_t position = loaded_->program.contents().find_method(name);
    const ir::Method& method = loaded_->program.contents().program.methods[position];
    std::vector<Array> inputs = convert_inputs(method, tensors, runtime::describe);
    const auto turn = group_->turns().wait();
    for (const std::uint32_t state : method.states) {
      inputs.push_back(*states_[state]);
    }
    loaded_->routines[position].prepare(inputs, runtime::Scope(method.symbols));
  }

  void reset() {
    const auto turn = group_->turns().wait();
    // One at a time, so that a large cache is never there twice.
    for (std::size_t position = 0; position < states_.size(); ++position) {
      Array fresh = runtime::allocate_state(initial_state(position), device());
      initialize_state(fresh, initial_state(position), device());
      *states_[position] = std::move(fresh);
    }
  }

  [[nodiscard]] const std::string& device_name() const { return group_->device_name(); }

  [[nodiscard]] std::string describe_last_run() const {
    const auto turn = group_->turns().wait();
    return group_->executor().describe_call();
  }

 private:
  [[nodiscard]] runtime::Device& device() const { return group_->executor().device(); }

  [[nodiscard]] const ir::Weight& initial_state(std::size_t position) const {
    return *loaded_->program.contents().program.states[position].initial;
  }

  template <class... Parts>
  void require_reachable(Space space, const Parts&... what) const {
    if (space != Space::Host && space != device().space()) {
      throw InputError(ir::text(what..., " on a CUDA device, but the model was loaded on ",
                                group_->device_name()));
    }
  }

  [[nodiscard]] std::vector<Array> convert_inputs(const ir::Method& method,
                                                  std::span<const Tensor> tensors,
                                                  Array (*convert)(const Tensor&)) const {
    require_input_count(method, tensors.size());
    std::vector<Array> inputs;
    inputs.reserve(method.graph.input_count());
    for (const Tensor& tensor : tensors) {
      const std::string& name = method.input_names[inputs.size()];
      require_reachable(tensor.space, "input '", name, "' is");
      if (tensor.space == Space::Cuda && tensor.device_index != device().index()) {
        throw InputError(ir::text("input '", name, "' is on cuda:", tensor.device_index,
                                  ", but the model was loaded on cuda:", device().index()));
      }
      try {
        inputs.push_back(convert(tensor));
      } catch (const ir::GraphError& error) {
        throw InputError(ir::text("input '", name, "': ", error.what()));
      }
    }
    return inputs;
  }

  std::shared_ptr<Group> group_;
  std::shared_ptr<Group::Loaded> loaded_;
  std::vector<std::shared_ptr<Array>> states_;
};

Model Model::Group::load(std::shared_ptr<Group> group, const Program& program,
                         const std::set<std::string>& shared_states) {
  try {
    return needing_memory("loading", [&] {
      return Model(std::make_unique<Implementation>(std::move(group), program, shared_states));
    });
  } catch (const ir::GraphError& error) {
    throw FormatError(ir::text("the program is not valid: ", error.what()));
  }
}

Model::Model(const Program& program, const LoadOptions& options) {
  if (options.threads < 0) {
    throw InputError(ir::text("threads: expected 0 or more, got ", options.threads));
  }
  *this = Group::load(needing_memory("loading", [&] { return std::make_shared<Group>(options); }),
                      program);
}

Model::Model(std::unique_ptr<Implementation> implementation)
    : implementation_(std::move(implementation)) {}

Model::Model(Model&&) noexcept = default;

Model& Model::operator=(Model&& other) noexcept {
  const Model old(std::exchange(implementation_, std::move(other.implementation_)));
  return *this;
}

Model::~Model() {
  // What a call left half changed when the process was forked cannot even be freed.
  if (implementation_ && implementation_->group()->turns().is_abandoned()) {
    std::ignore = implementation_.release();
  }
}

std::vector<Tensor> Model::run(std::span<const Tensor> inputs, const RunOptions& options) {
  try {
    return needing_memory("running", [&] { return implementation_->run(inputs, options); });
  } catch (const ir::GraphError& error) {
    throw InputError(ir::text("the model cannot run with the sizes of this call: ", error.what()));
  }
}

void Model::prepare(std::span<const Tensor> inputs, std::string_view method) {
  try {
    needing_memory("preparing", [&] { implementation_->prepare(inputs, method); });
  } catch (const ir::GraphError& error) {
    throw InputError(ir::text("the model cannot run with these sizes: ", error.what()));
  }
}

void Model::reset() {
  needing_memory("resetting", [&] { implementation_->reset(); });
}

Model Model::fork() const {
  return needing_memory("forking", [&] {
    return Model(std::make_unique<Implementation>(
        implementation_->group(), implementation_->program(), std::set<std::string>()));
  });
}

const std::string& Model::device() const {
  return implementation_->device_name();
}

std::string Model::describe_last_run() const {
  return implementation_->describe_last_run();
}

}  // namespace envoi
