#include "runtime/model_group.h"

#include <algorithm>

#include "runtime/contents.h"
#include "runtime/drivers.h"
#include "runtime/state.h"

namespace envoi {

using runtime::Array;

Model::Group::Group(const LoadOptions& options)
    : device_name_(runtime::resolve_device(options.device)), executor_(device_name_, options) {}

std::shared_ptr<Model::Group::Loaded> Model::Group::find_or_add(const Program& program) {
  for (const std::shared_ptr<Loaded>& loaded : programs_) {
    if (&loaded->program.contents() == &program.contents()) {
      return loaded;
    }
  }
  const auto added = std::make_shared<Loaded>(Loaded{program, {}});
  for (const ir::Method& method : program.contents().program.methods) {
    added->routines.emplace_back(method.graph, executor_, runtime::state_donations(method),
                                 method.input_names);
  }
  programs_.push_back(added);

  // The new program has taken over by now the weights that it has in common with these.
  for (std::shared_ptr<Loaded>& loaded : programs_) {
    if (loaded.use_count() == 1) {
      std::ranges::for_each(loaded->routines, &runtime::Routine::forget);
      loaded = nullptr;
    }
  }
  if (std::erase(programs_, nullptr) > 0) {
    executor_.device().sweep();
  }
  return added;
}

std::vector<std::shared_ptr<Array>> Model::Group::make_states(const Program& program,
                                                              const std::set<std::string>& shared) {
  const std::vector<ir::State>& states = program.contents().program.states;
  std::vector<std::shared_ptr<Array>> values;
  std::vector<std::size_t> fresh;
  // Nothing is written until all is allocated, so too much state is refused at once.
  for (const ir::State& state : states) {
    const auto known = shared_states_.find(state.name);
    if (!shared.contains(state.name) || known == shared_states_.end()) {
      fresh.push_back(values.size());
      values.push_back(
          std::make_shared<Array>(runtime::allocate_state(*state.initial, executor_.device())));
      continue;
    }
    const ir::Type type{known->second->dtype, ir::to_shape(known->second->layout.dims)};
    ir::require(type == state.initial->type, "the shared state ", state.name, " is ", type,
                " in one method and ", state.initial->type, " in another");
    values.push_back(known->second);
  }
  for (const std::size_t position : fresh) {
    initialize_state(*values[position], *states[position].initial, executor_.device());
    if (shared.contains(states[position].name)) {
      shared_states_.emplace(states[position].name, values[position]);
    }
  }
  return values;
}

}  // namespace envoi
