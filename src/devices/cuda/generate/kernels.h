#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <limits>
#include <span>
#include <vector>

#include "devices/cuda/generate/kernel_writer.h"

/// Each function here writes the kernels for one kind of step, whose operands are in a layout that
/// the kernel reads. A step of symbolic sizes may get kernels for several ranges of them.
namespace envoi::cuda {

/// These throw if the step has none.
const ir::Op& anchor_of(const fusion::Step& step);
const fusion::Kernel& prologue_of(const fusion::Step& step);

struct StepContext {
  const fusion::Schedule& schedule;
  const fusion::Step& step;
  const Gpu& gpu;
  ir::Conditions& conditions;
  /// No more choices than this are wanted.
  std::size_t max_choices = 1;
  /// The steps of the kernel that runs before this one.
  std::span<const fusion::Step> previous = {};
  std::int64_t previous_shared_bytes = 0;
  /// The kernel after this one may start before this one has waited.
  bool next_may_start_early = false;
  /// What the kernel takes in: the norm that makes a GEMV's vector, the step's followers, and a
  /// GEMV's trailers with theirs.
  const fusion::Step* norm = nullptr;
  std::span<const fusion::Step> followers = {};
  std::span<const fusion::Step> trailers = {};

  [[nodiscard]] KernelWriter writer() const;

  [[nodiscard]] const ir::Op& anchor() const;
  [[nodiscard]] const fusion::Kernel& prologue() const;
};

/// Of the steps that are joined after a leader, those before the first trailer.
inline std::span<const fusion::Step> followers_among(std::span<const fusion::Step> steps) {
  const auto has_anchor = [](const fusion::Step& step) { return step.anchor.has_value(); };
  return {steps.begin(), std::ranges::find_if(steps, has_anchor)};
}

Launch pointwise_kernel(const StepContext& context);
Choices normalize_kernels(const StepContext& context);
Choices reduce_kernels(const StepContext& context);
Launch scan_kernel(const StepContext& context);
/// The passes of an ArgSort or TopK, in order.
std::vector<Choices> sort_kernels(const StepContext& context);
/// The passes of an Eliminate, in order.
std::vector<Launch> elimination_kernels(const StepContext& context);
Launch distance_kernel(const StepContext& context);
/// A Pool or a depthwise Convolution.
Choices window_kernels(const StepContext& context);
/// A Convolution in a half type, with few channels in a group.
Choices narrow_group_kernels(const StepContext& context);
/// A Matmul, QuantizedMatmul or Convolution on the tensor cores.
Choices gemm_kernels(const StepContext& context);
/// A GatherMatmul on the tensor cores, after `expert_sort_kernel`.
Choices expert_gemm_kernels(const StepContext& context);
/// Sorts a GatherMatmul's pairs of a row and an expert by expert, into the workspace.
Launch expert_sort_kernel(const StepContext& context);
/// For a GatherMatmul, defines what kernels/experts.cuh expects.
void write_experts(KernelWriter& writer, const fusion::Step& step, bool is_sorted);
/// How many tiles of so many rows a product may need.
ir::Size count_row_tiles(const fusion::Step& step, std::int64_t tile_rows);
/// A Recurrence or PagedRecurrence.
std::vector<Launch> recurrence_kernels(const StepContext& context);
/// A QuantizedMatmul of any form, or the same for a GatherMatmul.
Choices float_gemm_kernels(const StepContext& context);
/// A float32 Matmul by weights that are held in 16 bits.
Choices mixed_gemm_kernels(const StepContext& context);
/// A Matmul or QuantizedMatmul of one row, or a GatherMatmul of few.
Launch gemv_kernel(const StepContext& context);
/// The same for up to kMaxFewRows, in a half type or by weights that are held in one.
Launch few_rows_kernel(const StepContext& context);
Choices tiled_attention_kernels(const StepContext& context);
Launch float_attention_kernel(const StepContext& context);
Choices query_attention_kernels(const StepContext& context);
/// Each takes some of the spans of a PagedAttention.
std::vector<Choices> paged_attention_kernels(const StepContext& context);

/// Defines what kernels/normalization.cuh expects, for a row that `team` threads share. Each holds
/// `held_items` groups of it in registers, or none. A `width` of 0 suits the step.
void write_normalization(KernelWriter& writer, const fusion::Step& step, int team,
                         std::int64_t held_items, int width = 0);

/// The same for the context's own step, and what kernels/normalized_row.cuh expects besides.
void write_normalized_row(KernelWriter& writer, const StepContext& context, int team,
                          std::int64_t held_items);

/// How many groups a row of a norm has, as a kernel takes it with or without followers that need
/// partners.
ir::Size count_row_groups(const fusion::Step& norm, bool has_partners);

/// How many groups of a row each of a team holds. 0 if that is too many, or depends on the sizes.
std::int64_t held_items(const fusion::Step& step, int team);

/// How far apart two powers of two are, as the cost of taking one where the other is wanted.
inline double octaves_between(std::int64_t left, std::int64_t right) {
  return std::abs(std::log2(static_cast<double>(left) / static_cast<double>(right)));
}

inline constexpr double kCannotRun = std::numeric_limits<double>::infinity();

/// Kernels copy 16 bytes at a time where they can.
inline constexpr std::int64_t kChunkBits = 128;

/// The widest heads that the attention kernels take. The first is for multiples of 8.
inline constexpr std::int64_t kMaxPackedHeadSize = 256;
inline constexpr std::int64_t kMaxFloatHeadSize = 128;
/// Of the queries and keys alone, in an Attention of a half type.
inline constexpr std::int64_t kMaxHalfKeySize = 512;
/// The rows of a product are the 8 columns of an mma if they are few, and one tile if short.
inline constexpr std::int64_t kMaxFewRows = 8;
inline constexpr std::int64_t kMaxShortRows = 64;
/// The sort counts their rows in shared memory.
inline constexpr std::int64_t kMaxExperts = 8192;
inline constexpr int kGemvThreads = 256;
/// The columns that a thread's followers take in a GEMM or a norm, and that TMA fetches together.
inline constexpr int kFollowerWidth = 8;
inline constexpr int kStripColumns = 32;
/// A GEMV keeps its vector in shared memory, of which some GPUs have only 99 KiB.
inline constexpr std::int64_t kMaxVectorBytes = 80 << 10;

/// The largest power of two, up to `width`, such that a view's last axis can be read in aligned
/// packs of so many elements.
int pack_width(const fusion::View& view, int width);

/// How many of a view's elements make a chunk.
inline int chunk_width(const fusion::View& view) {
  return static_cast<int>(kChunkBits / 8 / dtype_size(view.dtype));
}

/// Whether a view's last axis can be copied a chunk at a time.
inline bool is_in_chunks(const fusion::View& view) {
  return pack_width(view, chunk_width(view)) == chunk_width(view);
}

/// Whether all the axes but the first make one contiguous row.
inline bool has_dense_rows(const fusion::View& view) {
  const ir::Shape dense = ir::row_major_strides(view.dims);
  for (std::size_t axis = 1; axis < dense.size(); ++axis) {
    if (view.dims[axis] != 1 && view.strides[axis] != dense[axis]) {
      return false;
    }
  }
  return true;
}

inline bool is_literal(const fusion::View& view) {
  return view.offset.is_literal() && is_literal(view.dims) && is_literal(view.strides);
}

/// Whether it is the same part of a weight in every call. Such a view is packed for its kernel.
inline bool is_constant(const fusion::Schedule& schedule, const fusion::View& view) {
  return schedule.buffers[view.buffer].kind == fusion::Buffer::Kind::Constant && is_literal(view);
}

/// One spatial axis of a Convolution or Pool.
struct Axis {
  ir::Size input = 1;
  ir::Size output = 1;
  std::int64_t window = 1;
  std::int64_t stride = 1;
  ir::Size before = 0;
  std::int64_t dilation = 1;
  ir::Size pitch = 0;

  /// The last input coordinate that a window reads, before the padding is taken off.
  [[nodiscard]] ir::Size reach() const { return (output - 1) * stride + (window - 1) * dilation; }
};

/// Depth, height and width. Those that the operator lacks have size 1.
std::array<Axis, 3> axes_of(const StepContext& context);

/// 1, unless the step is a grouped Convolution.
std::int64_t count_groups(const StepContext& context);

/// Defines what kernels/geometry.cuh expects, for a Matmul, Convolution or Pool.
void write_geometry(KernelWriter& writer, const StepContext& context);

}  // namespace envoi::cuda
