#pragma once

#include <filesystem>
#include <memory>

#include "envoi/tensor.h"
#include "runner/draft.h"

namespace envoi::runner {

/// Reads a NumPy file of either byte order and either axis order. Throws FormatError.
Tensor read_npy(const std::filesystem::path& path);

/// Writes a dense tensor in host memory, to replace `path` when committed. Throws FormatError.
std::unique_ptr<Draft> draft_npy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace envoi::runner
