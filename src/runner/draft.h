#pragma once

#include <filesystem>
#include <initializer_list>
#include <string_view>

namespace envoi::runner {

/// The new contents of a file, written beside it. The file itself is untouched until `commit`, so
/// a full disk leaves it whole. Failures are FormatErrors that name the file.
class Draft {
 public:
  /// A pipe or a device cannot be replaced, and is written at once.
  Draft(std::filesystem::path path, std::initializer_list<std::string_view> parts);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() { discard(); }

  void commit();

 private:
  void discard();
  [[noreturn]] void fail(int error);

  std::filesystem::path path_;
  /// What `path_` leads to, so that a link stays one.
  std::filesystem::path target_;
  /// Empty unless there is a temporary file.
  std::filesystem::path temporary_;
};

}  // namespace envoi::runner
