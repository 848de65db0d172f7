#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "envoi/model.h"
#include "runtime/routine.h"
#include "runtime/turns.h"

namespace envoi {

/// Models that use one device, which then holds the weights that they have in common once. Their
/// calls take turns. A group is a model with its forks, or the delegates of one loaded .pte.
class Model::Group {
 public:
  /// What the models of one program share.
  struct Loaded {
    Program program;
    /// One for each method.
    std::vector<runtime::Routine> routines;
  };

  explicit Group(const LoadOptions& options);

  /// A further model of the group. Of its states, those named in `shared_states` are the group's.
  static Model load(std::shared_ptr<Group> group, const Program& program,
                    const std::set<std::string>& shared_states = {});

  [[nodiscard]] const std::string& device_name() const { return device_name_; }
  [[nodiscard]] runtime::Turns& turns() { return turns_; }

  // The rest needs the turn.

  [[nodiscard]] runtime::Executor& executor() { return executor_; }

  /// Also frees the programs that have no model left. A destructor could not wait for its turn.
  std::shared_ptr<Loaded> find_or_add(const Program& program);

  /// The value of each of the program's states. One that is new has its initial value.
  std::vector<std::shared_ptr<runtime::Array>> make_states(const Program& program,
                                                           const std::set<std::string>& shared);

 private:
  std::string device_name_;
  runtime::Executor executor_;
  std::vector<std::shared_ptr<Loaded>> programs_;
  std::map<std::string, std::shared_ptr<runtime::Array>> shared_states_;
  runtime::Turns turns_;
};

}  // namespace envoi
