#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace envoi::cuda {

/// Strings that were slow to compute, a file for each. Any number of processes may share the
/// folder. An entry that is damaged counts as missing, and one that cannot be written is dropped.
class DiskCache {
 public:
  /// An empty path keeps nothing.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// The folder "cuda" in ENVOI_CACHE_DIR, or else in the user's cache for Envoi.
  static DiskCache for_user();

  [[nodiscard]] std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view value) const;

 private:
  [[nodiscard]] std::filesystem::path file_for(std::string_view key) const;

  std::filesystem::path folder_;
};

/// Sixteen hexadecimal digits that are the same on every run.
std::string digest(std::string_view bytes);

}  // namespace envoi::cuda
