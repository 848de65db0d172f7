#pragma once

#include <optional>
#include <span>

#include "envoi/program.h"
#include "format/format.h"
#include "ir/program.h"

struct envoi::Program::Contents {
  Contents(std::span<const std::byte> file, const format::Lender& lend,
           const format::Finder& find = {})
      : bytes(file), owner(lend(file)), program(format::read(file, lend, find)) {}

  /// `Program::from_bytes` for a program that may have external weights.
  static Program from_bytes(std::span<const std::byte> bytes, std::shared_ptr<const void> owner,
                            const format::Finder& find);

  /// `Program::open` for a part of a file, such as a delegate's data. No size means all the rest.
  static Program open_part(const std::filesystem::path& path, std::size_t offset,
                           std::optional<std::size_t> size);

  /// Throws FormatError if one was not found.
  void require_external_weights() const;

  /// An empty name gives the first method. Throws InputError if there is none of that name.
  [[nodiscard]] std::size_t find_method(std::string_view name) const;

  std::span<const std::byte> bytes;
  ir::Bytes owner;
  ir::Program program;
};
