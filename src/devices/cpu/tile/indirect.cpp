#include "devices/cpu/tile/indirect.h"

#include <array>
#include <cstring>

#include "devices/cpu/dtypes.h"
#include "devices/cpu/scalar.h"

namespace envoi::cpu {
namespace {

/// Calls `visitor` with an unsigned zero of that size.
template <class Visitor>
void visit_size(std::size_t bytes, const Visitor& visitor) {
  switch (bytes) {
    case 1:
      return visitor(std::uint8_t{});
    case 2:
      return visitor(std::uint16_t{});
    case 4:
      return visitor(std::uint32_t{});
    default:
      return visitor(std::uint64_t{});
  }
}

template <class Combine>
void combine_halves(const Kernels& kernels, DType dtype, std::uint16_t* target,
                    const std::int64_t* addresses, const float* values, std::int64_t count) {
  const Map to_float = kernels.cast(dtype, DType::Float32);
  const Map to_half = kernels.cast(DType::Float32, dtype);
  std::array<std::uint16_t, kBlock> halves{};
  std::array<float, kBlock> floats{};
  const Operand from_halves{halves.data()};
  const Operand from_floats{floats.data()};
  for (std::int64_t first = 0; first < count;) {
    // Rising addresses cannot repeat, so they can be updated together.
    std::int64_t size = 0;
    do {
      halves[size] = target[addresses[first + size]];
      ++size;
    } while (size < kBlock && first + size < count &&
             addresses[first + size] > addresses[first + size - 1]);
    to_float(floats.data(), &from_halves, size);
    for (std::int64_t i = 0; i < size; ++i) {
      floats[i] = Combine{}(floats[i], values[first + i]);
    }
    to_half(halves.data(), &from_floats, size);
    for (std::int64_t i = 0; i < size; ++i) {
      target[addresses[first + i]] = halves[i];
    }
    first += size;
  }
}

template <class Combine>
void combine_as(const Kernels& kernels, DType dtype, void* target, const std::int64_t* addresses,
                const void* values, std::int64_t count) {
  if (dtype == DType::BFloat16) {
    for (std::int64_t i = 0; i < count; ++i) {
      std::uint16_t& element = static_cast<std::uint16_t*>(target)[addresses[i]];
      element = InBFloat16<Combine>{}(element, static_cast<const float*>(values)[i]);
    }
    return;
  }
  if (dtype == DType::Float16) {
    combine_halves<Combine>(kernels, dtype, static_cast<std::uint16_t*>(target), addresses,
                            static_cast<const float*>(values), count);
    return;
  }
  visit_dtype(dtype, [&]<class T>(T /*zero*/) {
    for (std::int64_t i = 0; i < count; ++i) {
      T& element = static_cast<T*>(target)[addresses[i]];
      element = Combine{}(element, static_cast<const T*>(values)[i]);
    }
  });
}

}  // namespace

void gather(std::size_t element_bytes, void* out, const void* source, const std::int64_t* addresses,
            std::int64_t count) {
  visit_size(element_bytes, [=]<class T>(T /*zero*/) {
    for (std::int64_t i = 0; i < count; ++i) {
      std::memcpy(static_cast<T*>(out) + i, static_cast<const T*>(source) + addresses[i],
                  sizeof(T));
    }
  });
}

void gather_columns(std::size_t element_bytes, void* out, std::int64_t out_stride,
                    const void* source, const Linear& rest, const std::int64_t* offsets,
                    const Box& piece) {
  visit_size(element_bytes, [=]<class T>(T /*zero*/) {
    for (std::int64_t row = 0; row < piece.rows; ++row) {
      T* line = static_cast<T*>(out) + row * out_stride;
      std::int64_t start = rest.start + row * rest.strides.row;
      for (std::int64_t i = 0; i < piece.columns; ++i, start += rest.strides.column) {
        std::memcpy(line + i, static_cast<const T*>(source) + (start + offsets[i]), sizeof(T));
      }
    }
  });
}

void scatter(const Kernels& kernels, ir::Combine combine, DType dtype, void* target,
             const std::int64_t* addresses, const void* values, std::int64_t count) {
  switch (combine) {
    case ir::Combine::Add:
      return combine_as<Plus>(kernels, dtype, target, addresses, values, count);
    case ir::Combine::Multiply:
      return combine_as<Times>(kernels, dtype, target, addresses, values, count);
    case ir::Combine::Minimum:
      return combine_as<Smaller>(kernels, dtype, target, addresses, values, count);
    case ir::Combine::Maximum:
      return combine_as<Larger>(kernels, dtype, target, addresses, values, count);
    case ir::Combine::Replace:
      break;
  }
  visit_size(dtype_size(dtype), [=]<class T>(T /*zero*/) {
    for (std::int64_t i = 0; i < count; ++i) {
      std::memcpy(static_cast<T*>(target) + addresses[i], static_cast<const T*>(values) + i,
                  sizeof(T));
    }
  });
}

}  // namespace envoi::cpu
