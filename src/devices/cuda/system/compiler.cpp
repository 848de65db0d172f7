#include "devices/cuda/system/compiler.h"

#include <cuda.h>
#include <dlfcn.h>
#include <nvrtc.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <future>

#include "devices/cuda/system/shared_library.h"
#include "ir/text.h"

namespace envoi::cuda {
namespace {

struct NvrtcApi {
  SharedLibrary library{ir::text("libnvrtc.so.", CUDA_VERSION / 1000),
                        "run pip install 'envoi[cuda]', or install the CUDA toolkit"};
  ENVOI_IMPORT(nvrtcCompileProgram);
  ENVOI_IMPORT(nvrtcCreateProgram);
  ENVOI_IMPORT(nvrtcDestroyProgram);
  ENVOI_IMPORT(nvrtcGetCUBIN);
  ENVOI_IMPORT(nvrtcGetCUBINSize);
  ENVOI_IMPORT(nvrtcGetErrorString);
  ENVOI_IMPORT(nvrtcGetProgramLog);
  ENVOI_IMPORT(nvrtcGetProgramLogSize);
  ENVOI_IMPORT(nvrtcVersion);

  std::string version;

  NvrtcApi() {
    int major = 0;
    int minor = 0;
    nvrtcVersion(&major, &minor);
    version = ir::text(major, ".", minor);
    // NVRTC opens this by name alone, which fails in a Python package unless it is loaded already.
    const auto folder = folder_of(reinterpret_cast<const void*>(nvrtcVersion));
    dlopen((folder / ("libnvrtc-builtins.so." + version)).c_str(), RTLD_LAZY);
  }
};

const NvrtcApi& nvrtc() {
  // Never destroyed, since another thread may be compiling while the process exits.
  static const auto* api = new NvrtcApi;
  return *api;
}

std::vector<std::string> options_for(const Gpu& gpu) {
  // Without contraction a formula rounds as it is written. Kernels call fma where they want it.
  return {"--gpu-architecture=" + gpu.architecture(), "--std=c++17", "--fmad=false",
          "--device-as-default-execution-space",      "--minimal",   "--no-cache"};
}

class Program {
 public:
  explicit Program(const std::string& source) {
    std::vector<const char*> names;
    std::vector<const char*> texts;
    for (const KernelFile& file : kernel_files()) {
      names.push_back(file.name);
      texts.push_back(file.text);
    }
    check(nvrtc().nvrtcCreateProgram(&program_, source.c_str(), "kernel.cu",
                                     static_cast<int>(names.size()), texts.data(), names.data()));
  }
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;
  ~Program() { nvrtc().nvrtcDestroyProgram(&program_); }

  std::string compile(const std::vector<std::string>& options) {
    std::vector<const char*> pointers(options.size());
    std::ranges::transform(options, pointers.begin(), &std::string::c_str);
    check(
        nvrtc().nvrtcCompileProgram(program_, static_cast<int>(pointers.size()), pointers.data()));
    return read(nvrtc().nvrtcGetCUBINSize, nvrtc().nvrtcGetCUBIN);
  }

 private:
  template <class GetSize, class GetText>
  std::string read(GetSize get_size, GetText get_text) const {
    std::size_t size = 0;
    get_size(program_, &size);
    std::string result(size, '\0');
    get_text(program_, result.data());
    return result;
  }

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) {
      const std::string log = read(nvrtc().nvrtcGetProgramLogSize, nvrtc().nvrtcGetProgramLog);
      throw DeviceError(ir::text("NVRTC failed to compile a kernel: ",
                                 nvrtc().nvrtcGetErrorString(result), "\n", log.c_str()));
    }
  }

  nvrtcProgram program_ = nullptr;
};

}  // namespace

std::size_t compiling_threads() {
  // NVRTC starts one program at a time, so more add nothing.
  constexpr int kMost = 12;
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? std::min(CPU_COUNT(&cores), kMost) : 1;
}

std::string compiler_signature(const Gpu& gpu) {
  std::string inputs = nvrtc().version;
  for (const std::string& option : options_for(gpu)) {
    inputs += option;
  }
  for (const KernelFile& file : kernel_files()) {
    inputs += file.text;
  }
  return digest(inputs);
}

std::vector<std::string> compile(std::span<const std::string_view> sources, const Gpu& gpu,
                                 const DiskCache& cache, runtime::Cancellation cancellation) {
  const std::string signature = compiler_signature(gpu);
  std::vector<std::string> binaries(sources.size());
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < sources.size(); i = next++) {
      cancellation.check();
      const std::string key = ir::text("// ", signature, "\n", sources[i]);
      if (auto found = cache.find(key)) {
        binaries[i] = std::move(*found);
      } else {
        binaries[i] = Program(std::string(sources[i])).compile(options_for(gpu));
        cache.store(key, binaries[i]);
      }
    }
  };
  std::vector<std::future<void>> workers;
  while (workers.size() < std::min(sources.size(), compiling_threads())) {
    workers.push_back(std::async(std::launch::async, work));
  }
  for (std::future<void>& worker : workers) {
    worker.get();
  }
  return binaries;
}

}  // namespace envoi::cuda
