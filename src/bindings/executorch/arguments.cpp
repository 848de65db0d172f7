#include "bindings/executorch/arguments.h"

#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "ir/text.h"
#include "ir/type.h"

namespace envoi::delegate {
namespace {

using ::executorch::aten::ScalarType;
using ::executorch::aten::SizesType;

/// In the order of DType.
constexpr std::array kScalarTypes = {
    ScalarType::Bool,   ScalarType::Char,         ScalarType::Short,        ScalarType::Int,
    ScalarType::Long,   ScalarType::Byte,         ScalarType::UInt16,       ScalarType::UInt32,
    ScalarType::UInt64, ScalarType::Half,         ScalarType::BFloat16,     ScalarType::Float,
    ScalarType::Double, ScalarType::ComplexFloat, ScalarType::ComplexDouble};
static_assert(kScalarTypes.size() == static_cast<std::size_t>(DType::Complex128) + 1);

DType dtype_of(const ::executorch::aten::Tensor& tensor) {
  const auto* found = std::ranges::find(kScalarTypes, tensor.scalar_type());
  if (found == kScalarTypes.end()) {
    throw InputError(ir::text("Envoi has no dtype for ", et::toString(tensor.scalar_type())));
  }
  return static_cast<DType>(found - kScalarTypes.begin());
}

Tensor view_of(const ::executorch::aten::Tensor& tensor) {
  if (tensor.device_type() != et::etensor::DeviceType::CPU) {
    throw InputError("the delegate takes tensors in host memory, and moves them to its device");
  }
  if (tensor.numel() != 0 && tensor.const_data_ptr() == nullptr) {
    throw InputError("an argument of the delegate has no memory");
  }
  return {.dtype = dtype_of(tensor),
          .shape = {tensor.sizes().begin(), tensor.sizes().end()},
          .data = tensor.mutable_data_ptr(),
          .strides = {tensor.strides().begin(), tensor.strides().end()}};
}

template <class Number>
Tensor hold(DType dtype, Number number) {
  const auto owner = std::make_shared<Number>(number);
  return {.dtype = dtype, .data = owner.get(), .owner = owner};
}

template <class Number>
et::EValue number_in(const Tensor& result, DType dtype) {
  if (result.dtype != dtype || !result.shape.empty()) {
    throw InputError(ir::text("ExecuTorch expects a number of type ", dtype, ", but the result is ",
                              result.dtype, ir::to_shape(result.shape)));
  }
  return et::EValue(*static_cast<const Number*>(result.data));
}

/// Fills the axes of `target` from `axis` on, and returns the end of what it read.
const std::byte* spread(const std::byte* source, const Tensor& target, std::byte* start,
                        std::size_t axis, std::size_t element_bytes) {
  if (axis == target.shape.size()) {
    std::memcpy(start, source, element_bytes);
    return source + element_bytes;
  }
  for (std::int64_t index = 0; index < target.shape[axis]; ++index) {
    std::byte* row = start + index * target.strides[axis] * element_bytes;
    source = spread(source, target, row, axis + 1, element_bytes);
  }
  return source;
}

void write_tensor(const Tensor& result, ::executorch::aten::Tensor& output) {
  const auto fits = [](std::int64_t size) { return std::in_range<SizesType>(size); };
  std::vector<SizesType> sizes(result.shape.begin(), result.shape.end());
  sizes.insert(sizes.begin(), std::max<std::ptrdiff_t>(output.dim() - std::ssize(sizes), 0), 1);
  if (dtype_of(output) != result.dtype || !std::ranges::all_of(result.shape, fits) ||
      et::resize_tensor(output, {sizes.data(), sizes.size()}) != et::Error::Ok) {
    throw InputError(ir::text("a result is ", result.dtype, ir::to_shape(result.shape),
                              ", which does not fit the ", dtype_of(output),
                              " tensor that ExecuTorch planned for it at export"));
  }
  if (output.numel() == 0) {
    return;
  }
  const Tensor target = view_of(output);
  if (target.strides == ir::row_major_strides(target.shape)) {
    std::memcpy(target.data, result.data, output.nbytes());
    return;
  }
  spread(static_cast<const std::byte*>(result.data), target, static_cast<std::byte*>(target.data),
         0, dtype_size(target.dtype));
}

}  // namespace

Tensor to_input(const et::EValue& argument, std::size_t rank) {
  if (argument.isTensor()) {
    Tensor view = view_of(argument.toTensor());
    const std::size_t missing = rank - std::min(rank, view.shape.size());
    view.shape.insert(view.shape.begin(), missing, 1);
    view.strides.insert(view.strides.begin(), missing, 0);
    return view;
  }
  if (argument.isInt()) {
    return hold(DType::Int64, argument.toInt());
  }
  if (argument.isBool()) {
    return hold(DType::Bool, argument.toBool());
  }
  if (argument.isDouble()) {
    return hold(DType::Float64, argument.toDouble());
  }
  throw InputError("an input of the delegate is neither a tensor nor a number");
}

void write_output(const Tensor& result, et::EValue& argument) {
  if (argument.isTensor()) {
    write_tensor(result, argument.toTensor());
  } else if (argument.isInt()) {
    argument = number_in<std::int64_t>(result, DType::Int64);
  } else if (argument.isBool()) {
    argument = number_in<bool>(result, DType::Bool);
  } else if (argument.isDouble()) {
    argument = number_in<double>(result, DType::Float64);
  } else {
    throw InputError("an output of the delegate is neither a tensor nor a number");
  }
}

}  // namespace envoi::delegate
