#include "runtime/drivers.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>

#include "envoi/model.h"
#include "runtime/installed_gpu.h"
#include "runtime/turns.h"

namespace envoi::runtime {
namespace {

/// Best first, among those that compute on a GPU and among those that do not.
constexpr std::array kGpuOrder = {"cuda", "mlx", "cpu"};
constexpr std::array kHostOrder = {"cpu", "cuda", "mlx"};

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

/// "cuda:1" is the second GPU of the driver "cuda".
struct DeviceName {
  std::string driver;
  int index = 0;
};

DeviceName parse(const std::string& name) {
  constexpr std::string_view kIndexed = "cuda:";
  if (name.starts_with(kIndexed)) {
    int index = -1;
    const char* last = name.data() + name.size();
    const auto [end, error] = std::from_chars(name.data() + kIndexed.size(), last, index);
    if (error == std::errc() && end == last && index >= 0) {
      return {"cuda", index};
    }
  }
  if (std::ranges::find(kGpuOrder, name) == kGpuOrder.end()) {
    throw DeviceError(
        ir::text("unknown device '", name, "': expected auto, cpu, cuda, cuda:N or mlx"));
  }
  return {name};
}

Loaded load(const DeviceName& device) {
  const std::string& name = device.driver;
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
  return {driver, driver->probe(device.index)};
}

/// A failure is not remembered, since the user may install what was missing and try again.
Loaded find_driver(const std::string& name) {
  const DeviceName device = parse(name);
  static Turns turns;
  // Never destroyed, since another thread may load a model while the process exits.
  static auto& drivers = *new std::map<std::string, Loaded>();
  const std::scoped_lock lock(turns);
  if (!drivers.contains(name)) {
    try {
      drivers.emplace(name, load(device));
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

/// What ENVOI_DEVICE names. Empty if that leaves the choice to us.
std::string device_from_environment() {
  const char* variable = std::getenv("ENVOI_DEVICE");
  const std::string name = variable == nullptr ? "" : variable;
  return name == "auto" ? "" : name;
}

std::string best_device() {
  const auto* gpu = std::ranges::find_if(kGpuOrder, [](auto& name) { return works(name, true); });
  return gpu == kGpuOrder.end() ? "cpu" : *gpu;
}

std::string why_not_on_gpu(const std::string& name) {
  try {
    find_driver(name);
    return ir::text("the ", name, " device cannot reach it");
  } catch (const DeviceError& error) {
    return error.what();
  }
}

}  // namespace

std::optional<std::string> take_unused_gpu_warning() {
  static std::atomic<bool> is_taken = false;
  if (is_taken || !device_from_environment().empty() || best_device() != "cpu") {
    return std::nullopt;
  }
  const std::string name(device_for_installed_gpu());
  if (name.empty() || is_taken.exchange(true)) {
    return std::nullopt;
  }
  return ir::text("this machine has a GPU, but Envoi will run on the CPU, because ",
                  why_not_on_gpu(name), ". Set ENVOI_DEVICE=cpu to silence this warning.");
}

std::string resolve_device(const std::string& requested) {
  // One GPU has one name, and so one engine.
  const auto canonical = [](const std::string& name) {
    const auto [driver, index] = parse(name);
    return index == 0 ? driver : ir::text(driver, ":", index);
  };
  if (requested != "auto") {
    return canonical(requested);
  }
  if (const std::string chosen = device_from_environment(); !chosen.empty()) {
    try {
      find_driver(chosen);
    } catch (const DeviceError& error) {
      throw DeviceError(ir::text("ENVOI_DEVICE is set to '", chosen, "', but ", error.what()));
    }
    return canonical(chosen);
  }
  if (const std::optional<std::string> warning = take_unused_gpu_warning()) {
    std::fprintf(stderr, "envoi: warning: %s\n", warning->c_str());
  }
  return best_device();
}

std::unique_ptr<Device> open_device(const std::string& name, const DeviceOptions& options) {
  return find_driver(name).driver->open({options.threads, parse(name).index});
}

}  // namespace envoi::runtime

std::vector<std::string> envoi::devices() {
  std::vector<std::string> names;
  for (const bool on_gpu : {true, false}) {
    for (const char* name : on_gpu ? runtime::kGpuOrder : runtime::kHostOrder) {
      if (runtime::works(name, on_gpu)) {
        names.emplace_back(name);
      }
    }
  }
  return names;
}
