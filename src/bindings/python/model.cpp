#include "envoi/model.h"

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "bindings/python/bindings.h"
#include "bindings/python/dlpack.h"
#include "bindings/python/gil.h"
#include "ir/enums.h"
#include "ir/text.h"
#include "runtime/contents.h"
#include "runtime/drivers.h"

namespace envoi::python {
namespace {

namespace nb = nanobind;

struct Parameter {
  std::string name;
  DType dtype;
  bool written = false;
};

std::vector<Parameter> parameters_of(const ir::Method& method) {
  std::vector<Parameter> parameters;
  parameters.reserve(method.input_names.size());
  for (const std::string& name : method.input_names) {
    parameters.push_back({name, method.graph[parameters.size()].type.dtype});
  }
  for (const ir::OutputRole& role : method.output_roles) {
    if (role.kind == ir::OutputRole::Kind::WriteInput && role.input < parameters.size()) {
      parameters[role.input].written = true;
    }
  }
  return parameters;
}

template <class... Parts>
[[noreturn]] void reject(const Parameter& parameter, const Parts&... problem) {
  throw InputError(ir::text("input '", parameter.name, "' ", problem...));
}

DType dtype_of(const ReadableArray& array, const Parameter& parameter) {
  if (const std::optional<DType> dtype = from_dlpack(array.dtype())) {
    return *dtype;
  }
  reject(parameter, "must be ", parameter.dtype, ", but has a dtype that Envoi lacks (DLPack code ",
         +array.dtype().code, " of ", +array.dtype().bits, " bits)");
}

Space space_of(const ReadableArray& array, const Parameter& parameter) {
  try {
    return python::space_of(array);
  } catch (const InputError& error) {
    reject(parameter, error.what());
  }
}

ReadableArray borrow_array(nb::handle object, const Parameter& parameter) {
  if (parameter.written) {
    nb::ndarray<> array;
    if (!nb::try_cast(object, array, false) || !array.is_valid()) {
      reject(parameter, "must be a writable array, since the model changes it");
    }
    return ReadableArray(array);
  }
  ReadableArray array;
  if (!nb::try_cast(object, array, false) || !array.is_valid()) {
    reject(parameter, "must be an array of ", parameter.dtype, " that DLPack can describe");
  }
  return array;
}

Tensor view_of(const ReadableArray& array, const Parameter& parameter) {
  Tensor tensor{.dtype = dtype_of(array, parameter),
                .shape = {array.shape_ptr(), array.shape_ptr() + array.ndim()},
                .data = const_cast<void*>(array.data()),
                .strides = {array.stride_ptr(), array.stride_ptr() + array.ndim()},
                .space = space_of(array, parameter)};
  tensor.device_index = tensor.space == Space::Cuda ? array.device_id() : 0;
  if (tensor.data == nullptr && array.size() != 0) {
    reject(parameter, "has no data");
  }
  return tensor;
}

/// NumPy's bfloat16 comes from another package, and neither DLPack nor buffers can carry it.
nb::object to_numpy(Tensor& tensor) {
  if (tensor.dtype != DType::BFloat16) {
    return wrap<nb::numpy>(tensor, tensor.dtype);
  }
  nb::object bfloat16;
  try {
    bfloat16 = nb::module_::import_("ml_dtypes").attr("bfloat16");
  } catch (const nb::python_error&) {
    throw UnsupportedError(
        "a result is bfloat16, which NumPy has only with: pip install ml_dtypes");
  }
  return wrap<nb::numpy>(tensor, DType::UInt16).attr("view")(bfloat16);
}

nb::object to_capsule(Tensor& tensor) {
  return wrap<>(tensor, tensor.dtype);
}

nb::object to_dlpack_object(Tensor& tensor) {
  return wrap<nb::array_api>(tensor, tensor.dtype);
}

nb::object view_as_bfloat16(const ReadableArray& bits) {
  const std::vector<std::size_t> shape(bits.shape_ptr(), bits.shape_ptr() + bits.ndim());
  return nb::ndarray<>(const_cast<void*>(bits.data()), shape.size(), shape.data(), nb::cast(bits),
                       bits.stride_ptr(), to_dlpack(DType::BFloat16), nb::device::cpu::value)
      .cast(nb::rv_policy::reference);
}

/// A model, and the list that gets a record of each call while it is profiled. The GIL guards that.
struct SharedModel {
  explicit SharedModel(Model loaded) : model(std::move(loaded)) {}

  Model model;
  std::optional<nb::list> calls;
};

nb::tuple record_of(const KernelEvent& event) {
  const auto count = [](KernelEvent::Clock::time_point time) {
    return std::chrono::nanoseconds(time.time_since_epoch()).count();
  };
  return nb::make_tuple(nb::bytes(event.name.data(), event.name.size()), count(event.start),
                        count(event.end));
}

/// One method of a model, on flat lists of arrays.
class BoundModel {
 public:
  BoundModel(const Program& program, const std::string& device, int threads,
             const std::string& precision)
      : BoundModel(program,
                   std::make_shared<SharedModel>(Model(
                       program, LoadOptions{device, threads, ir::from_name<DType>(precision)})),
                   "") {}

  /// Another method of the same model, with the same weights and state.
  [[nodiscard]] BoundModel method(const std::string& name) const {
    return {program_, shared_, name};
  }

  [[nodiscard]] BoundModel fork() const {
    return {program_, std::make_shared<SharedModel>(shared_->model.fork()), method_};
  }

  [[nodiscard]] Model& model() { return shared_->model; }
  [[nodiscard]] std::size_t result_count() const { return result_count_; }

  [[nodiscard]] auto parameters() const {
    std::vector<std::tuple<std::string, std::string, bool>> rows;
    rows.reserve(parameters_.size());
    for (const Parameter& parameter : parameters_) {
      rows.emplace_back(parameter.name, dtype_name(parameter.dtype), parameter.written);
    }
    return rows;
  }

  std::optional<nb::list> record_into(std::optional<nb::list> calls) {
    return std::exchange(shared_->calls, std::move(calls));
  }

  /// The results are in CUDA memory if an input is.
  template <nb::object (*Convert)(Tensor&)>
  nb::list run(const nb::list& objects, std::uintptr_t stream) {
    require_count(objects);
    RunOptions options{.method = method_, .stream = reinterpret_cast<void*>(stream)};
    std::vector<ReadableArray> arrays;
    std::vector<Tensor> inputs;
    arrays.reserve(parameters_.size());
    inputs.reserve(parameters_.size());
    for (const Parameter& parameter : parameters_) {
      arrays.push_back(borrow_array(objects[arrays.size()], parameter));
      inputs.push_back(view_of(arrays.back(), parameter));
      if (inputs.back().space == Space::Cuda) {
        options.output_space = Space::Cuda;
      }
    }

    std::vector<Tensor> outputs;
    if (const std::optional<nb::list>& calls = shared_->calls) {
      outputs = run_recorded(inputs, options, *calls);
    } else {
      const Unlocked unlocked;
      outputs = model().run(inputs, options);
    }
    nb::list results;
    for (Tensor& output : outputs) {
      results.append(Convert(output));
    }
    return results;
  }

  /// Each object is an array, or a tuple that is the shape of a dense one.
  void prepare(const nb::list& objects) {
    require_count(objects);
    std::vector<Tensor> inputs;
    for (const Parameter& parameter : parameters_) {
      const nb::handle object = objects[inputs.size()];
      inputs.push_back(nb::isinstance<nb::tuple>(object)
                           ? Tensor{parameter.dtype, nb::cast<ir::Dims>(object)}
                           : view_of(borrow_array(object, parameter), parameter));
    }
    const Unlocked unlocked;
    model().prepare(inputs, method_);
  }

 private:
  void require_count(const nb::list& objects) const {
    if (objects.size() != parameters_.size()) {
      throw InputError(
          ir::text("the model takes ", parameters_.size(), " inputs, but got ", objects.size()));
    }
  }

  BoundModel(Program program, std::shared_ptr<SharedModel> shared, std::string name)
      : program_(std::move(program)), shared_(std::move(shared)), method_(std::move(name)) {
    const Program::Contents& contents = program_.contents();
    const ir::Method& method = contents.program.methods[contents.find_method(method_)];
    method_ = method.name;
    parameters_ = parameters_of(method);
    result_count_ = std::ranges::count(method.output_roles, ir::OutputRole::Kind::Result,
                                       &ir::OutputRole::kind);
  }

  /// `calls` is a reference of its own, since another thread may end the profile meanwhile.
  std::vector<Tensor> run_recorded(std::span<const Tensor> inputs, RunOptions options,
                                   nb::list calls) {
    Profile kernels;
    options.profile = &kernels;
    KernelEvent call{.name = method_};
    std::vector<Tensor> outputs;
    {
      const Unlocked unlocked;
      call.start = KernelEvent::Clock::now();
      outputs = model().run(inputs, options);
      call.end = KernelEvent::Clock::now();
    }
    nb::list records;
    for (const KernelEvent& kernel : kernels) {
      records.append(record_of(kernel));
    }
    calls.append(nb::make_tuple(record_of(call), records));
    return outputs;
  }

  Program program_;
  std::shared_ptr<SharedModel> shared_;
  std::string method_;
  std::vector<Parameter> parameters_;
  std::size_t result_count_ = 0;
};

}  // namespace

void bind_model(nb::module_& module) {
  const nb::call_guard<Unlocked> unlocked;
  module.def("devices", &devices, unlocked);
  module.def("take_unused_gpu_warning", &runtime::take_unused_gpu_warning, unlocked);
  module.def("view_as_bfloat16", &view_as_bfloat16);
  nb::class_<BoundModel>(module, "Model")
      .def(nb::init<const Program&, const std::string&, int, const std::string&>(), unlocked)
      .def("method", &BoundModel::method)
      .def("fork", &BoundModel::fork, unlocked)
      .def("parameters", &BoundModel::parameters)
      .def("result_count", &BoundModel::result_count)
      .def("record_into", &BoundModel::record_into, nb::arg("calls").none())
      .def("prepare", &BoundModel::prepare)
      .def("run_to_capsules", &BoundModel::run<to_capsule>)
      .def("run_to_numpy", &BoundModel::run<to_numpy>)
      .def("run_to_dlpack", &BoundModel::run<to_dlpack_object>)
      .def("device", [](BoundModel& self) { return self.model().device(); })
      .def(
          "reset", [](BoundModel& self) { self.model().reset(); }, unlocked)
      .def(
          "describe_last_run", [](BoundModel& self) { return self.model().describe_last_run(); },
          unlocked);
}

}  // namespace envoi::python
