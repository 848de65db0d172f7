#include "envoi/model.h"

#include <mutex>
#include <new>
#include <utility>

#include "runtime/contents.h"
#include "runtime/drivers.h"
#include "runtime/routine.h"

namespace envoi {
namespace {

using runtime::Array;
using RoleKind = ir::OutputRole::Kind;

bool writes_state(const ir::Method& method, const ir::OutputRole& role) {
  return role.kind == RoleKind::WriteInput && role.input >= method.input_names.size();
}

std::vector<runtime::Donation> state_donations(const ir::Method& method) {
  std::vector<runtime::Donation> donations;
  for (std::size_t output = 0; output < method.output_roles.size(); ++output) {
    if (writes_state(method, method.output_roles[output])) {
      donations.push_back({method.output_roles[output].input, output});
    }
  }
  return donations;
}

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

}  // namespace

class Model::Implementation {
 public:
  Implementation(const Program& program, const LoadOptions& options)
      : program_(program),
        device_name_(runtime::resolve_device(options.device)),
        executor_(runtime::open_device(device_name_, {.threads = options.threads})) {
    for (const ir::Method& method : program_.contents().program.methods) {
      routines_.emplace_back(method.graph, executor_, state_donations(method), method.input_names);
    }
    reset();
  }

  std::vector<Tensor> run(std::span<const Tensor> tensors, const RunOptions& options) {
    const std::size_t position = program_.contents().find_method(options.method);
    const ir::Method& method = program_.contents().program.methods[position];
    require_reachable(options.output_space, "the outputs are wanted");
    std::vector<Array> inputs = borrow_inputs(method, tensors);

    const std::scoped_lock lock(mutex_);
    executor_.begin_call();
    for (const std::uint32_t state : method.states) {
      inputs.push_back(states_[state]);
    }
    std::vector<Array> outputs =
        routines_[position].run(inputs, runtime::Scope(method.symbols), options.stream);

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
          states_[method.states[role.input - tensors.size()]] = std::move(value);
        } else {
          write_back(inputs[role.input], value, device(), options.stream);
        }
      }
    }
    return results;
  }

  void reset() {
    const std::scoped_lock lock(mutex_);
    std::vector<Array> fresh;
    for (const ir::State& state : program_.contents().program.states) {
      const ir::Type& type = state.initial->type;
      fresh.push_back({type.dtype, {type.dims()}, device().allocate(type.bytes(), nullptr)});
      if (type.bytes() > 0) {
        const ir::Bytes bytes = state.initial->read();
        const runtime::Buffer initial(const_cast<std::byte*>(bytes.get()), type.bytes(),
                                      Space::Host);
        device().copy(*fresh.back().buffer, initial, nullptr);
      }
    }
    states_ = std::move(fresh);
  }

  [[nodiscard]] const std::string& device_name() const { return device_name_; }

  [[nodiscard]] std::string describe_last_run() const {
    const std::scoped_lock lock(mutex_);
    return executor_.describe_call();
  }

 private:
  [[nodiscard]] runtime::Device& device() const { return executor_.device(); }

  template <class... Parts>
  void require_reachable(Space space, const Parts&... what) const {
    if (space != Space::Host && space != device().space()) {
      throw InputError(
          ir::text(what..., " on a CUDA device, but the model was loaded on ", device_name_));
    }
  }

  [[nodiscard]] std::vector<Array> borrow_inputs(const ir::Method& method,
                                                 std::span<const Tensor> tensors) const {
    require_input_count(method, tensors.size());
    std::vector<Array> inputs;
    inputs.reserve(method.graph.input_count());
    for (const Tensor& tensor : tensors) {
      const std::string& name = method.input_names[inputs.size()];
      require_reachable(tensor.space, "input '", name, "' is");
      try {
        inputs.push_back(runtime::borrow(tensor));
      } catch (const ir::GraphError& error) {
        throw InputError(ir::text("input '", name, "': ", error.what()));
      }
    }
    return inputs;
  }

  Program program_;
  std::string device_name_;
  runtime::Executor executor_;
  std::vector<runtime::Routine> routines_;
  std::vector<Array> states_;
  mutable std::mutex mutex_;
};

Model::Model(const Program& program, const LoadOptions& options) {
  if (options.threads < 0) {
    throw InputError(ir::text("threads: expected 0 or more, got ", options.threads));
  }
  try {
    implementation_ = std::make_unique<Implementation>(program, options);
  } catch (const ir::GraphError& error) {
    throw FormatError(ir::text("the program is not valid: ", error.what()));
  } catch (const std::bad_alloc&) {
    throw DeviceError("out of host memory while loading the model");
  }
}

Model::Model(Model&&) noexcept = default;
Model& Model::operator=(Model&&) noexcept = default;
Model::~Model() = default;

std::vector<Tensor> Model::run(std::span<const Tensor> inputs, const RunOptions& options) {
  try {
    return implementation_->run(inputs, options);
  } catch (const ir::GraphError& error) {
    throw InputError(ir::text("the model cannot run with the sizes of this call: ", error.what()));
  } catch (const std::bad_alloc&) {
    throw DeviceError("out of host memory while running the model");
  }
}

void Model::reset() {
  implementation_->reset();
}

const std::string& Model::device() const {
  return implementation_->device_name();
}

std::string Model::describe_last_run() const {
  return implementation_->describe_last_run();
}

}  // namespace envoi
