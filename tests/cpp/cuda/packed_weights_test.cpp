#include "devices/cuda/packed_weights.h"

#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <span>
#include <vector>

namespace envoi::cuda {
namespace {

TEST(PackedWeights, AreSharedAndGoWithTheWeightThatTheyWereMadeOf) {
  static constexpr std::array<float, 4> kValues = {1, 2, 3, 4};
  const auto read = [] {
    return ir::Bytes(ir::Bytes(), reinterpret_cast<const std::byte*>(kValues.data()));
  };
  ir::WeightPtr weight = std::make_shared<ir::Weight>(ir::Weight{{DType::Float32, {2, 2}}, read});
  bound::View transposed;
  transposed.dtype = DType::Float32;
  transposed.dims = {2, 2};
  transposed.strides = {1, 2};

  PackedWeights weights;
  const std::weak_ptr packed = weights.pack(weight, transposed, 3);
  weights.sweep();
  ASSERT_EQ(weights.pack(weight, transposed, 3), packed.lock());
  std::array<float, 6> values{};
  std::memcpy(values.data(), packed.lock()->read().get(), sizeof(values));
  EXPECT_EQ(values, (std::array<float, 6>{1, 3, 0, 2, 4, 0}));

  const std::weak_ptr source = weight;
  weight.reset();
  EXPECT_TRUE(source.expired());
  weights.sweep();
  EXPECT_TRUE(packed.expired());
}

TEST(PackedWeights, ANarrowedOneGoesWithItsOriginalInOneSweep) {
  const std::vector<float> values(256 * 256, 3);
  const auto read = [&] { return ir::Bytes(ir::Bytes(), std::as_bytes(std::span(values)).data()); };
  ir::WeightPtr weight =
      std::make_shared<ir::Weight>(ir::Weight{{DType::Float32, {256, 256}}, read});
  const bound::View transposed{.dtype = DType::BFloat16, .dims = {256, 256}, .strides = {1, 256}};

  PackedWeights weights;
  const std::weak_ptr packed = weights.pack(weights.narrow(weight), transposed, 256);
  weights.sweep();
  ASSERT_EQ(weights.pack(weights.narrow(weight), transposed, 256), packed.lock());

  weight.reset();
  weights.sweep();
  EXPECT_TRUE(packed.expired());
}

}  // namespace
}  // namespace envoi::cuda
