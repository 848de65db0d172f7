#include "runtime/drivers.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>

#include "envoi/model.h"
#include "runtime/turns.h"

namespace envoi::runtime {
namespace {

/// Best first, among those that compute on a GPU and among those that do not.
const std::array<std::string, 3> kGpuOrder = {"cuda", "mlx", "cpu"};
const std::array<std::string, 3> kHostOrder = {"cpu", "cuda", "mlx"};

struct Loaded {
  Driver* driver = nullptr;
  bool is_gpu = false;
};

std::filesystem::path library_path(const std::string& name) {
  Dl_info self{};
  ::dladdr(reinterpret_cast<void*>(&resolve_device), &self);
  const std::filesystem::path core = self.dli_fname;
  return core.parent_path() / ("libenvoi_" + name + core.extension().string());
}

std::string upper_case(std::string name) {
  for (char& letter : name) {
    letter = static_cast<char>(std::toupper(letter));
  }
  return name;
}

Loaded load(const std::string& name) {
  const std::filesystem::path path = library_path(name);
  if (!std::filesystem::exists(path)) {
    throw DeviceError(ir::text("there is no ", path.filename().string(),
                               "; build Envoi again with ENVOI_", upper_case(name), "=ON"));
  }
  // Never closed: buffers and threads of the device may last until the process ends.
  void* library = ::dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = library == nullptr ? nullptr : ::dlsym(library, "envoi_driver");
  if (entry == nullptr) {
    throw DeviceError(ir::text(
        "a library that it needs is missing or of another version; run pip install 'envoi[", name,
        "]' (", ::dlerror(), ")"));
  }
  Driver* driver = reinterpret_cast<decltype(&envoi_driver)>(entry)();
  return {driver, driver->probe()};
}

/// A failure is not remembered, since the user may install what was missing and try again.
Loaded find_driver(const std::string& name) {
  if (std::ranges::find(kGpuOrder, name) == kGpuOrder.end()) {
    throw DeviceError(ir::text("unknown device '", name, "': expected auto, cpu, cuda or mlx"));
  }
  static Turns turns;
  static std::map<std::string, Loaded> drivers;
  const std::scoped_lock lock(turns);
  if (!drivers.contains(name)) {
    try {
      drivers.emplace(name, load(name));
    } catch (const DeviceError& error) {
      throw DeviceError(ir::text("the ", name, " device is not available: ", error.what()));
    }
  }
  return drivers.at(name);
}

bool works(const std::string& name, bool on_gpu) {
  try {
    return find_driver(name).is_gpu == on_gpu;
  } catch (const DeviceError&) {
    return false;
  }
}

}  // namespace

std::string resolve_device(const std::string& requested) {
  if (requested != "auto") {
    return requested;
  }
  const char* variable = std::getenv("ENVOI_DEVICE");
  std::string chosen = variable == nullptr ? "" : variable;
  if (!chosen.empty() && chosen != "auto") {
    try {
      find_driver(chosen);
    } catch (const DeviceError& error) {
      throw DeviceError(ir::text("ENVOI_DEVICE is set to '", chosen, "', but ", error.what()));
    }
    return chosen;
  }
  const auto* gpu = std::ranges::find_if(kGpuOrder, [](auto& name) { return works(name, true); });
  return gpu == kGpuOrder.end() ? "cpu" : *gpu;
}

std::unique_ptr<Device> open_device(const std::string& name, const DeviceOptions& options) {
  return find_driver(name).driver->open(options);
}

}  // namespace envoi::runtime

std::vector<std::string> envoi::devices() {
  std::vector<std::string> names;
  for (const bool on_gpu : {true, false}) {
    for (const std::string& name : on_gpu ? runtime::kGpuOrder : runtime::kHostOrder) {
      if (runtime::works(name, on_gpu)) {
        names.push_back(name);
      }
    }
  }
  return names;
}
