#pragma once

#include <filesystem>

#include "envoi/tensor.h"

namespace envoi::runner {

/// Reads a NumPy file of either byte order and either axis order. Throws FormatError.
Tensor read_npy(const std::filesystem::path& path);

/// Writes a dense tensor in host memory. Throws FormatError.
void write_npy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace envoi::runner
