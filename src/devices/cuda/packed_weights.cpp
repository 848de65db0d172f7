#include "devices/cuda/packed_weights.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <optional>
#include <vector>

#include "runtime/narrow_weights.h"

namespace envoi::cuda {
namespace {

/// Reading a smaller weight takes less time than starting its kernel.
constexpr std::int64_t kFewestNarrowed = 1 << 16;

/// Where each element of a view's first row lies.
ir::Dims row_offsets(const bound::View& view) {
  ir::Dims offsets = {view.offset};
  for (std::size_t axis = 1; axis < view.dims.size(); ++axis) {
    ir::Dims longer;
    for (const std::int64_t offset : offsets) {
      for (std::int64_t step = 0; step < view.dims[axis]; ++step) {
        longer.push_back(offset + step * view.strides[axis]);
      }
    }
    offsets = std::move(longer);
  }
  return offsets;
}

template <std::size_t kBytes>
void copy_rows(std::byte* target, const std::byte* source, const bound::View& view,
               std::int64_t pitch) {
  // A transpose stays in the cache if it takes a few rows at a time.
  constexpr std::int64_t kRowsTogether = 8;
  const ir::Dims offsets = row_offsets(view);
  for (std::int64_t first = 0; first < view.dims[0]; first += kRowsTogether) {
    const std::int64_t last = std::min(first + kRowsTogether, view.dims[0]);
    for (std::size_t column = 0; column < offsets.size(); ++column) {
      for (std::int64_t row = first; row < last; ++row) {
        std::memcpy(target + (row * pitch + column) * kBytes,
                    source + (row * view.strides[0] + offsets[column]) * kBytes, kBytes);
      }
    }
  }
}

ir::Bytes packed_bytes(const ir::Weight& weight, const bound::View& view, std::int64_t pitch) {
  const std::size_t size = dtype_size(view.dtype);
  const auto bytes = std::make_shared<std::vector<std::byte>>(view.dims[0] * pitch * size);
  constexpr std::array kCopies = {copy_rows<1>, copy_rows<2>, copy_rows<4>, copy_rows<8>};
  kCopies.at(std::countr_zero(size))(bytes->data(), weight.read().get(), view, pitch);
  return {bytes, bytes->data()};
}

}  // namespace

ir::WeightPtr PackedWeights::pack(const ir::WeightPtr& weight, const bound::View& view,
                                  std::int64_t pitch) {
  ir::Dims form = {view.offset, pitch};
  form.insert(form.end(), view.dims.begin(), view.dims.end());
  form.insert(form.end(), view.strides.begin(), view.strides.end());
  return packed_.find_or_make({{weight}, form}, [&]() -> ir::WeightPtr {
    const auto read = [source = std::weak_ptr(weight), view, pitch] {
      return packed_bytes(*ir::WeightPtr(source), view, pitch);
    };
    return std::make_shared<ir::Weight>(ir::Weight{{view.dtype, {view.dims[0], pitch}}, read});
  });
}

ir::WeightPtr PackedWeights::narrow(const ir::WeightPtr& weight) {
  if (weight->type.count() < kFewestNarrowed) {
    return nullptr;
  }
  return narrowed_.find_or_make({{weight}}, [&] {
    const std::optional<DType> half = runtime::exact_half_type(*weight);
    return half ? runtime::narrowed(weight, *half) : nullptr;
  });
}

void PackedWeights::sweep() {
  // A packed weight may be made of a narrowed one.
  narrowed_.sweep();
  packed_.sweep();
}

}  // namespace envoi::cuda
