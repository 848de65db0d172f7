#pragma once

#include <mlx/fast.h>

#include <string>
#include <vector>

/// Envoi's own kernels for MLX's GPUs, written once for CUDA and Metal.
namespace envoi::mlx_device {

using KernelConstants = std::vector<std::pair<std::string, mlx::core::fast::TemplateArg>>;

/// Whether MLX runs on a GPU for which it can compile them.
bool can_compile_kernels();

/// The body writes `result`, and uses the macros of kernel_source.cpp where the two differ.
mlx::core::fast::CustomKernelFunction make_kernel(const std::string& name,
                                                  const std::vector<std::string>& inputs,
                                                  const char* body);

}  // namespace envoi::mlx_device
