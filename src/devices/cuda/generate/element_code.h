#pragma once

#include <cstddef>
#include <string_view>

#include "devices/cuda/generate/kernel_writer.h"

namespace envoi::cuda {

/// How many columns a thread should take together: a power of two that divides their number.
int natural_width(const fusion::Kernel& kernel);

/// The largest power of two, up to `width`, that always divides `count`.
int dividing_width(int width, const ir::Size& count);

/// Defines the struct `name`, which runs `kernel` on `width` columns as kernels/elements.cuh says.
void write_code(KernelWriter& writer, std::string_view name, const fusion::Kernel& kernel,
                int width);

/// A prologue that loads `view`, with its first `row_axes` axes as rows and the rest as columns.
fusion::Kernel view_reader(const fusion::View& view, std::size_t row_axes);

/// A body that gives back what it would have stored.
fusion::Kernel without_store(fusion::Kernel body);

/// A prologue that gives one number everywhere.
fusion::Kernel constant_reader(DType dtype, double value);

}  // namespace envoi::cuda
