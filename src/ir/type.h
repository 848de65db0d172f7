#pragma once

#include <cstddef>
#include <cstdint>
#include <ostream>

#include "ir/dtype.h"
#include "ir/size.h"

namespace envoi::ir {

inline constexpr std::size_t kMaxRank = 64;

/// Values have no layout: element order is row-major wherever it matters.
struct Type {
  DType dtype = DType::Float32;
  Shape shape;

  [[nodiscard]] std::size_t rank() const { return shape.size(); }

  [[nodiscard]] Size elements() const { return product(shape); }

  // These three need literal sizes.
  [[nodiscard]] Dims dims() const { return to_dims(shape); }
  [[nodiscard]] std::int64_t count() const { return elements().value(); }
  [[nodiscard]] std::size_t bytes() const {
    return static_cast<std::size_t>(count()) * dtype_size(dtype);
  }

  bool operator==(const Type&) const = default;
};

inline std::ostream& operator<<(std::ostream& stream, const Type& type) {
  return stream << type.dtype << type.shape;
}

}  // namespace envoi::ir
