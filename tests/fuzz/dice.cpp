#include "dice.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "ir/literal.h"
#include "ir/text.h"

namespace envoi::fuzz {
namespace {

constexpr std::int64_t kLargestWeight = 1 << 14;
constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();
constexpr std::array<std::int64_t, 4> kExtremes = {kLargest, -kLargest - 1, -kLargest,
                                                   kLargest / 3};
/// Elements repeat after so many, since drawing each would take longer than running the model.
constexpr std::int64_t kPeriod = 37;

}  // namespace

std::int64_t Dice::below(std::int64_t count) {
  return count > 0 ? static_cast<std::int64_t>(engine_() % count) : 0;
}

std::int64_t Dice::number() {
  const std::int64_t nudge = below(3) - 1;
  switch (below(16)) {
    case 0:
      return pick(kExtremes);
    case 1:
    case 2:
      return (std::int64_t{1} << below(63)) + nudge;
    case 3:
      return -below(9);
    case 4:
    case 5:
    case 6:
      return (std::int64_t{8} << below(10)) + nudge;
    case 7:
    case 8:
      return below(100);
    default:
      return below(9);
  }
}

std::vector<std::byte> Dice::elements(DType dtype, std::int64_t count) {
  const DType part = ir::real_type(dtype);
  const std::size_t width = dtype_size(part);
  const bool arbitrary = one_in(4);
  std::vector<std::byte> bytes(count * dtype_size(dtype));
  std::size_t filled = 0;
  for (; filled < std::min(bytes.size(), kPeriod * width); filled += width) {
    const std::uint64_t bits =
        arbitrary ? engine_() : ir::make_integer_literal(part, below(4) - below(2)).bits;
    std::memcpy(&bytes[filled], &bits, width);
  }
  for (; filled < bytes.size(); filled *= 2) {
    std::memcpy(&bytes[filled], bytes.data(), std::min(filled, bytes.size() - filled));
  }
  return bytes;
}

ir::WeightPtr Dice::weight(const ir::Type& type) {
  ir::require(type.count() >= 0 && type.count() <= kLargestWeight, "the weight is too large");
  const auto bytes = std::make_shared<std::vector<std::byte>>(elements(type.dtype, type.count()));
  const auto read = [bytes] { return ir::Bytes(bytes, bytes->data()); };
  return std::make_shared<ir::Weight>(ir::Weight{type, read});
}

}  // namespace envoi::fuzz
