#pragma once

#include <chrono>
#include <cstdint>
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
  /// For a program inside a .pte, ExecuTorch's debug handles of the nodes that the kernel computes.
  /// The first is that of its main operator.
  std::vector<std::uint32_t> debug_handles = {};
};

/// Kernels in the order in which they ran.
using Profile = std::vector<KernelEvent>;

}  // namespace envoi
