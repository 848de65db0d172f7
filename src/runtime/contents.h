#pragma once

#include "envoi/program.h"
#include "ir/program.h"

/// What the bindings and tests may see of a program, beyond the public interface.
struct envoi::Program::Contents {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;
  ir::Program program;
};
