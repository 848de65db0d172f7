#pragma once

#include <span>

#include "envoi/program.h"
#include "format/format.h"
#include "ir/program.h"

struct envoi::Program::Contents {
  Contents(std::span<const std::byte> file, const format::Lender& lend)
      : bytes(file), owner(lend(file)), program(format::read(file, lend)) {}

  /// An empty name gives the first method. Throws InputError if there is none of that name.
  [[nodiscard]] std::size_t find_method(std::string_view name) const;

  std::span<const std::byte> bytes;
  ir::Bytes owner;
  ir::Program program;
};
