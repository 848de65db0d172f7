#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "envoi/tensor.h"

namespace envoi {

/// An input or a result of a method.
struct TensorInfo {
  /// The size of an axis that can change from call to call.
  static constexpr std::int64_t kDynamic = -1;

  /// Empty for a result.
  std::string name;
  DType dtype = DType::Float32;
  std::vector<std::int64_t> shape;
};

/// What `Model::run` takes and returns, in order.
struct Signature {
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> results;
};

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

  /// An empty `method` names the first. Throws InputError if there is none of that name.
  [[nodiscard]] Signature signature(std::string_view method = {}) const;

  /// The files that travel with the program, such as "tokenizer.json".
  [[nodiscard]] std::vector<std::string> attachment_names() const;

  /// A copy of its bytes, or nothing if there is none of that name.
  [[nodiscard]] std::optional<std::string> attachment(std::string_view name) const;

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
