#include "devices/cuda/generate/group_norm.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>

#include "devices/cuda/generate/element_code.h"

namespace envoi::cuda {
namespace {

int knob(const char* name, int usual) {
  const char* text = std::getenv(name);
  return text == nullptr ? usual : std::atoi(text);
}

#define kThreads knob("GN_THREADS", 512)
#define kResidentBlocks knob("GN_RESIDENT", 2)
#define kWarps (kThreads / 32)
/// Packs that a thread has in flight.
#define kHeld knob("GN_HELD", 3)
/// Bounds the moments that a block keeps in shared memory.
constexpr std::int64_t kMaxSlabSets = 64;
/// What a block takes of each pixel: two sectors where the cache holds the tensor, else a line.
#define kCachedSlabBytes knob("GN_CACHED", 64)
#define kStreamedSlabBytes knob("GN_STREAMED", 128)
/// Beyond so many packs for each thread, a second kernel costs less than the narrow slabs or the
/// idle multiprocessors do.
#define kMaxWholeItems knob("GN_ITEMS", 8)
constexpr std::int64_t kMomentsBytes = 16;

int pack_width_of(DType dtype, std::int64_t channels) {
  return dividing_width(static_cast<int>(kChunkBits / 8 / dtype_size(dtype)), channels);
}

/// As kernels/group_norm.cuh names them.
struct Slab {
  std::int64_t packs;
  std::int64_t sets;

  [[nodiscard]] std::int64_t block_pixels() const { return kThreads / packs; }
  [[nodiscard]] std::int64_t parts() const { return std::max<std::int64_t>(kWarps / sets, 1); }
};

enum class Pass : std::uint8_t { Whole, Measure, Apply };

class GroupNormWriter {
 public:
  explicit GroupNormWriter(const StepContext& context)
      : context_(context),
        pictures_(context.step.extents.outer),
        pixels_(context.step.extents.length),
        sets_(context.step.extents.inner.value()),
        set_channels_(context.step.body.columns.value() / sets_),
        width_(pack_width_of(context.step.result.dtype, sets_ * set_channels_)) {}

  [[nodiscard]] std::vector<Launch> write() const {
    const Slab narrow = slab_of(kCachedSlabBytes);
    if (surely_at_most(pixels_, narrow.block_pixels() * kMaxWholeItems)) {
      return {launch(Pass::Whole, narrow, 1)};
    }
    const Slab slab = slab_of(kStreamedSlabBytes);
    const ir::Size room =
        floor_divide(context_.gpu.multiprocessors * kResidentBlocks, count_slabs(slab));
    const ir::Size splits =
        maximum(minimum(room, divide_up(pixels_, slab.block_pixels() * kHeld)), 1);
    if (splits == 1) {
      return {launch(Pass::Whole, slab, 1)};
    }
    return {launch(Pass::Measure, slab, splits), launch(Pass::Apply, slab, splits)};
  }

 private:
  /// The narrowest that has so many bytes, or else the widest.
  [[nodiscard]] Slab slab_of(std::int64_t bytes) const {
    const auto pack_bytes = width_ * static_cast<std::int64_t>(dtype_size(context_.step.result.dtype));
    Slab slab{0, 0};
    for (std::int64_t sets = 1; sets <= kMaxSlabSets && slab.packs * pack_bytes < bytes; ++sets) {
      const std::int64_t channels = sets * set_channels_;
      if (sets_ % sets == 0 && channels % width_ == 0 && channels / width_ <= kThreads) {
        slab = {channels / width_, sets};
      }
    }
    return slab;
  }

  [[nodiscard]] ir::Size count_slabs(const Slab& slab) const {
    return pictures_ * (sets_ / slab.sets);
  }

  [[nodiscard]] Launch launch(Pass pass, const Slab& slab, const ir::Size& splits) const {
    // Longer runs would save little, and make more distinct kernels.
    const std::int64_t run = std::gcd(set_channels_, std::min(width_, 2));
    const double epsilon = std::get<ir::LayerNorm>(context_.anchor()).epsilon;

    KernelWriter writer = context_.writer();
    writer.pass_sizes();
    writer.condition("IS_WHOLE", pass == Pass::Whole);
    writer.flag("kMeasures", pass != Pass::Apply);
    writer.flag("kApplies", pass != Pass::Measure);
    writer.number("kWidth", width_);
    writer.number("kRun", run);
    writer.number("kHeld", kHeld);
    writer.number("kMaxSlabSets", kMaxSlabSets);
    const auto define = [&](std::string_view name, const ir::Size& value) {
      writer.line("#define ", name, " ", writer.passed(value));
    };
    const auto define_divisor = [&](std::string_view name, const ir::Size& value) {
      writer.line("#define ", name, "Divisor ", writer.passed_divisor(value));
      writer.line("#define ", name, " index_t(", name, "Divisor.value)");
    };
    define("kEpsilonBits", std::bit_cast<std::int32_t>(static_cast<float>(epsilon)));
    define("kPixels", pixels_);
    define("kBlockPixels", slab.block_pixels());
    define("kSlabSets", slab.sets);
    define("kRounds", floor_divide(pixels_ - 1, splits * slab.block_pixels() * kHeld) + 1);
    define_divisor("kSplits", splits);
    define_divisor("kSlabs", sets_ / slab.sets);
    define_divisor("kSlabPacks", slab.packs);
    define_divisor("kSetRuns", set_channels_ / run);
    define_divisor("kParts", slab.parts());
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
                                   .threads = kThreads,
                                   .resident_blocks = kResidentBlocks});
    result.prefers_l1 = knob("GN_L1", 0) == 1;
    result.variant = pass == Pass::Whole ? "by groups"
                                         : (pass == Pass::Measure ? "by groups, moments" : "by groups, scaling");
    return result;
  }

  const StepContext& context_;
  ir::Size pictures_;
  ir::Size pixels_;
  std::int64_t sets_;
  std::int64_t set_channels_;
  int width_;
};

}  // namespace

bool suits_group_norm(const ir::Type& grouped) {
  const DType dtype = grouped.dtype;
  const ir::Size& groups = grouped.shape[2];
  const ir::Size& group_channels = grouped.shape[3];
  if (ir::compute_type(dtype) != DType::Float32 || !groups.is_literal() ||
      !group_channels.is_literal()) {
    return false;
  }
  const std::int64_t channels = group_channels.value();
  const int width = pack_width_of(dtype, groups.value() * channels);
  return std::lcm(channels, width) / width <= kThreads;
}

std::vector<Launch> group_norm_kernels(const StepContext& context) {
  return GroupNormWriter(context).write();
}

}  // namespace envoi::cuda
