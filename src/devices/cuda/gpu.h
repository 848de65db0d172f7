#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace envoi::cuda {

/// What the generated code needs to know of a GPU. The defaults are those of an A100.
struct Gpu {
  std::string name;
  /// The compute capability, times ten.
  int capability = 80;
  std::int64_t multiprocessors = 108;
  /// Bytes of shared memory in one multiprocessor. The driver takes 1 KiB of them for each block.
  std::int64_t shared_bytes = 164 << 10;
  /// Use only what compute capability 8.0 has.
  bool portable = false;
  /// That of the GPU which runs the kernels, if it only stands in for the one described here.
  std::optional<int> real_capability = std::nullopt;

  [[nodiscard]] bool overlaps_launches() const { return !portable && capability >= 90; }
  [[nodiscard]] bool has_clusters() const { return !portable && capability >= 90; }
  [[nodiscard]] bool has_wgmma() const { return !portable && capability == 90; }
  [[nodiscard]] bool has_float8() const { return !portable && capability >= 89; }

  /// The shared memory that each of so many blocks can have on one multiprocessor.
  [[nodiscard]] std::int64_t shared_bytes_each(std::int64_t blocks) const {
    return shared_bytes / blocks - 1024;
  }

  /// As NVRTC spells it.
  [[nodiscard]] std::string architecture() const {
    return "sm_" + std::to_string(real_capability.value_or(capability)) + (has_wgmma() ? "a" : "");
  }
};

}  // namespace envoi::cuda
