#include "runtime/narrow_weights.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <memory>
#include <vector>

namespace envoi::runtime {
namespace {

constexpr std::uint32_t kSign = 0x80000000;
constexpr std::uint32_t kInfinity = 0x7F800000;

/// Loops of a fixed length and without branches are vectorized. Ordinary float32 weights fail in
/// the first chunk.
constexpr std::int64_t kChunk = 256;
using Chunk = std::array<std::uint32_t, kChunk>;

/// All bits set if `condition` holds.
constexpr std::uint32_t mask(bool condition) {
  return condition ? ~0U : 0U;
}

/// Each format takes a float32's bits without the sign. `lost` is zero for a value that it holds.
struct BFloat16 {
  static std::uint32_t lost(std::uint32_t magnitude) {
    return (magnitude & 0xFFFF) | mask(magnitude > kInfinity);
  }
  static std::uint32_t encode(std::uint32_t magnitude) { return magnitude >> 16; }
};

struct Float16 {
  static constexpr int kDroppedBits = 13;
  static constexpr std::uint32_t kSmallestNormal = std::bit_cast<std::uint32_t>(0x1p-14F);
  static constexpr std::uint32_t kOverflow = std::bit_cast<std::uint32_t>(0x1p16F);
  static constexpr std::uint32_t kExponentShift = (127 - 15) << 23;
  /// Its last bit is worth the smallest subnormal, so adding it rounds to a multiple of that.
  static constexpr float kRounder = 0.5F;

  static std::uint32_t lost(std::uint32_t magnitude) {
    const float rounded = std::bit_cast<float>(magnitude) + kRounder - kRounder;
    const std::uint32_t of_subnormal = std::bit_cast<std::uint32_t>(rounded) ^ magnitude;
    const std::uint32_t of_fraction = magnitude % (1U << kDroppedBits);
    const std::uint32_t of_large = magnitude ^ kInfinity;
    return of_fraction | (of_subnormal & mask(magnitude < kSmallestNormal)) |
           (of_large & mask(magnitude >= kOverflow));
  }

  static std::uint32_t encode(std::uint32_t magnitude) {
    const float sum = std::bit_cast<float>(magnitude) + kRounder;
    const auto subnormal =
        std::bit_cast<std::uint32_t>(sum) - std::bit_cast<std::uint32_t>(kRounder);
    // An infinity has the exponent that follows the largest.
    const std::uint32_t normal = (std::min(magnitude, kOverflow) - kExponentShift) >> kDroppedBits;
    const std::uint32_t is_subnormal = mask(magnitude < kSmallestNormal);
    return (subnormal & is_subnormal) | (normal & ~is_subnormal);
  }
};

/// Zeros fill up the last one.
Chunk chunk_at(const std::byte* floats, std::int64_t first, std::int64_t count) {
  Chunk chunk{};
  std::memcpy(chunk.data(), floats + first * sizeof(float),
              std::min(kChunk, count - first) * sizeof(float));
  return chunk;
}

template <class Format>
bool holds_exactly(const std::byte* floats, std::int64_t count) {
  std::uint32_t lost = 0;
  for (std::int64_t first = 0; first < count && lost == 0; first += kChunk) {
    for (const std::uint32_t bits : chunk_at(floats, first, count)) {
      lost |= Format::lost(bits & ~kSign);
    }
  }
  return lost == 0;
}

template <class Format>
ir::Bytes encode_all(const std::byte* floats, std::int64_t count) {
  const auto bytes = std::make_shared<std::vector<std::byte>>(count * sizeof(std::uint16_t));
  std::array<std::uint16_t, kChunk> halves;
  for (std::int64_t first = 0; first < count; first += kChunk) {
    std::ranges::transform(chunk_at(floats, first, count), halves.begin(), [](std::uint32_t bits) {
      return static_cast<std::uint16_t>((bits & kSign) >> 16 | Format::encode(bits & ~kSign));
    });
    std::memcpy(bytes->data() + first * sizeof(std::uint16_t), halves.data(),
                std::min(kChunk, count - first) * sizeof(std::uint16_t));
  }
  return {bytes, bytes->data()};
}

}  // namespace

std::optional<DType> exact_half_type(const ir::Weight& weight) {
  if (weight.type.dtype != DType::Float32) {
    return std::nullopt;
  }
  return exact_half_type(weight.type, weight.read().get());
}

std::optional<DType> exact_half_type(const ir::Type& type, const std::byte* stored) {
  if (type.dtype != DType::Float32) {
    return std::nullopt;
  }
  if (holds_exactly<BFloat16>(stored, type.count())) {
    return DType::BFloat16;
  }
  if (holds_exactly<Float16>(stored, type.count())) {
    return DType::Float16;
  }
  return std::nullopt;
}

ir::WeightPtr narrowed(const ir::WeightPtr& weight, DType half) {
  const auto encode = half == DType::BFloat16 ? encode_all<BFloat16> : encode_all<Float16>;
  const auto read = [source = std::weak_ptr(weight), encode] {
    const ir::WeightPtr floats(source);
    return encode(floats->read().get(), floats->type.count());
  };
  return std::make_shared<ir::Weight>(ir::Weight{{half, weight->type.shape}, read});
}

}  // namespace envoi::runtime
