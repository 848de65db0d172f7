#include "devices/cuda/loader.h"

#include "devices/cuda/system/compiler.h"

namespace envoi::cuda {

Loader::Loader(Session& session, const std::vector<const Launch*>& launches) : session_(session) {
  std::vector<std::string_view> sources;
  for (const Launch* launch : launches) {
    const auto [entry, is_new] = modules_.try_emplace(launch->source);
    if (is_new) {
      entry->second = session.find_module(launch->source);
    }
    if (is_new && entry->second == nullptr) {
      binary_positions_.emplace(launch->source, sources.size());
      sources.emplace_back(entry->first);
    }
  }
  const auto cancellation = runtime::Cancellation::of_this_thread();
  binaries_ = std::async(sources.empty() ? std::launch::deferred : std::launch::async,
                         [&session, sources, cancellation] {
                           return compile(sources, session.gpu, session.cache, cancellation);
                         });
}

const ModulePtr& Loader::load(const Launch& launch) {
  ModulePtr& module = modules_.at(launch.source);
  if (module == nullptr) {
    module = std::make_shared<Module>(binaries_.get()[binary_positions_.at(launch.source)], launch);
    session_.add_module(launch.source, module);
  }
  return module;
}

}  // namespace envoi::cuda
