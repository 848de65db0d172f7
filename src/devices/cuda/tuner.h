#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "devices/cuda/blueprint.h"
#include "devices/cuda/loader.h"

namespace envoi::cuda {

/// ENVOI_CUDA_CHOICES kernels for each step, or else as many as this machine compiles in about four
/// seconds.
Effort tuning_effort();

/// Picks among choices that have no costs. It times those that it has not met
/// before, and keeps the verdicts in the disk cache.
class Tuner {
 public:
  explicit Tuner(Session& session);

  /// The position of the best, if that takes no trial.
  std::optional<std::size_t> recall(const Choices& choices);

  /// The same, by trials if need be. They overwrite the memory in `book` that the task writes.
  std::size_t choose(const Choices& choices, Loader& loader, const AddressBook& book,
                     const ir::Bindings& bindings);

 private:
  [[nodiscard]] std::string key_of(const Choices& choices) const;
  float time_trial(KernelCall& call);

  Session& session_;
  std::string signature_;
  std::unordered_map<std::string, std::size_t> verdicts_;
};

}  // namespace envoi::cuda
