#pragma once

#include <cstdint>
#include <vector>

#include "devices/cuda/generate/kernels.h"
#include "fusion/follower.h"

namespace envoi::cuda {

/// What a kernel does with its step's result.
class Followers {
 public:
  explicit Followers(const StepContext& context);

  [[nodiscard]] bool empty() const { return followers_.empty(); }
  /// 0 if none needs a partner.
  [[nodiscard]] std::int64_t partner_distance() const;

  /// The step's body. With followers, it hands its result on.
  [[nodiscard]] const fusion::Kernel& body() const { return body_; }

  /// Defines what kernels/followers.cuh expects, for groups of `width` columns.
  void write(KernelWriter& writer, int width) const;

 private:
  fusion::Kernel body_;
  std::vector<fusion::Follower> followers_;
};

bool need_partners(std::span<const fusion::Step> followers, const fusion::Step& leader);

}  // namespace envoi::cuda
