#pragma once

#include <array>
#include <cstddef>
#include <span>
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
  /// The steps of the kernel that runs before this one.
  std::span<const fusion::Step> previous = {};
  std::int64_t previous_shared_bytes = 0;
  /// The kernel after this one may start before this one has waited.
  bool next_may_start_early = false;
  /// What a Matvec's kernel takes in: the norm that makes its vector, and steps that follow it.
  const fusion::Step* norm = nullptr;
  std::span<const fusion::Step> followers = {};

  [[nodiscard]] KernelWriter writer() const { return {schedule, gpu}; }

  /// These throw if the step has none.
  [[nodiscard]] const ir::Op& anchor() const;
  [[nodiscard]] const fusion::Kernel& prologue() const;
};

Launch pointwise_kernel(const StepContext& context);
Launch normalize_kernel(const StepContext& context);
Launch reduce_kernel(const StepContext& context);
Launch scan_kernel(const StepContext& context);
/// The passes of an ArgSort or TopK, in order.
std::vector<Launch> sort_kernels(const StepContext& context);
/// The passes of an Eliminate, in order.
std::vector<Launch> elimination_kernels(const StepContext& context);
Launch distance_kernel(const StepContext& context);
/// A Pool or a depthwise Convolution.
Choices window_kernels(const StepContext& context);
/// A Convolution in a half type, with few channels in a group.
Choices narrow_group_kernels(const StepContext& context);
/// A Matmul, QuantizedMatmul or Convolution on the tensor cores.
Choices product_kernels(const StepContext& context);
/// A QuantizedMatmul of any form.
Launch float_product_kernel(const StepContext& context);
/// A Matmul or QuantizedMatmul of one row.
Launch matvec_kernel(const StepContext& context);
Choices half_attention_kernels(const StepContext& context);
Launch float_attention_kernel(const StepContext& context);
Launch query_attention_kernel(const StepContext& context);

/// Defines what kernels/normalization.cuh expects, for a row that `team` threads share.
void write_normalization(KernelWriter& writer, const fusion::Step& step, int team);

/// The widest heads that the attention kernels take. The first is for multiples of 8.
inline constexpr std::int64_t kMaxPackedHeadSize = 256;
inline constexpr std::int64_t kMaxFloatHeadSize = 128;
/// A Matvec keeps its vector in shared memory, of which some GPUs have only 99 KiB.
inline constexpr std::int64_t kMaxVectorBytes = 80 << 10;

/// The largest power of two, up to `width`, such that a view's last axis can be read in aligned
/// packs of so many elements.
int pack_width(const fusion::View& view, int width);

/// Whether a view's last axis can be copied 16 bytes at a time.
inline bool is_in_chunks(const fusion::View& view) {
  const int width = static_cast<int>(16 / dtype_size(view.dtype));
  return pack_width(view, width) == width;
}

inline bool is_constant(const fusion::Schedule& schedule, const fusion::View& view) {
  return schedule.buffers[view.buffer].kind == fusion::Buffer::Kind::Constant;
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

/// 1, unless the step is a grouped Convolution.
std::int64_t count_groups(const StepContext& context);

/// Defines what kernels/geometry.cuh expects, for a Matmul, Convolution or Pool.
void write_geometry(KernelWriter& writer, const StepContext& context);

}  // namespace envoi::cuda
