#include <algorithm>
#include <bit>

#include "devices/cuda/generate/attention.h"
#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/kernels.h"

namespace envoi::cuda {
namespace {

using Op = ir::PagedAttention;

/// If no span can be longer than this, the decoding kernel takes each token by itself.
constexpr std::int64_t kLongestShortSpan = 16;
constexpr std::int64_t kCounters = kCounterBytes / sizeof(std::uint32_t);
/// TMA's coordinates have 32 bits.
constexpr std::int64_t kMaxStreamedRows = (std::int64_t{1} << 31) - 1;

/// 1 if the size, which is positive, is at most `limit`, and else 0.
ir::Size is_at_most(const ir::Size& size, std::int64_t limit) {
  return minimum(floor_divide(limit, size), 1);
}

class Writer {
 public:
  explicit Writer(const StepContext& context)
      : context_(context),
        op_(std::get<Op>(context.anchor())),
        dtype_(context.step.result.dtype),
        tokens_(operand(Op::kQueries).dims[0]),
        spans_(operand(Op::kSpans).dims[0]),
        heads_(operand(Op::kQueries).dims[1].value()),
        groups_(operand(Op::kKeys).dims[1].value()),
        page_size_(operand(Op::kKeys).dims[2].value()),
        key_size_(operand(Op::kKeys).dims[3].value()),
        value_size_(operand(Op::kValues).dims[3].value()) {
    const ir::Size longest = tokens_ - spans_ + 1;
    const bool has_tiles =
        ir::is_half(dtype_) || std::max(key_size_, value_size_) <= kMaxFloatHeadSize;
    all_are_short_ = has_tiles ? is_at_most(maximum(longest, 1), kLongestShortSpan) : 1;
    short_span_ = 1 + (longest - 1) * all_are_short_;
  }

  [[nodiscard]] std::vector<Choices> write() const {
    std::vector<Choices> launches;
    if (all_are_short_ != 1) {
      launches.push_back(can_stream() ? streamed_kernels() : Choices{tiled_kernel()});
    }
    launches.push_back(decoding_kernels());
    return launches;
  }

 private:
  [[nodiscard]] const fusion::View& operand(std::size_t position) const {
    return context_.step.operands[position];
  }

  [[nodiscard]] ir::Size most_keys() const { return operand(Op::kTable).dims[1] * page_size_; }

  [[nodiscard]] ir::Size pool_rows() const {
    return operand(Op::kKeys).dims[0] * groups_ * page_size_;
  }

  [[nodiscard]] ir::Size count_tile_blocks(std::int64_t queries) const {
    return (divide_up(tokens_, queries) + spans_ - 1) * heads_ * (1 - all_are_short_);
  }

  /// Defines what kernels/pages.cuh expects. With `streams`, TMA reads the pools.
  [[nodiscard]] KernelWriter begin(int width, bool streams = false) const {
    KernelWriter writer = context_.writer();
    writer.operand("queries", operand(Op::kQueries));
    for (const auto& [name, position] : {std::pair("keys", Op::kKeys), {"values", Op::kValues}}) {
      writer.operand(name, operand(position));
      if (streams) {
        writer.map({.dims = {key_size_, pool_rows()},
                    .strides = {key_size_ * 2},
                    .box = {64, static_cast<std::uint32_t>(page_size_)},
                    .steps = {1, 1}});
      }
    }
    writer.operand("spans", operand(Op::kSpans));
    writer.operand("table", operand(Op::kTable));
    const bool has_scales = operand(Op::kKeys).dtype == DType::Int8;
    writer.condition("HAS_SCALES", has_scales);
    if (has_scales) {
      writer.operand("key_scales", operand(Op::kKeyScales));
      writer.operand("value_scales", operand(Op::kValueScales));
    }
    if (op_.has_sinks) {
      writer.condition("HAS_SINKS", true);
      writer.operand("sinks", context_.step.operands.back());
    }
    writer.alias("Element", dtype_);
    writer.alias("Stored", operand(Op::kKeys).dtype);
    writer.size("kTokenPitch", operand(Op::kQueries).strides[0]);
    writer.size("kHeadPitch", operand(Op::kQueries).strides[1]);
    writer.size("kSpans", spans_);
    writer.size("kShortSpan", short_span_);
    writer.size("kTableWidth", operand(Op::kTable).dims[1]);
    writer.number("kHeads", heads_);
    writer.number("kKeyHeads", groups_);
    writer.number("kHeadsPerGroup", heads_ / groups_);
    writer.number("kPageSize", page_size_);
    writer.number("kKeySize", key_size_);
    writer.number("kValueSize", value_size_);
    writer.real("kScale", op_.scale);
    writer.real("kSoftCap", op_.soft_cap);
    writer.flag("kHasSoftCap", op_.soft_cap > 0);
    writer.flag("kZeroMaskedRows", true);
    writer.line("constexpr int64 kWindow = ", op_.window, ";");
    writer.number("kWidth", width);
    write_code(writer, "Body", context_.step.body, width);
    return writer;
  }

  [[nodiscard]] bool can_stream() const {
    return context_.gpu.has_wgmma() && ir::is_half(dtype_) && operand(Op::kKeys).dtype == dtype_ &&
           key_size_ == value_size_ && key_size_ % 64 == 0 && 64 % page_size_ == 0 &&
           context_.conditions.assume_at_most(pool_rows(), kMaxStreamedRows);
  }

  /// Heads of 64 spend more on their softmax than on products, so a third warpgroup pays.
  [[nodiscard]] int count_consumers() const { return key_size_ == 64 ? 3 : 2; }

  /// The most that a query sees, from the start of a page.
  [[nodiscard]] ir::Size most_seen_keys() const {
    return op_.window > 0 ? minimum(most_keys(), op_.window + page_size_) : most_keys();
  }

  [[nodiscard]] std::int64_t partial_bytes() const { return (value_size_ + 4) * 4; }

  /// The second divides the keys among as many blocks as would fill the GPU if one span were long.
  [[nodiscard]] Choices streamed_kernels() const {
    constexpr std::int64_t kMostSplits = 16;
    constexpr std::int64_t kShortestSplit = 256;
    const std::int64_t queries = std::int64_t{64} * count_consumers();
    const ir::Size busy = divide_up(maximum(tokens_ - spans_ + 1, 1), queries) * heads_;
    const ir::Size wanted = minimum(floor_divide(context_.gpu.multiprocessors, busy),
                                    floor_divide(most_seen_keys(), kShortestSplit));
    const ir::Size counters = maximum(count_tile_blocks(queries) * count_consumers(), 1);
    const ir::Size splits =
        maximum(minimum(wanted, kMostSplits) * is_at_most(counters, kCounters), 1);
    if (splits.is_literal()) {
      return {streamed_kernel(splits)};
    }
    Choices choices = {streamed_kernel(1), streamed_kernel(splits)};
    choices[0].cost = [=](const ir::Bindings& bindings) { return splits.evaluate(bindings); };
    choices[1].cost = [](const ir::Bindings& /*bindings*/) { return 1.5; };
    return choices;
  }

  [[nodiscard]] Launch streamed_kernel(const ir::Size& splits) const {
    const StreamedTiles tiles{.key_size = key_size_,
                              .value_size = value_size_,
                              .consumers = count_consumers(),
                              .keys = key_size_ <= 128 ? 128 : 64,
                              .stages = key_size_ == 64 ? 3 : 2};
    KernelWriter writer = begin(2, true);
    writer.flag("kKeysHaveBiases", false);
    write_consumer(writer, tiles, dtype_, op_.soft_cap > 0);
    writer.size("kSplits", splits);
    writer.condition("MAY_SPLIT", splits != 1);
    if (splits != 1) {
      writer.scratch(minimum(splits - 1, 1) * splits * tokens_ * heads_ * partial_bytes());
    }
    Launch launch = writer.finish("paged_prefill", "paged_prefill.cuh",
                                  {.blocks = count_tile_blocks(tiles.queries()) * splits,
                                   .threads = tiles.threads(),
                                   .shared_bytes = tiles.shared_bytes()});
    launch.variant = ir::text("streamed, tile ", tiles.queries(), "x", tiles.keys,
                              splits != 1 ? ", split keys" : "");
    return launch;
  }

  /// The kernel of dense attention, on other rows.
  [[nodiscard]] Launch tiled_kernel() const {
    WarpTiles tiles{dtype_, key_size_, value_size_, 4, 1, ir::is_half(dtype_) ? 64 : 32};
    if (key_size_ + value_size_ > 256 ||
        tiles.shared_bytes(most_keys()) > context_.gpu.shared_bytes_each(1)) {
      tiles.warp_keys = 16;
    }
    KernelWriter writer = begin(dividing_width(natural_width(context_.step.body), value_size_));
    writer.line("struct QueryPitch {");
    writer.accessor("element", "1");
    writer.line("};\nusing KeyPitch = QueryPitch;\nusing ValuePitch = QueryPitch;");
    writer.condition("IS_PAGED", true);
    writer.condition("HAS_POSITIONS", true);
    writer.size("kQueries", tokens_);
    writer.size("kKeys", most_keys());
    for (const char* unused : {"kCausal", "kWideWeights", "kMaskIsBool", "kHasRaggedKeys"}) {
      writer.flag(unused, false);
    }
    writer.number("kMaskWidth", 1);
    write_code(writer, "Mask", constant_reader(DType::Float32, -0.0), 1);
    writer.number("kTileQueries", tiles.queries());
    write_warps(writer, tiles);
    Launch launch = writer.finish("paged_prefill", "attention_tiled.cuh",
                                  {.blocks = count_tile_blocks(tiles.queries()),
                                   .threads = tiles.threads(),
                                   .shared_bytes = tiles.shared_bytes(most_keys())});
    launch.variant = ir::text("tiled by ", tiles.queries());
    return launch;
  }

  [[nodiscard]] bool are_spans_settled() const {
    const auto is_written = [&](const fusion::Step& step) {
      return step.target() == operand(Op::kSpans).buffer ||
             step.target() == operand(Op::kTable).buffer;
    };
    return std::ranges::none_of(context_.schedule.steps, is_written);
  }

  [[nodiscard]] std::int64_t tile_heads() const {
    return std::min<std::int64_t>(heads_ / groups_, ir::is_half(dtype_) ? 8 : 4);
  }

  /// The blocks of the decoding kernel, before any is split.
  [[nodiscard]] ir::Size count_items() const {
    return maximum(spans_ * short_span_ * groups_ * divide_up(heads_ / groups_, tile_heads()), 1);
  }

  /// Where the items would take several waves, smaller blocks hide each other's latency.
  [[nodiscard]] Choices decoding_kernels() const {
    const ir::Size items = count_items();
    const std::int64_t one_wave = 2 * context_.gpu.multiprocessors;
    if (items.is_literal() || surely_at_most(items, one_wave)) {
      return {decoding_kernel(surely_at_most(items, one_wave) ? 256 : 128)};
    }
    Choices choices = {decoding_kernel(256), decoding_kernel(128)};
    choices[0].cost = [=](const ir::Bindings& bindings) { return items.evaluate(bindings); };
    choices[1].cost = [=](const ir::Bindings& /*bindings*/) { return one_wave; };
    return choices;
  }

  [[nodiscard]] Launch decoding_kernel(int threads) const {
    constexpr std::int64_t kMostSplits = 68;
    constexpr std::int64_t kLongestSplit = 2048;
    constexpr std::int64_t kShortestSplit = 128;
    const bool is_half = ir::is_half(dtype_);
    const int resident_blocks = (is_half && key_size_ + value_size_ > 256 ? 256 : 512) / threads;
    const ir::Size items = count_items();
    const ir::Size keys = most_seen_keys();
    const ir::Size filling = floor_divide(resident_blocks * context_.gpu.multiprocessors, items);
    const ir::Size wanted = maximum(minimum(filling, floor_divide(keys, kShortestSplit)),
                                    floor_divide(keys, kLongestSplit));
    // Each item that is split takes one of few counters.
    const ir::Size splits = maximum(minimum(wanted, kMostSplits) * is_at_most(items, kCounters), 1);

    KernelWriter writer = begin(1);
    writer.condition("USES_TENSOR_CORES", is_half);
    writer.number("kTeam", std::bit_ceil<std::uint32_t>(std::max(key_size_, value_size_) / 8));
    writer.number("kTileHeads", tile_heads());
    writer.size("kItems", items);
    writer.size("kSplits", splits);
    writer.size("kFillingSplits", maximum(filling, 1));
    writer.number("kLongestSplit", kLongestSplit);
    writer.flag("kSpansAreSettled", are_spans_settled());
    writer.flag("kNextMayStartEarly", context_.next_may_start_early);
    writer.scratch(minimum(splits - 1, 1) * splits * items * tile_heads() * partial_bytes());
    Launch launch = writer.finish("paged_decode", "paged_decode.cuh",
                                  {.blocks = items * splits,
                                   .threads = threads,
                                   .shared_bytes = tile_heads() * threads / 32 * partial_bytes(),
                                   .resident_blocks = resident_blocks});
    launch.variant = ir::text("decoding, ", tile_heads(), " heads, ", threads, " threads");
    return launch;
  }

  const StepContext& context_;
  Op op_;
  DType dtype_;
  ir::Size tokens_;
  ir::Size spans_;
  std::int64_t heads_;
  std::int64_t groups_;
  std::int64_t page_size_;
  std::int64_t key_size_;
  std::int64_t value_size_;
  /// 1 or 0.
  ir::Size all_are_short_;
  /// The decoding kernel takes the spans of up to so many tokens.
  ir::Size short_span_;
};

}  // namespace

std::vector<Choices> paged_attention_kernels(const StepContext& context) {
  return Writer(context).write();
}

}  // namespace envoi::cuda
