#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <stdexcept>
#include <utility>

#include "bindings/python/array.h"
#include "bindings/python/bindings.h"
#include "ir/literal.h"

namespace envoi::python {
namespace {

constexpr std::size_t kMaxOperands = 3;

/// An operand's dtype, or one of these for a Python number.
enum Kind : std::uint8_t { kBool = 16, kInt, kFloat, kComplex };

std::optional<Kind> kind_of_number(nb::handle object) {
  if (PyFloat_Check(object.ptr())) {
    return kFloat;
  }
  if (PyLong_Check(object.ptr())) {
    return PyBool_Check(object.ptr()) ? kBool : kInt;
  }
  return PyComplex_Check(object.ptr()) ? std::optional(kComplex) : std::nullopt;
}

ir::Literal integer_literal(nb::handle number, DType dtype) {
  if (std::uint64_t bits = 0; dtype == DType::UInt64 && nb::try_cast(nb::int_(number), bits)) {
    return {dtype, bits};
  }
  std::int64_t value = 0;
  const bool fits_64_bits = dtype != DType::UInt64 && nb::try_cast(nb::int_(number), value);
  const ir::Literal literal = ir::make_integer_literal(dtype, value);
  if (!fits_64_bits || to_integer(literal) != value) {
    throw std::overflow_error(
        ir::text("the Python integer ", nb::repr(number).c_str(), " is out of range for ", dtype));
  }
  return literal;
}

/// A Python number in the memory of one element.
struct Number {
  void set(nb::handle number, DType dtype) {
    if (!ir::is_float(dtype) && !ir::is_complex(dtype)) {
      words[0] = integer_literal(number, dtype).bits;
      return;
    }
    const Py_complex value = PyComplex_AsCComplex(number.ptr());
    if (PyErr_Occurred() != nullptr) {
      throw nb::python_error();
    }
    const DType part = ir::real_type(dtype);
    words[0] = ir::make_literal(part, value.real).bits;
    if (ir::is_complex(dtype)) {
      const std::uint64_t imaginary = ir::make_literal(part, value.imag).bits;
      std::memcpy(reinterpret_cast<std::byte*>(words.data()) + dtype_size(part), &imaginary,
                  dtype_size(part));
    }
  }

  std::array<std::uint64_t, 2> words{};
};

using Arrays = std::span<const EagerArray* const>;

ir::Dims broadcast_shape(Arrays arrays) {
  ir::Dims shape;
  for (const EagerArray* array : arrays) {
    if (array == nullptr) {
      continue;
    }
    const ir::Dims& other = array->tensor.shape;
    if (other.size() > shape.size()) {
      shape.insert(shape.begin(), other.size() - shape.size(), 1);
    }
    auto size = shape.end() - std::ssize(other);
    for (const std::int64_t wanted : other) {
      if (*size != 1 && wanted != 1 && *size != wanted) {
        throw std::invalid_argument(ir::text("the shapes ", ir::to_shape(shape), " and ",
                                             ir::to_shape(other), " cannot be broadcast together"));
      }
      *size = wanted == 1 ? *size : wanted;
      ++size;
    }
  }
  return shape;
}

Tensor broadcast_to(Tensor tensor, const ir::Dims& shape) {
  const ir::Dims strides =
      tensor.strides.empty() ? ir::row_major_strides(tensor.shape) : tensor.strides;
  tensor.strides.assign(shape.size(), 0);
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    const std::size_t aligned = shape.size() - strides.size() + axis;
    tensor.strides[aligned] = tensor.shape[axis] == 1 ? 0 : strides[axis];
  }
  tensor.shape = shape;
  return tensor;
}

/// An elementwise function for one device and one kind of each operand.
class Variant {
 public:
  Variant(runtime::Engine& engine, const ir::Graph& graph)
      : function_(engine, graph), result_(graph[graph.outputs().at(0)].type.dtype) {
    for (ir::ValueId input = 0; input < graph.input_count(); ++input) {
      dtypes_.push_back(graph[input].type.dtype);
    }
  }

  /// `arrays` is null where an operand is a Python number.
  nb::object run(std::span<const nb::handle> operands, Arrays arrays) {
    EagerArray result{{result_, broadcast_shape(arrays)}, &function_.engine()};
    const std::int64_t length = ir::product(result.tensor.shape);

    std::array<Number, kMaxOperands> numbers;
    std::array<const void*, kMaxOperands> data{};
    unsigned singles = 0;
    bool is_flat = length > 0;
    for (std::size_t position = 0; position < arrays.size(); ++position) {
      const EagerArray* array = arrays[position];
      if (array == nullptr) {
        numbers[position].set(operands[position], dtypes_[position]);
      }
      data[position] = array == nullptr ? numbers[position].words.data() : array->tensor.data;
      const std::int64_t count = array == nullptr ? 1 : ir::product(array->tensor.shape);
      if (array != nullptr && count == length && array->tensor.strides.empty()) {
        continue;
      }
      is_flat = is_flat && count == 1;
      singles |= 1U << position;
    }

    {
      const UnlockedIfLong unlocked(function_.engine(), length);
      const std::span inputs = std::span(data).first(arrays.size());
      runtime::BufferPtr buffer = is_flat ? function_.run_map(inputs, singles, length) : nullptr;
      if (buffer != nullptr) {
        result.tensor.data = buffer->data();
        result.tensor.space = buffer->space();
        result.tensor.device_index = function_.engine().index();
        result.tensor.owner = std::move(buffer);
      } else {
        run_planned(inputs, arrays, is_flat, result.tensor);
      }
    }
    return to_python(std::move(result));
  }

 private:
  /// Reads broadcast and strided operands where they lie.
  void run_planned(std::span<const void* const> data, Arrays arrays, bool is_flat, Tensor& result) {
    const std::int64_t length = ir::product(result.shape);
    std::array<Tensor, kMaxOperands> tensors;
    std::vector<const Tensor*> inputs;
    for (std::size_t position = 0; position < arrays.size(); ++position) {
      Tensor tensor = arrays[position] != nullptr
                          ? arrays[position]->tensor
                          : Tensor{dtypes_[position], {}, const_cast<void*>(data[position])};
      // Flat operands of any shape share the plan for their length.
      if (is_flat) {
        tensor.shape = {ir::product(tensor.shape)};
      }
      tensors[position] =
          broadcast_to(std::move(tensor), is_flat ? ir::Dims{length} : result.shape);
      inputs.push_back(&tensors[position]);
    }
    Tensor flat = std::move(function_.run(inputs, {length})[0]);
    flat.shape = std::move(result.shape);
    result = std::move(flat);
  }

  runtime::Function function_;
  std::vector<DType> dtypes_;
  DType result_;
};

/// The eager path of an elementwise function. Python is entered only to build a variant, and for
/// operands other than arrays of one device and Python numbers.
class ElementFunction {
 public:
  ElementFunction(nb::callable build_graph, nb::callable call_slowly)
      : build_graph_(std::move(build_graph)), call_slowly_(std::move(call_slowly)) {}

  template <class... Handles>
  nb::object call(Handles... handles) {
    const std::array<nb::handle, sizeof...(Handles)> operands = {handles...};
    const std::array<const EagerArray*, sizeof...(Handles)> arrays = {as_array(handles)...};
    const std::optional<Key> key = key_of(operands, arrays);
    if (!key) {
      return call_python(call_slowly_, handles...);
    }
    auto variant = variants_.find(*key);
    if (variant == variants_.end()) {
      const nb::object graph = call_python(build_graph_, handles...);
      auto built = std::make_shared<Variant>(*key->first, nb::cast<const ir::Graph&>(graph));
      variant = variants_.try_emplace(*key, std::move(built)).first;
    }
    return variant->second->run(operands, arrays);
  }

 private:
  /// The engine, and a byte for the kind of each operand.
  using Key = std::pair<runtime::Engine*, std::uint32_t>;

  static std::optional<Key> key_of(std::span<const nb::handle> operands, Arrays arrays) {
    auto [engine, kinds] = Key{nullptr, 0};
    for (std::size_t position = 0; position < operands.size(); ++position) {
      const EagerArray* array = arrays[position];
      if (array != nullptr && (engine == nullptr || engine == array->engine)) {
        engine = array->engine;
        kinds = kinds << 8U | static_cast<std::uint8_t>(array->tensor.dtype);
      } else if (const std::optional<Kind> kind = kind_of_number(operands[position])) {
        kinds = kinds << 8U | *kind;
      } else {
        return std::nullopt;
      }
    }
    return engine == nullptr ? std::nullopt : std::optional(Key{engine, kinds});
  }

  nb::callable build_graph_;
  nb::callable call_slowly_;
  std::map<Key, std::shared_ptr<Variant>> variants_;
};

}  // namespace

void bind_element_functions(nb::module_& module) {
  using nb::handle;
  nb::class_<ElementFunction>(module, "ElementFunction")
      .def(nb::init<nb::callable, nb::callable>())
      .def("unary", &ElementFunction::call<handle>)
      .def("binary", &ElementFunction::call<handle, handle>)
      .def("ternary", &ElementFunction::call<handle, handle, handle>);
}

}  // namespace envoi::python
