#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace envoi {

/// One run of one kernel.
struct KernelEvent {
  using Clock = std::chrono::steady_clock;

  /// For people to read. The wording may change between versions.
  std::string name;
  Clock::time_point start;
  Clock::time_point end;
};

/// Kernels in the order in which they ran.
using Profile = std::vector<KernelEvent>;

}  // namespace envoi
