#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace envoi {

/// An exported model: graphs and weights, for no device in particular. Copies share their data.
class Program {
 public:
  /// Maps and verifies a .envoi file. Throws FormatError.
  static Program open(const std::filesystem::path& path);

  /// Verifies the contents of a .envoi file. The bytes must outlive the program and its models,
  /// which `owner` can ensure. Throws FormatError.
  static Program from_bytes(std::span<const std::byte> bytes, std::shared_ptr<const void> owner);

  /// Writes a .envoi file. If that fails, a file already at `path` stays as it was.
  void save(const std::filesystem::path& path) const;

  /// Reads all of the weights and attachments, and throws FormatError if they are damaged. Opening
  /// a program checks only the rest of it.
  void check_weights() const;

  /// What `save` writes.
  [[nodiscard]] std::span<const std::byte> bytes() const;

  [[nodiscard]] std::vector<std::string> method_names() const;

  /// The graphs as text, for people to read. The wording may change between versions.
  [[nodiscard]] std::string to_string() const;

  /// Private to Envoi.
  struct Contents;
  [[nodiscard]] const Contents& contents() const { return *contents_; }

 private:
  explicit Program(std::shared_ptr<const Contents> contents);

  std::shared_ptr<const Contents> contents_;
};

}  // namespace envoi
