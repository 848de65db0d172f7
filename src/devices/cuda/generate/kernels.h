#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "devices/cuda/generate/kernel_writer.h"

/// Each function here writes the kernels for one kind of step, whose operands `arrange` has put in
/// a layout that the kernel reads.
namespace envoi::cuda {

struct StepContext {
  const fusion::Schedule& schedule;
  const fusion::Step& step;
  const Gpu& gpu;
  /// No more choices than this are wanted.
  std::size_t max_choices = 1;

  [[nodiscard]] KernelWriter writer() const { return {schedule, gpu}; }

  /// These two throw if the step has none.
  [[nodiscard]] const ir::Op& anchor() const;
  [[nodiscard]] const fusion::Kernel& prologue() const;
};

Launch pointwise_kernel(const StepContext& context);
Launch normalize_kernel(const StepContext& context);
Launch reduce_kernel(const StepContext& context);
Launch scan_kernel(const StepContext& context);
/// The passes of an ArgSort, in order.
std::vector<Launch> sort_kernels(const StepContext& context);
/// A Pool or a depthwise Convolution.
Choices window_kernels(const StepContext& context);
/// A Matmul or Convolution on the tensor cores.
Choices product_kernels(const StepContext& context);
Choices half_attention_kernels(const StepContext& context);
Launch float_attention_kernel(const StepContext& context);

/// The widest heads that the attention kernels take.
inline constexpr std::int64_t kMaxHalfHeadSize = 256;
inline constexpr std::int64_t kMaxFloatHeadSize = 128;

/// The largest power of two, up to `width`, such that a view's last axis can be read in aligned
/// packs of so many elements.
int pack_width(const fusion::View& view, int width);

/// Whether a half type's last axis can be copied 16 bytes at a time.
inline bool is_in_chunks(const fusion::View& view) {
  return pack_width(view, 8) == 8;
}

/// One spatial axis of a Convolution or Pool.
struct Axis {
  std::int64_t input = 1;
  std::int64_t output = 1;
  std::int64_t window = 1;
  std::int64_t stride = 1;
  std::int64_t before = 0;
  std::int64_t dilation = 1;
  std::int64_t pitch = 0;

  /// The last input coordinate that a window reads, before the padding is taken off.
  [[nodiscard]] std::int64_t reach() const {
    return (output - 1) * stride + (window - 1) * dilation;
  }
};

/// Depth, height and width. Those that the operator lacks have size 1.
std::array<Axis, 3> axes_of(const StepContext& context);

/// Defines what kernels/geometry.cuh expects, for a Matmul, Convolution or Pool.
void write_geometry(KernelWriter& writer, const StepContext& context);

}  // namespace envoi::cuda
