#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <array>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "envoi/tensor.h"
#include "ir/text.h"

/// Tensors to and from the arrays of other libraries.
namespace envoi::python {

namespace nb = nanobind;
using ReadableArray = nb::ndarray<nb::ro>;

inline nb::dlpack::dtype to_dlpack(DType dtype) {
  using Code = nb::dlpack::dtype_code;
  // In the order of DType.
  static constexpr std::array kCodes = {Code::Bool,  Code::Int,     Code::Int,    Code::Int,
                                        Code::Int,   Code::UInt,    Code::UInt,   Code::UInt,
                                        Code::UInt,  Code::Float,   Code::Bfloat, Code::Float,
                                        Code::Float, Code::Complex, Code::Complex};
  static_assert(kCodes.size() == static_cast<std::size_t>(DType::Complex128) + 1);
  return {.code = static_cast<std::uint8_t>(kCodes[static_cast<std::size_t>(dtype)]),
          .bits = static_cast<std::uint8_t>(dtype_size(dtype) * 8),
          .lanes = 1};
}

inline std::optional<DType> from_dlpack(nb::dlpack::dtype dtype) {
  for (int index = static_cast<int>(DType::Complex128); index >= 0; --index) {
    if (dtype == to_dlpack(static_cast<DType>(index))) {
      return static_cast<DType>(index);
    }
  }
  return std::nullopt;
}

/// Throws an InputError whose message lacks its subject, such as "is neither in".
inline Space space_of(const ReadableArray& array) {
  switch (array.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return Space::Host;
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return Space::Cuda;
    default:
      throw InputError(ir::text("is neither in host nor in CUDA memory (DLPack device type ",
                                array.device_type(), ")"));
  }
}

/// The tensor's memory, read as `dtype`, as an nb::ndarray with these annotations.
template <class... Annotations>
nb::object wrap(const Tensor& tensor, DType dtype) {
  auto held = std::make_unique<std::shared_ptr<void>>(tensor.owner);
  const nb::capsule owner(held.get(), [](void* pointer) noexcept {
    delete static_cast<std::shared_ptr<void>*>(pointer);
  });
  std::ignore = held.release();
  const std::vector<std::size_t> shape(tensor.shape.begin(), tensor.shape.end());
  const std::int64_t* strides = tensor.strides.empty() ? nullptr : tensor.strides.data();
  const int device = tensor.space == Space::Cuda ? nb::device::cuda::value : nb::device::cpu::value;
  return nb::ndarray<Annotations...>(tensor.data, shape.size(), shape.data(), owner, strides,
                                     to_dlpack(dtype), device, tensor.device_index)
      .cast(nb::rv_policy::reference);
}

}  // namespace envoi::python
