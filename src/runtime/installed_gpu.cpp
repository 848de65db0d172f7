#include "runtime/installed_gpu.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>

namespace envoi::runtime {
namespace {

#if defined(__APPLE__) && defined(__aarch64__)
constexpr bool kIsAppleSilicon = true;
#else
constexpr bool kIsAppleSilicon = false;
#endif

// From CUresult, since the core is built without CUDA's headers.
constexpr int kCudaStubLibrary = 34;
constexpr int kCudaNoDevice = 100;

bool has_nvidia_gpu() {
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    if (const std::string_view list = visible; list.empty() || list.starts_with('-')) {
      return false;
    }
  }
  // Never closed, since a driver that has started has threads.
  void* driver = ::dlopen("libcuda.so.1", RTLD_LAZY);
  void* start = driver == nullptr ? nullptr : ::dlsym(driver, "cuInit");
  if (start != nullptr) {
    // Any other failure is that of a broken driver, which nobody installs without a GPU.
    const int result = reinterpret_cast<int (*)(unsigned)>(start)(0);
    if (result != kCudaStubLibrary) {
      return result != kCudaNoDevice;
    }
  }
  // A container may have been given the GPU, but not the driver's library.
  return ::access("/dev/nvidiactl", F_OK) == 0;
}

}  // namespace

std::string_view device_for_installed_gpu() {
  if (kIsAppleSilicon) {
    return "mlx";
  }
  return has_nvidia_gpu() ? "cuda" : "";
}

}  // namespace envoi::runtime
