#pragma once

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

namespace envoi::cuda {

/// Strings that were slow to compute, a file for each. Any number of processes may share the
/// folder. An entry that is damaged counts as missing, and one that cannot be written is dropped.
/// The entries that were used longest ago are deleted to keep the folder within its limit.
class DiskCache {
 public:
  /// Room for some ten thousand kernels, at up to 100 KB each.
  static constexpr std::uintmax_t kDefaultLimit = std::uintmax_t{1} << 30U;

  /// An empty path keeps nothing. The limit is in bytes.
  explicit DiskCache(std::filesystem::path folder, std::uintmax_t limit = kDefaultLimit)
      : folder_(std::move(folder)), limit_(limit) {}

  /// The folder "cuda" in ENVOI_CACHE_DIR, or else in the user's cache for Envoi, with the limit in
  /// ENVOI_CACHE_MAX_BYTES. Throws DeviceError if that is not a number.
  static DiskCache for_user();

  [[nodiscard]] std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view value) const;

 private:
  [[nodiscard]] std::filesystem::path file_for(std::string_view key) const;
  /// Deletes entries until `bytes` more would fit.
  void make_room(std::uintmax_t bytes) const;

  std::filesystem::path folder_;
  std::uintmax_t limit_;
  mutable std::mutex mutex_;
  /// How much more may be stored before the folder is measured again.
  mutable std::uintmax_t room_ = 0;
};

/// Sixteen hexadecimal digits that are the same on every run.
std::string digest(std::string_view bytes);

}  // namespace envoi::cuda
