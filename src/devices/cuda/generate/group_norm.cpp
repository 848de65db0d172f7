#include "devices/cuda/generate/group_norm.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "devices/cuda/generate/element_code.h"

namespace envoi::cuda {
namespace {

struct Block {
  int threads;
  /// Packs that a thread has in flight, which fill its registers.
  int held;
};

constexpr int kResidentBlocks = 2;
/// Two such blocks have 48 KiB in flight, which keeps an H100's memory busy.
constexpr Block kFullBlock = {512, 3};
/// With these, a tensor that the L2 cache holds takes up to a fifth less time.
constexpr Block kLightBlock = {256, 4};
constexpr std::int64_t kMaxCachedBytes = 24 << 20;

/// Bounds the moments that a block keeps in shared memory.
constexpr std::int64_t kMaxSlabSets = 64;
/// What a block takes of each pixel: a cache line, or half of one where that makes more blocks.
constexpr std::int64_t kSlabBytes = 128;
constexpr std::int64_t kNarrowSlabBytes = 64;
/// Beyond so many packs for each thread, a second kernel costs less than idle multiprocessors do.
constexpr std::int64_t kMaxWholeItems = 8;
constexpr std::int64_t kMomentsBytes = 16;

int pack_width_of(DType dtype, std::int64_t channels) {
  return dividing_width(static_cast<int>(kChunkBits / 8 / dtype_size(dtype)), channels);
}

/// As kernels/group_norm.cuh names them.
struct Slab {
  Block block;
  std::int64_t packs = 0;
  std::int64_t sets = 0;

  [[nodiscard]] std::int64_t block_pixels() const { return block.threads / packs; }
  [[nodiscard]] std::int64_t round_pixels() const { return block_pixels() * block.held; }
  [[nodiscard]] std::int64_t parts() const {
    return std::max<std::int64_t>(block.threads / 32 / sets, 1);
  }
};

enum class Pass : std::uint8_t { Whole, Measure, Apply };
constexpr std::array kVariants = {"by groups", "by groups, moments", "by groups, scaling"};

class GroupNormWriter {
 public:
  explicit GroupNormWriter(const StepContext& context)
      : context_(context),
        pictures_(context.step.extents.outer),
        pixels_(context.step.extents.length),
        sets_(context.step.extents.inner.value()),
        set_channels_(context.step.body.columns.value() / sets_),
        element_bytes_(static_cast<std::int64_t>(dtype_size(context.step.result.dtype))),
        width_(pack_width_of(context.step.result.dtype, sets_ * set_channels_)),
        is_cached_(
            surely_at_most(context.step.result.elements() * element_bytes_, kMaxCachedBytes)) {}

  [[nodiscard]] std::vector<Launch> write() const {
    const Slab narrow = slab_of(kFullBlock, kNarrowSlabBytes);
    if (surely_at_most(pixels_, narrow.block_pixels() * kMaxWholeItems)) {
      return {launch(Pass::Whole, narrow, 1)};
    }
    const Slab slab = slab_of(is_cached_ ? kLightBlock : kFullBlock, kSlabBytes);
    const ir::Size room =
        floor_divide(context_.gpu.multiprocessors * kResidentBlocks, count_slabs(slab));
    const ir::Size splits = maximum(minimum(room, divide_up(pixels_, slab.round_pixels())), 1);
    if (splits == 1) {
      return {launch(Pass::Whole, slab, 1)};
    }
    return {launch(Pass::Measure, slab, splits), launch(Pass::Apply, slab, splits)};
  }

 private:
  /// The narrowest that has so many bytes, or else the widest.
  [[nodiscard]] Slab slab_of(const Block& block, std::int64_t bytes) const {
    Slab slab{block};
    for (std::int64_t sets = 1; sets <= kMaxSlabSets; ++sets) {
      const std::int64_t channels = sets * set_channels_;
      if (sets_ % sets == 0 && channels % width_ == 0 && channels / width_ <= block.threads) {
        slab = {block, channels / width_, sets};
        if (channels * element_bytes_ >= bytes) {
          break;
        }
      }
    }
    return slab;
  }

  [[nodiscard]] ir::Size count_slabs(const Slab& slab) const {
    return pictures_ * (sets_ / slab.sets);
  }

  /// All are arguments, so that a model's norms of many shapes take few kernels.
  void write_sizes(KernelWriter& writer, const Slab& slab, const ir::Size& splits) const {
    const auto define = [&](std::string_view name, const ir::Size& value) {
      writer.line("#define ", name, " ", writer.passed(value));
    };
    const auto define_divisor = [&](std::string_view name, const ir::Size& value) {
      writer.line("#define ", name, "Divisor ", writer.passed_divisor(value));
      writer.line("#define ", name, " index_t(", name, "Divisor.value)");
    };
    const double epsilon = std::get<ir::LayerNorm>(context_.anchor()).epsilon;
    define("kEpsilonBits", std::bit_cast<std::int32_t>(static_cast<float>(epsilon)));
    define("kPixels", pixels_);
    define("kBlockPixels", slab.block_pixels());
    define("kSlabSets", slab.sets);
    define("kRounds", floor_divide(pixels_ - 1, splits * slab.round_pixels()) + 1);
    define_divisor("kSplits", splits);
    define_divisor("kSlabs", sets_ / slab.sets);
    define_divisor("kSlabPacks", slab.packs);
    define_divisor("kSetRuns", set_channels_ / run());
    define_divisor("kParts", slab.parts());
  }

  /// Longer runs would save little, and make more distinct kernels.
  [[nodiscard]] std::int64_t run() const { return std::gcd(set_channels_, std::min(width_, 2)); }

  [[nodiscard]] Launch launch(Pass pass, const Slab& slab, const ir::Size& splits) const {
    KernelWriter writer = context_.writer();
    writer.pass_sizes();
    writer.condition("IS_WHOLE", pass == Pass::Whole);
    writer.flag("kMeasures", pass != Pass::Apply);
    writer.flag("kApplies", pass != Pass::Measure);
    writer.number("kWidth", width_);
    writer.number("kRun", run());
    writer.number("kHeld", slab.block.held);
    writer.number("kMaxSlabSets", kMaxSlabSets);
    write_sizes(writer, slab, splits);
    if (pass != Pass::Whole) {
      writer.scratch(pictures_ * sets_ * splits * (slab.parts() * kMomentsBytes));
    }
    write_code(writer, "Prologue", context_.prologue(), width_);
    // Norms with different bodies are then measured by one kernel.
    write_code(writer, "Body",
               pass == Pass::Measure ? constant_reader(DType::Float32, 0) : context_.step.body,
               width_);
    Launch result = writer.finish("group_norm", "group_norm.cuh",
                                  {.blocks = count_slabs(slab) * splits,
                                   .threads = slab.block.threads,
                                   .resident_blocks = kResidentBlocks});
    result.prefers_l1 = !is_cached_;
    result.variant = kVariants.at(static_cast<std::size_t>(pass));
    return result;
  }

  const StepContext& context_;
  ir::Size pictures_;
  ir::Size pixels_;
  std::int64_t sets_;
  std::int64_t set_channels_;
  std::int64_t element_bytes_;
  int width_;
  bool is_cached_;
};

}  // namespace

bool suits_group_norm(const ir::Type& grouped) {
  const ir::Size& groups = grouped.shape[2];
  const ir::Size& channels = grouped.shape[3];
  if (ir::compute_type(grouped.dtype) != DType::Float32 || !groups.is_literal() ||
      !channels.is_literal()) {
    return false;
  }
  const int width = pack_width_of(grouped.dtype, groups.value() * channels.value());
  return std::lcm(channels.value(), width) / width <= kLightBlock.threads;
}

std::vector<Launch> group_norm_kernels(const StepContext& context) {
  return GroupNormWriter(context).write();
}

}  // namespace envoi::cuda
