#include "bindings/python/array.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstring>
#include <utility>

#include "bindings/python/bindings.h"
#include "bindings/python/dlpack.h"
#include "ir/literal.h"

using namespace nanobind::literals;

namespace envoi::python {
namespace {

using runtime::Engine;

/// What the Python package registers. The references are never dropped.
struct Registry {
  nb::handle array_type;
  nb::handle dtypes;
};
Registry registry;

nb::tuple to_tuple(const ir::Dims& numbers) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(numbers)));
  for (std::size_t position = 0; position < numbers.size(); ++position) {
    PyTuple_SET_ITEM(tuple.ptr(), position, nb::int_(numbers[position]).release().ptr());
  }
  return tuple;
}

ir::Dims strides_of(const Tensor& tensor) {
  return tensor.strides.empty() ? ir::row_major_strides(tensor.shape) : tensor.strides;
}

/// The caller keeps the view inside the array's memory.
nb::object view(const EagerArray& base, const ir::Dims& shape, const ir::Dims& strides,
                std::int64_t offset) {
  // The rest are for the axes that functions add on the way, as complex numbers do.
  constexpr std::size_t kMaxAxes = ir::kMaxRank / 2;
  ir::require(shape.size() <= kMaxAxes, "an array has at most ", kMaxAxes, " axes");
  const Tensor& memory = base.tensor;
  EagerArray result{
      {memory.dtype, {}, memory.data, {}, memory.space, memory.owner}, base.engine, base.writable};
  passes::Layout layout = passes::Layout::of(shape, strides);
  if (layout.span() > 0) {
    const auto width = static_cast<std::int64_t>(dtype_size(base.tensor.dtype));
    result.tensor.data = static_cast<std::byte*>(base.tensor.data) + offset * width;
  }
  for (std::size_t axis = 0; axis < layout.strides.size(); ++axis) {
    result.writable = result.writable && (layout.strides[axis] != 0 || shape[axis] == 1);
  }
  result.tensor.shape = std::move(layout.dims);
  result.tensor.strides = std::move(layout.strides);
  return to_python(std::move(result));
}

/// The view that ints and slices give, or None for any other key and for one that is out of range.
nb::object basic_index(const EagerArray& base, nb::handle key) {
  const ir::Dims& sizes = base.tensor.shape;
  if (std::int64_t row = 0; PyLong_CheckExact(key.ptr()) && nb::try_cast(key, row) && row >= 0 &&
                            !sizes.empty() && row < sizes[0] && base.tensor.strides.empty()) {
    const ir::Dims rest(sizes.begin() + 1, sizes.end());
    return view(base, rest, {}, row * ir::product(rest));
  }
  const nb::tuple items =
      nb::isinstance<nb::tuple>(key) ? nb::borrow<nb::tuple>(key) : nb::make_tuple(key);
  if (items.size() > sizes.size()) {
    return nb::none();
  }
  const ir::Dims steps = strides_of(base.tensor);
  ir::Dims shape;
  ir::Dims strides;
  std::int64_t offset = 0;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    const std::int64_t size = sizes[axis];
    if (axis >= items.size()) {
      shape.push_back(size);
      strides.push_back(steps[axis]);
    } else if (PySlice_Check(items[axis].ptr())) {
      const auto [start, stop, step, length] = nb::borrow<nb::slice>(items[axis]).compute(size);
      offset += start * steps[axis];
      shape.push_back(static_cast<std::int64_t>(length));
      strides.push_back(length > 1 ? step * steps[axis] : 1);
    } else if (std::int64_t index = 0; PyLong_CheckExact(items[axis].ptr()) &&
                                       nb::try_cast(items[axis], index) && index >= -size &&
                                       index < size) {
      offset += (index < 0 ? index + size : index) * steps[axis];
    } else {
      return nb::none();
    }
  }
  return view(base, shape, strides, offset);
}

/// `array[key]`. A slot of the type is much quicker to call than a method.
PyObject* subscript(PyObject* self, PyObject* key) {
  try {
    const EagerArray* array = as_array(self);
    nb::object result = array != nullptr ? basic_index(*array, key) : nb::none();
    if (result.is_none()) {
      return entering_python([&] { return PyObject_CallMethod(self, "_index", "(O)", key); });
    }
    return result.release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

/// The first element, as a Python number.
nb::object item(const EagerArray& array) {
  Tensor element = {array.tensor.dtype, {}, array.tensor.data, {}, array.tensor.space};
  if (element.space != Space::Host) {
    const Unlocked unlocked;
    element = array.engine->copy_to(element, Space::Host);
  }
  const DType dtype = ir::real_type(element.dtype);
  const auto part = [&](std::size_t position) {
    ir::Literal literal{dtype, 0};
    const std::size_t width = dtype_size(dtype);
    std::memcpy(&literal.bits, static_cast<const std::byte*>(element.data) + position * width,
                width);
    return literal;
  };
  if (ir::is_complex(element.dtype)) {
    return nb::steal(PyComplex_FromDoubles(to_double(part(0)), to_double(part(1))));
  }
  if (ir::is_float(dtype)) {
    return nb::float_(to_double(part(0)));
  }
  if (dtype == DType::Bool) {
    return nb::bool_(part(0).bits != 0);
  }
  return ir::is_signed_integer(dtype) ? nb::int_(to_integer(part(0))) : nb::int_(part(0).bits);
}

/// Shares the memory of a DLPack array or capsule, or of a buffer.
nb::object adopt(nb::handle object, Engine& engine) {
  nb::ndarray<> writable;
  ReadableArray array;
  if (nb::try_cast(object, writable, false) && writable.is_valid()) {
    array = ReadableArray(writable);
  } else if (!nb::try_cast(object, array, false) || !array.is_valid()) {
    throw nb::buffer_error("the object is not an array that DLPack can describe");
  }
  const std::optional<DType> dtype = from_dlpack(array.dtype());
  if (!dtype) {
    throw nb::buffer_error("the array has a dtype that Envoi lacks");
  }
  Tensor tensor{.dtype = *dtype, .data = const_cast<void*>(array.data())};
  try {
    tensor.space = space_of(array);
  } catch (const InputError& error) {
    throw nb::buffer_error(ir::text("the array ", error.what()).c_str());
  }
  tensor.device_index = tensor.space == Space::Cuda ? array.device_id() : 0;
  if (tensor.space != engine.space() || tensor.device_index != engine.index()) {
    throw nb::buffer_error(ir::text("the array's memory is not that of ", engine.name()).c_str());
  }
  tensor.owner = std::make_shared<ReadableArray>(array);
  return view({tensor, &engine, writable.is_valid()},
              {array.shape_ptr(), array.shape_ptr() + array.ndim()},
              {array.stride_ptr(), array.stride_ptr() + array.ndim()}, 0);
}

/// A copy of a dense array on another engine.
nb::object copy_to(const EagerArray& source, Engine& engine) {
  const bool is_on_host = source.tensor.space == Space::Host;
  Tensor copy = source.tensor;
  {
    const UnlockedIfLong unlocked(is_on_host ? engine : *source.engine, ir::product(copy.shape));
    // The way from one GPU to another leads through the host, which orders the two.
    if (!is_on_host) {
      copy = source.engine->copy_to(copy, Space::Host);
    }
    if (is_on_host || engine.space() != Space::Host) {
      copy = engine.copy_to(copy, engine.space());
    }
  }
  return to_python({std::move(copy), &engine});
}

void copy_from(const EagerArray& target, const EagerArray& source) {
  const UnlockedIfLong unlocked(*target.engine, ir::product(target.tensor.shape));
  target.engine->copy(target.tensor, source.tensor);
}

/// A copy that no Python object owns, so that a plan can drop it without the GIL. It is not in the
/// device's memory, which the device would keep for other arrays afterwards.
WeightHandle to_weight(const EagerArray& array) {
  Tensor copy{array.tensor.dtype, array.tensor.shape};
  const std::size_t size = ir::product(copy.shape) * dtype_size(copy.dtype);
  const std::shared_ptr<void> memory(::operator new(size), [](void* at) { ::operator delete(at); });
  copy.data = memory.get();
  array.engine->copy(copy, array.tensor);
  ir::Bytes bytes(memory, static_cast<const std::byte*>(copy.data));
  const ir::Weight weight{{copy.dtype, ir::to_shape(copy.shape)}, [bytes] { return bytes; }};
  return {std::make_shared<ir::Weight>(weight)};
}

bool overlaps(const EagerArray& left, const EagerArray& right) {
  const runtime::BufferPtr first = runtime::borrow(left.tensor).buffer;
  const runtime::BufferPtr second = runtime::borrow(right.tensor).buffer;
  const auto start = [](const runtime::BufferPtr& buffer) {
    return reinterpret_cast<std::uintptr_t>(buffer->data());
  };
  return start(first) < start(second) + second->bytes() &&
         start(second) < start(first) + first->bytes();
}

template <class Framework>
nb::object share(const EagerArray& array, DType dtype) {
  return array.writable ? wrap<Framework>(array.tensor, dtype)
                        : wrap<Framework, nb::ro>(array.tensor, dtype);
}

nb::object to_numpy(const EagerArray& array) {
  const DType dtype = array.tensor.dtype;
  return share<nb::numpy>(array, dtype == DType::BFloat16 ? DType::UInt16 : dtype);
}

/// The graph's symbols are, in the order of the operands, each array's sizes and each int.
nb::list call(runtime::Function& function, const nb::tuple& operands) {
  std::vector<const Tensor*> inputs;
  ir::Bindings bindings;
  std::int64_t elements = 0;
  for (const nb::handle operand : operands) {
    if (const EagerArray* array = as_array(operand)) {
      inputs.push_back(&array->tensor);
      bindings.insert(bindings.end(), array->tensor.shape.begin(), array->tensor.shape.end());
      elements = std::max(elements, ir::product(array->tensor.shape));
    } else {
      bindings.emplace_back(nb::cast<std::int64_t>(operand));
    }
  }
  std::vector<Tensor> outputs;
  {
    const UnlockedIfLong unlocked(function.engine(), elements);
    outputs = function.run(inputs, bindings);
  }
  nb::list results;
  for (Tensor& output : outputs) {
    results.append(to_python({std::move(output), &function.engine()}));
  }
  return results;
}

/// Sets DLPack's flag for that, which nanobind does not. A capsule without a version has no flags.
void mark_as_copy(const nb::capsule& capsule) {
  /// How DLManagedTensorVersioned begins.
  struct Header {
    std::uint32_t major;
    std::uint32_t minor;
    void* context;
    void (*deleter)(Header*);
    std::uint64_t flags;
  };
  constexpr std::uint64_t kIsCopied = 2;
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0) {
    static_cast<Header*>(capsule.data())->flags |= kIsCopied;
  }
}

void bind_array(nb::module_& module) {
  using Self = const EagerArray&;
  static std::array<PyType_Slot, 2> slots = {
      {{Py_mp_subscript, reinterpret_cast<void*>(subscript)}, {}}};
  nb::class_<EagerArray>(module, "Array", nb::type_slots(slots.data()))
      .def_prop_ro("shape", [](Self self) { return to_tuple(self.tensor.shape); })
      .def_prop_ro("ndim", [](Self self) { return self.tensor.shape.size(); })
      .def_prop_ro("dtype",
                   [](Self self) -> nb::object {
                     return registry.dtypes[static_cast<int>(self.tensor.dtype)];
                   })
      .def_prop_ro(
          "_engine", [](Self self) { return self.engine; }, nb::rv_policy::reference)
      .def_prop_ro("_strides", [](Self self) { return to_tuple(strides_of(self.tensor)); })
      .def_prop_ro("_is_dense", [](Self self) { return self.tensor.strides.empty(); })
      .def_ro("_is_writable", &EagerArray::writable)
      .def("_view", &view)
      .def("_item", &item)
      .def("_copy_to", &copy_to)
      .def("_copy_from", &copy_from)
      .def("_overlaps", &overlaps)
      .def("_to_weight", &to_weight)
      .def("_to_numpy", &to_numpy)
      .def("_to_dlpack", [](Self self) { return share<nb::array_api>(self, self.tensor.dtype); });
  module.def("adopt", &adopt);
  module.def("mark_as_copy", &mark_as_copy);
  module.def("register_array_types", [](nb::handle array_type, nb::handle dtypes) {
    registry = {array_type.inc_ref(), dtypes.inc_ref()};
  });
}

}  // namespace

const EagerArray* as_array(nb::handle object) {
  return object.type().is(registry.array_type) && nb::inst_ready(object)
             ? nb::inst_ptr<EagerArray>(object)
             : nullptr;
}

nb::object to_python(EagerArray array) {
  nb::object object = nb::inst_alloc(registry.array_type);
  new (nb::inst_ptr<EagerArray>(object)) EagerArray(std::move(array));
  nb::inst_mark_ready(object);
  return object;
}

void bind_arrays(nb::module_& module) {
  const nb::call_guard<Unlocked> unlocked;
  nb::class_<Engine>(module, "Engine")
      .def_static("of", &Engine::of, nb::rv_policy::reference, unlocked)
      .def_prop_ro("name", &Engine::name);
  bind_array(module);
  using Kind = runtime::Function::Kind;
  nb::enum_<Kind>(module, "FunctionKind")
      .value("EAGER", Kind::Eager)
      .value("IN_PLACE", Kind::InPlace)
      .value("TRACED", Kind::Traced);
  nb::class_<runtime::Function>(module, "Function")
      .def(nb::init<Engine&, const ir::Graph&, Kind>(), unlocked)
      .def("run", &call)
      .def("describe_last_run", &runtime::Function::describe_last_run);
}

}  // namespace envoi::python
