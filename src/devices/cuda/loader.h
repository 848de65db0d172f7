#pragma once

#include <future>
#include <string>
#include <unordered_map>
#include <vector>

#include "devices/cuda/session.h"

namespace envoi::cuda {

/// Loads kernels, and compiles those that neither the session nor the disk cache has.
class Loader {
 public:
  /// Starts compiling in the background.
  Loader(Session& session, const std::vector<const Launch*>& launches);

  /// One of those launches.
  const ModulePtr& load(const Launch& launch);

 private:
  Session& session_;
  std::unordered_map<std::string, ModulePtr> modules_;
  std::unordered_map<std::string, std::size_t> binary_positions_;
  std::shared_future<std::vector<std::string>> binaries_;
};

}  // namespace envoi::cuda
