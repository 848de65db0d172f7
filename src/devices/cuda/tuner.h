#pragma once

#include <cstddef>
#include <future>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "devices/cuda/blueprint.h"
#include "devices/cuda/session.h"

namespace envoi::cuda {

/// ENVOI_CUDA_CHOICES kernels for each step, or else as many as this machine compiles in about four
/// seconds.
Effort tuning_effort();

/// Turns the choices of a blueprint into one loaded kernel for each task. It times the choices that
/// it has not met before, and keeps the verdicts in the disk cache.
class Tuner {
 public:
  /// Starts compiling in the background.
  Tuner(Session& session, const Blueprint& blueprint);

  /// Whether `choose` will run kernels.
  [[nodiscard]] bool needs_trials() const { return needs_trials_; }

  /// The best of a task's choices. Trials overwrite the memory in `book` that the task writes.
  const Launch& choose(const Choices& choices, const AddressBook& book);

  KernelCall load(const Launch& launch);

 private:
  [[nodiscard]] std::string key_of(const Choices& choices) const;
  std::optional<std::size_t> recall(const Choices& choices);
  float time_trial(const Launch& launch, const AddressBook& book);

  Session& session_;
  std::string signature_;
  bool needs_trials_ = false;
  std::unordered_map<std::string, std::size_t> verdicts_;
  std::unordered_map<std::string_view, std::size_t> binary_positions_;
  std::shared_future<std::vector<std::string>> binaries_;
};

}  // namespace envoi::cuda
