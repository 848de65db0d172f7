#include "devices/cuda/system/shared_library.h"

#include <cuda.h>
#include <dlfcn.h>

#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "ir/text.h"

namespace envoi::cuda {
namespace {

using std::filesystem::path;

std::mutex offered_mutex;
std::vector<path> offered_packages;

/// The folders named nvidia in which Python packages may have put the libraries.
std::vector<path> package_folders() {
  const std::scoped_lock lock(offered_mutex);
  std::vector<path> folders = offered_packages;
  folders.push_back(folder_of(reinterpret_cast<const void*>(&folder_of)) / ".." / "nvidia");
  folders.emplace_back(ENVOI_NVIDIA_PACKAGES);
  return folders;
}

/// The empty path stands for the system's own search.
std::vector<path> folders_to_search() {
  std::vector<path> folders;
  for (const path& packages : package_folders()) {
    if (!packages.empty()) {
      folders.push_back(packages / ir::text("cu", CUDA_VERSION / 1000) / "lib");
      folders.push_back(packages / "cudnn" / "lib");
    }
  }
  folders.emplace_back();
  const char* toolkit = std::getenv("CUDA_HOME");
  folders.push_back(path(toolkit == nullptr ? "/usr/local/cuda" : toolkit) / "lib64");
  return folders;
}

}  // namespace

SharedLibrary::SharedLibrary(std::string file, const std::string& remedy)
    : file_(std::move(file)), handle_(dlopen(file_.c_str(), RTLD_LAZY | RTLD_NOLOAD)) {
  for (const path& folder : folders_to_search()) {
    if (handle_ == nullptr) {
      handle_ = dlopen((folder / file_).c_str(), RTLD_LAZY);
    }
  }
  if (handle_ == nullptr) {
    throw DeviceError(ir::text(file_, " cannot be loaded: ", remedy));
  }
}

void* SharedLibrary::find_symbol(const char* name) const {
  void* symbol = dlsym(handle_, name);
  if (symbol == nullptr) {
    throw DeviceError(
        ir::text(file_, " lacks ", name, ": it must be that of CUDA ", CUDA_VERSION / 1000));
  }
  return symbol;
}

path folder_of(const void* symbol) {
  Dl_info info{};
  return dladdr(symbol, &info) == 0 ? path() : path(info.dli_fname).parent_path();
}

}  // namespace envoi::cuda

/// For the Python package, which knows where on its path NVIDIA's packages are.
extern "C" void envoi_cuda_search_packages(const char* folder) {
  const std::scoped_lock lock(envoi::cuda::offered_mutex);
  envoi::cuda::offered_packages.emplace_back(folder);
}
