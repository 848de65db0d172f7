#include "bindings/executorch/loading.h"

#include <executorch/runtime/executor/pte_data_map.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "format/header.h"
#include "runtime/contents.h"
#include "runtime/drivers.h"
#include "runtime/model_group.h"

namespace envoi::delegate {
namespace {

using Buffer = std::shared_ptr<const et::FreeableBuffer>;

std::span<const std::byte> bytes_of(const Buffer& buffer) {
  return {static_cast<const std::byte*>(buffer->data()), buffer->size()};
}

std::string read_spec(et::ArrayRef<et::CompileSpec> specs, std::string_view key,
                      std::string value = {}) {
  for (const et::CompileSpec& spec : specs) {
    if (spec.key == key) {
      value.assign(static_cast<const char*>(spec.value.buffer), spec.value.nbytes);
    }
  }
  return value;
}

/// Whether the map is the one inside ExecuTorch's Program. With a .ptd, a method gets either a new
/// map that joins the two, or the caller's, which other programs may have too.
bool belongs_to_program(const et::NamedDataMap* map) {
  return dynamic_cast<const et::internal::PteDataMap*>(map) != nullptr;
}

/// A part that names its method is one of several methods of a program, which share all its state.
std::set<std::string> states_to_share(const Program& program, const std::string& method) {
  std::set<std::string> names;
  for (const ir::State& state : program.contents().program.states) {
    if (state.is_shared || !method.empty()) {
      names.insert(state.name);
    }
  }
  return names;
}

/// Whether the two are the same .envoi file. A header has the checksum of the weights.
bool same_program(const Program& left, const Program& right) {
  const auto header = [](const Program& program) {
    return program.bytes().first(format::read_header(program.bytes()).size);
  };
  return std::ranges::equal(header(left), header(right));
}

/// What the parts of one loaded .pte have in common. It lasts as long as any of them.
class LoadedFile : public std::enable_shared_from_this<LoadedFile> {
 public:
  static std::shared_ptr<LoadedFile> find(const et::NamedDataMap& map) {
    static std::mutex mutex;
    static std::map<Identity, std::weak_ptr<LoadedFile>> files;
    const Identity identity = identity_of(map);
    const std::scoped_lock lock(mutex);
    std::erase_if(files, [](const auto& entry) { return entry.second.expired(); });
    std::shared_ptr<LoadedFile> file = files[identity].lock();
    if (file == nullptr) {
      file = std::make_shared<LoadedFile>();
      files[identity] = file;
    }
    return file;
  }

  /// The bytes are null if the map has no such key.
  format::Image read_weight(const et::NamedDataMap& map, const std::string& key) {
    const std::scoped_lock lock(mutex_);
    Buffer buffer = weights_[key].lock();
    if (buffer == nullptr) {
      et::Result<et::FreeableBuffer> found = map.get_data(key);
      if (found.error() == et::Error::NotFound) {
        return {};
      }
      if (!found.ok()) {
        throw FormatError(ir::text("ExecuTorch cannot read the weight '", key, "': its error is ",
                                   static_cast<int>(found.error())));
      }
      buffer = std::make_shared<et::FreeableBuffer>(std::move(*found));
      weights_[key] = buffer;
    }
    return {ir::Bytes(buffer, bytes_of(buffer).data()), buffer->size()};
  }

  /// `caller` is the method of the .pte that the part is in.
  LoadedPart add(Program program, const std::string& method, const std::string& device,
                 const std::string& caller) {
    const std::scoped_lock lock(mutex_);
    if (!method.empty()) {
      program = first_copy_of(program);
    }
    const std::set<std::string> states = states_to_share(program, method);
    const auto membership = std::make_shared<std::shared_ptr<LoadedFile>>(shared_from_this());
    for (const std::string& state : states) {
      require_shareable(state, device, caller);
    }
    std::shared_ptr<Model::Group>& group = groups_[device];
    if (group == nullptr) {
      group = std::make_shared<Model::Group>(LoadOptions{.device = device});
    }
    Model model = Model::Group::load(group, program, states);
    for (const std::string& state : states) {
      states_[state].device = device;
      states_[state].users[caller] = membership;
    }
    return {std::move(program), method, std::move(model), membership};
  }

 private:
  using Identity = std::vector<const void*>;

  struct SharedState {
    std::string device;
    std::map<std::string, std::weak_ptr<const void>> users;
  };

  /// The keys of another map lie in its files' memory, as their weights do. Two programs may have
  /// been loaded from that same memory, so it is good for sharing weights but not state.
  static Identity identity_of(const et::NamedDataMap& map) {
    Identity keys;
    const et::Result<std::uint32_t> count = map.get_num_keys();
    const bool goes_by_keys = !belongs_to_program(&map) && count.ok();
    for (std::uint32_t index = 0; goes_by_keys && index < *count; ++index) {
      const et::Result<const char*> key = map.get_key(index);
      keys.push_back(key.ok() ? static_cast<const void*>(*key) : &map);
    }
    return keys.empty() ? Identity{&map} : keys;
  }

  /// ExecuTorch stores a blob once, but hands it to each method anew.
  Program first_copy_of(const Program& program) {
    const auto is_same = [&](const Program& known) { return same_program(known, program); };
    const auto found = std::ranges::find_if(programs_, is_same);
    return found != programs_.end() ? *found : programs_.emplace_back(program);
  }

  void require_shareable(const std::string& name, const std::string& device,
                         const std::string& caller) const {
    const auto state = states_.find(name);
    if (state == states_.end()) {
      return;
    }
    if (state->second.device != device) {
      throw DeviceError(ir::text("the method '", caller, "' cannot be loaded on ", device,
                                 ", since it shares the state ", name, ", which is on ",
                                 state->second.device));
    }
    // Its caller would take it for a second model, with a state of its own.
    const auto user = state->second.users.find(caller);
    if (user != state->second.users.end() && !user->second.expired()) {
      throw UnsupportedError(
          ir::text("the method '", caller, "' shares the state ", name,
                   " and is loaded already; load the .pte again for a second copy"));
    }
  }

  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<const et::FreeableBuffer>> weights_;
  /// Those of the parts that name their method.
  std::vector<Program> programs_;
  /// For each device.
  std::map<std::string, std::shared_ptr<Model::Group>> groups_;
  std::map<std::string, SharedState> states_;
};

}  // namespace

LoadedPart load_part(const et::BackendInitContext& context, et::FreeableBuffer blob,
                     et::ArrayRef<et::CompileSpec> specs) {
  const et::NamedDataMap* map = context.get_named_data_map();
  std::shared_ptr<LoadedFile> file;
  const auto find_weight = [&](const std::string& key) {
    if (map == nullptr) {
      return format::Image();
    }
    file = file != nullptr ? file : LoadedFile::find(*map);
    return file->read_weight(*map, key);
  };
  // Other parts may go on using its weights after this one is destroyed.
  const Buffer owner = std::make_shared<et::FreeableBuffer>(std::move(blob));
  const Program program = Program::Contents::from_bytes(bytes_of(owner), owner, find_weight);
  // A missing weight then fails the load, and not the first call.
  program.contents().require_external_weights();

  const std::string device = read_spec(specs, "device", "auto");
  const std::string method = read_spec(specs, "method");
  const std::string caller = context.get_method_name() != nullptr ? context.get_method_name() : "";
  if (!states_to_share(program, method).empty()) {
    if (!belongs_to_program(map)) {
      throw UnsupportedError(
          ir::text("the method '", caller, "' shares its state, so it cannot be ",
                   "loaded with a .ptd, which hides from a delegate which program it is in"));
    }
    file = LoadedFile::find(*map);
  }
  if (file == nullptr) {
    return {program, method, Model(program, {.device = device})};
  }
  return file->add(program, method, runtime::resolve_device(device), caller);
}

}  // namespace envoi::delegate
