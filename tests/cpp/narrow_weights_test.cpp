#include "runtime/narrow_weights.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <span>
#include <vector>

#include "ir/literal.h"

namespace envoi::runtime {
namespace {

ir::WeightPtr weight_of(const std::vector<float>& values) {
  const auto kept = std::make_shared<std::vector<float>>(values);
  const auto read = [kept] { return ir::Bytes(kept, std::as_bytes(std::span(*kept)).data()); };
  return std::make_shared<ir::Weight>(ir::Weight{{DType::Float32, {std::ssize(values)}}, read});
}

TEST(NarrowWeights, GiveBackEveryValueOfAHalfType) {
  for (const DType half : {DType::BFloat16, DType::Float16}) {
    std::vector<std::uint16_t> codes;
    std::vector<float> values;
    for (std::uint32_t code = 0; code <= 0xFFFF; ++code) {
      if (const double value = ir::to_double({half, code}); !std::isnan(value)) {
        codes.push_back(static_cast<std::uint16_t>(code));
        values.push_back(static_cast<float>(value));
      }
    }
    const ir::WeightPtr weight = weight_of(values);
    EXPECT_EQ(exact_half_type(*weight), half);
    const ir::WeightPtr narrow = narrowed(weight, half);
    ASSERT_EQ(narrow->type, (ir::Type{half, weight->type.shape}));
    EXPECT_EQ(std::memcmp(narrow->read().get(), codes.data(), narrow->type.bytes()), 0);
  }
}

TEST(NarrowWeights, RefuseOneValueThatWouldChange) {
  // Only float16 holds these.
  std::vector<float> values(1001, 1 + 0x1p-10F);
  ASSERT_EQ(exact_half_type(*weight_of(values)), DType::Float16);
  for (const float last : {1 + 0x1p-11F, 0x1p16F, 0x1p-25F, 0x1.8p-24F, 0x1p-14F - 0x1p-25F,
                           0x1p-133F, std::numeric_limits<float>::quiet_NaN()}) {
    values.back() = last;
    EXPECT_EQ(exact_half_type(*weight_of(values)), std::nullopt) << last;
  }
  for (const float only : {0x1p-134F, 0x1.01p20F, std::numeric_limits<float>::quiet_NaN()}) {
    EXPECT_EQ(exact_half_type(*weight_of({only})), std::nullopt) << only;
  }
}

}  // namespace
}  // namespace envoi::runtime
