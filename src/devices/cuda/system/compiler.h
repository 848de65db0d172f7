#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "devices/cuda/gpu.h"
#include "devices/cuda/system/disk_cache.h"
#include "runtime/background.h"

namespace envoi::cuda {

struct KernelFile {
  const char* name;
  const char* text;
};

/// The files in kernels/, which the build embeds.
std::span<const KernelFile> kernel_files();

/// Changes whenever the same source could give other machine code.
std::string compiler_signature(const Gpu& gpu);

/// The machine code for each source: from the cache, or else from NVRTC, on every core. It needs no
/// GPU. Throws DeviceError.
std::vector<std::string> compile(std::span<const std::string_view> sources, const Gpu& gpu,
                                 const DiskCache& cache, runtime::Cancellation cancellation = {});

/// How many threads `compile` uses at most.
std::size_t compiling_threads();

}  // namespace envoi::cuda
