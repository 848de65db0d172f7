#pragma once

#include <executorch/runtime/backend/interface.h>

#include <memory>
#include <string>

#include "envoi/model.h"

/// Loads the delegated parts of a .pte, and lets those of one loaded file find each other.
namespace envoi::delegate {

namespace et = ::executorch::runtime;

struct LoadedPart {
  Program program;
  /// Empty names the program's first.
  std::string method;
  Model model;
  /// Its hold on what it has in common with other parts. Null if that is nothing.
  std::shared_ptr<const void> membership = nullptr;
};

/// Throws one of Envoi's errors.
LoadedPart load_part(const et::BackendInitContext& context, et::FreeableBuffer blob,
                     et::ArrayRef<et::CompileSpec> specs);

}  // namespace envoi::delegate
