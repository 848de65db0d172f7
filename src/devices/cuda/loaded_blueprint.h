#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "devices/cuda/blueprint.h"
#include "devices/cuda/faults.h"
#include "devices/cuda/loader.h"
#include "fusion/memory.h"

namespace envoi::cuda {

class Tuner;

/// A blueprint with its kernels and weights on the GPU: all that its plans for any sizes share.
class LoadedBlueprint {
 public:
  /// Where a task's choices have no costs, trials at the sizes of `example` leave only the fastest.
  LoadedBlueprint(Session& owner, Blueprint made, const ir::Bindings& example);
  LoadedBlueprint(const LoadedBlueprint&) = delete;
  LoadedBlueprint& operator=(const LoadedBlueprint&) = delete;
  ~LoadedBlueprint();

  /// Has the addresses of the constants and of the flags.
  [[nodiscard]] AddressBook start_book() const;

  /// Whether the buffer's address changes from call to call.
  [[nodiscard]] bool is_port(fusion::BufferId id) const;

  Session& session;
  Blueprint blueprint;
  const fusion::MemoryPlan memory;
  Faults faults;
  /// For each choice of each task.
  std::vector<std::vector<ModulePtr>> modules;
  /// How many tasks there are up to the last one that can fail.
  std::size_t checking_tasks = 0;

 private:
  void load_kernels(const ir::Bindings& example);
  void run_trials(Tuner& tuner, Loader& loader, const ir::Bindings& example);

  /// By buffer. They stay even if their Weight goes.
  std::vector<UploadedWeight> constants_;
};

}  // namespace envoi::cuda
