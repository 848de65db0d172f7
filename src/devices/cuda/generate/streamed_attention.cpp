#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <set>

#include "devices/cuda/generate/attention.h"
#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/wgmma.h"

namespace envoi::cuda {
namespace {

using Problem = AttentionProblem;

/// TMA's coordinates have 32 bits. This leaves room for a ragged tile.
constexpr std::int64_t kMaxExtent = std::int64_t{1} << 30;
/// With fewer, reading the queries from shared memory would take longer than the products.
constexpr std::int64_t kMinTileKeys = 48;
/// The widest wgmma.
constexpr std::int64_t kMaxTileKeys = 256;
constexpr std::int64_t kMaxStages = 4;
constexpr std::int64_t kMaxQueryStages = 2;

enum class Masking : std::uint8_t {
  None,
  /// The mask is the same for all queries.
  Keys,
  Pairs,
};

bool is_broadcast(const fusion::View& view, std::size_t axis) {
  return view.dims[axis] == 1 || view.strides[axis] == 0;
}

Masking masking_of(const fusion::Step& step) {
  if (step.operands.size() <= 3) {
    return Masking::None;
  }
  return is_broadcast(step.operands[3], 2) ? Masking::Keys : Masking::Pairs;
}

bool can_fetch(const fusion::View& view, ir::Conditions& conditions) {
  for (std::size_t axis = 0; axis < 3; ++axis) {
    const bool needs_stride = axis == 1 ? view.dims[axis] != 1 : !is_broadcast(view, axis);
    if ((needs_stride && !conditions.assume_at_most(1, view.strides[axis])) ||
        !conditions.assume_at_most(1, view.dims[axis]) ||
        !conditions.assume_at_most(view.dims[axis], kMaxExtent)) {
      return false;
    }
  }
  return true;
}

bool can_stream(const StepContext& context) {
  const auto* op = std::get_if<ir::Attention>(&context.anchor());
  if (!context.gpu.has_wgmma() || !ir::is_half(context.step.result.dtype) || op == nullptr ||
      op->wide_weights) {
    return false;
  }
  // The kernel finds the largest score, and hides keys, before it scales them in float32.
  const bool has_plain_scale = op->scale >= 0x1p-60 && op->scale <= 0x1p60;
  const auto is_fetched = [&](const fusion::View& view) {
    return can_fetch(view, context.conditions);
  };
  return has_plain_scale &&
         std::ranges::all_of(std::span(context.step.operands).first(3), is_fetched) &&
         context.conditions.assume_at_most(Problem(context.step).blocks(64), kMaxExtent);
}

/// Cycles in kernels/attention_stream.cuh, fitted to trials on an H100. They only have to rank.
namespace cycles {
/// The latency of a step, and of each key in it.
constexpr double kStep = 350;
constexpr double kKeyLatency = 4.3;
/// What each consumer adds for a key: its softmax, and the share of its products that the others
/// do not hide.
constexpr double kSoftmax = 2.3;
constexpr double kExposedProducts = 0.45;
/// The same for its mask, by Masking.
constexpr std::array kMask = {0.0, 1.5, 4.5};
/// Going on to the next queries, for the block and for each consumer.
constexpr double kRound = 400;
constexpr double kStore = 600;
/// How much longer a round takes if its queries must wait for the buffer of the last.
constexpr double kLateQueries = 1.1;
}  // namespace cycles

double estimate_step(const StreamedTiles& tiles, Masking masking) {
  // The tensor cores take 32 elements of a key and its value in a cycle, for 64 queries.
  const double products = (round_up(tiles.key_size, 16) + tiles.value_size) / 32.0;
  const double own = cycles::kSoftmax + products * cycles::kExposedProducts +
                     cycles::kMask.at(static_cast<std::size_t>(masking));
  const double key =
      std::max(cycles::kKeyLatency + tiles.consumers * own, tiles.consumers * products);
  return cycles::kStep + tiles.keys * key;
}

/// The sizes are literals.
double estimate_cycles(const Problem& problem, const StreamedTiles& tiles, Masking masking,
                       bool is_causal, const Gpu& gpu) {
  const double step = estimate_step(tiles, masking);
  const double round = cycles::kRound + tiles.consumers * cycles::kStore;
  const double lateness = tiles.query_stages == 1 ? cycles::kLateQueries : 1;

  const std::int64_t queries = problem.queries.value();
  const std::int64_t keys =
      is_causal ? std::min(problem.keys.value(), queries) : problem.keys.value();
  const double longest = divide_up(keys, tiles.keys);
  const double rounds =
      problem.blocks(tiles.queries()).value() / static_cast<double>(gpu.multiprocessors);
  if (!is_causal) {
    return (longest * step + round) * (1 + (std::ceil(rounds) - 1) * lateness);
  }
  // Tiles of queries see half of them on average, and mostly end within a tile of keys.
  const bool is_aligned = tiles.queries() % tiles.keys == 0 && queries % tiles.keys == 0;
  const double seen = queries - (divide_up(queries, tiles.queries()) - 1) * tiles.queries() / 2.0;
  const double mean = std::min(seen / tiles.keys + (is_aligned ? 0 : 0.5), longest);
  return std::max(longest * step + round, rounds * (mean * step + round) * lateness);
}

class Writer {
 public:
  explicit Writer(const StepContext& context)
      : context_(context),
        op_(std::get<ir::Attention>(context.anchor())),
        problem_(context.step),
        masking_(masking_of(context.step)) {}

  [[nodiscard]] Candidate offer(const StreamedTiles& tiles) const {
    return {.cycles =
                [tiles, masking = masking_, is_causal = op_.causal,
                 gpu = context_.gpu](const Problem& bound) {
                  return estimate_cycles(bound, tiles, masking, is_causal, gpu);
                },
            .write = [*this, tiles] { return write(tiles); }};
  }

  /// Tiles of up to so many keys, with as many stages as fit.
  [[nodiscard]] std::optional<StreamedTiles> fit(int consumers, std::int64_t most_keys) const {
    StreamedTiles tiles{problem_.key_size, problem_.value_size, consumers, most_keys};
    while (tiles.keys >= kMinTileKeys && !(fits_registers(tiles) && fits_memory(tiles))) {
      tiles.keys -= 16;
    }
    if (tiles.keys < kMinTileKeys) {
      return std::nullopt;
    }
    if (problem_.keys.is_literal() && !op_.causal) {
      tiles.keys = quickest_keys(tiles);
    }
    const auto grow = [&](std::int64_t& stages, std::int64_t most) {
      while (stages <= most && fits_memory(tiles)) {
        ++stages;
      }
      --stages;
    };
    grow(tiles.query_stages, kMaxQueryStages);
    grow(tiles.stages, kMaxStages);
    return tiles;
  }

 private:
  /// Narrower tiles take more steps, but may leave less of the last one empty.
  [[nodiscard]] std::int64_t quickest_keys(StreamedTiles tiles) const {
    const auto cycles_with = [&](std::int64_t keys) {
      tiles.keys = keys;
      return divide_up(problem_.keys.value(), keys) * estimate_step(tiles, masking_);
    };
    std::int64_t best = tiles.keys;
    for (std::int64_t keys = best - 16; keys > 0; keys -= 16) {
      best = cycles_with(keys) < cycles_with(best) ? keys : best;
    }
    return best;
  }

  [[nodiscard]] Launch write(const StreamedTiles& tiles) const {
    const fusion::Step& step = context_.step;
    const ir::Size count = problem_.blocks(tiles.queries());
    KernelWriter writer = context_.writer();
    write_operand(writer, "queries", "QuerySteps", step.operands[0], tiles.queries());
    write_operand(writer, "keys", "KeySteps", step.operands[1], tiles.keys);
    write_operand(writer, "values", "ValueSteps", step.operands[2], tiles.keys);
    writer.scratch(0);
    write_problem(writer, context_, tiles.keys);
    writer.size("kTiles", count);
    writer.size("kQueryTiles", divide_up(problem_.queries, tiles.queries()));
    writer.size("kAllHeads", problem_.batch * problem_.heads);
    writer.size("kSectionHeads", count_section_heads());
    writer.flag("kHasSeveralSteps", !surely_at_most(problem_.keys, tiles.keys));
    writer.flag("kHasSeveralRounds", !surely_at_most(count, context_.gpu.multiprocessors));
    write_mask(writer);
    write_consumer(writer, tiles, step.result.dtype,
                   masking_ != Masking::None && step.operands[3].dtype != DType::Bool);
    const int width = natural_width(step.body);
    writer.number("kWidth", width);
    write_code(writer, "Body", step.body, width);
    Launch launch = writer.finish(ir::Attention::kName, "attention_stream.cuh",
                                  {.blocks = minimum(count, context_.gpu.multiprocessors),
                                   .threads = tiles.threads(),
                                   .shared_bytes = shared_bytes(tiles)});
    launch.variant = ir::text("streamed, tile ", tiles.queries(), "x", tiles.keys);
    return launch;
  }

  [[nodiscard]] int mask_width() const { return pack_width(context_.step.operands[3], 2); }

  /// A thread holds a tile's scores, the weights of the one before, its sums, and its mask.
  [[nodiscard]] bool fits_registers(const StreamedTiles& tiles) const {
    constexpr std::int64_t kOthers = 32;
    const std::int64_t mask = masking_ == Masking::Pairs ? tiles.keys / 2 / mask_width() + 8 : 0;
    return tiles.keys * 3 / 4 + tiles.value_size / 2 + mask + kOthers <= tiles.registers();
  }

  /// With each slot's Work or TileBiases.
  [[nodiscard]] std::int64_t shared_bytes(const StreamedTiles& tiles) const {
    constexpr std::int64_t kWorkBytes = 16;
    const std::int64_t bias_bytes = masking_ == Masking::Keys ? tiles.keys * 4 + 8 : 0;
    return tiles.shared_bytes() + tiles.query_stages * kWorkBytes + tiles.stages * bias_bytes;
  }

  [[nodiscard]] bool fits_memory(const StreamedTiles& tiles) const {
    return shared_bytes(tiles) <= context_.gpu.shared_bytes_each(1);
  }

  /// Each half of an H100's 50 MB of L2 cache keeps its own copy of what all blocks read.
  [[nodiscard]] ir::Size count_section_heads() const {
    if (!op_.causal) {
      return 1;
    }
    constexpr std::int64_t kCachedBytes = 16 << 20;
    const ir::Size bytes = problem_.keys * ((problem_.key_size + problem_.value_size) * 2);
    const ir::Size group = floor_divide(problem_.heads, context_.step.operands[1].dims[2]);
    return minimum(maximum(floor_divide(kCachedBytes, bytes), 1) * group,
                   problem_.batch * problem_.heads);
  }

  static void write_operand(KernelWriter& writer, std::string_view name, std::string_view steps,
                            const fusion::View& view, std::int64_t rows) {
    TensorMap map{.dims = {view.dims[3]},
                  .box = {64, static_cast<std::uint32_t>(rows), 1, 1},
                  .steps = {1, 1, 1, 1}};
    for (const std::size_t axis : {1, 2, 0}) {
      const bool is_single = is_broadcast(view, axis);
      map.dims.push_back(is_single ? 1 : view.dims[axis]);
      map.strides.push_back((is_single ? view.dims[3] : view.strides[axis]) * 2);
    }
    writer.operand(name, view);
    writer.map(std::move(map));
    writer.line("struct ", steps, " {");
    writer.number("kBatch", is_broadcast(view, 0) ? 0 : 1);
    writer.number("kHead", is_broadcast(view, 2) ? 0 : 1);
    writer.line("};");
  }

  void write_mask(KernelWriter& writer) const {
    writer.flag("kKeysHaveBiases", masking_ == Masking::Keys);
    writer.condition("MASKS_KEYS", masking_ == Masking::Keys);
    writer.condition("MASKS_PAIRS", masking_ == Masking::Pairs);
    if (masking_ != Masking::None) {
      const fusion::View& mask = context_.step.operands[3];
      write_strided(writer, "mask", "MaskPitch", mask, {"batch", "head", "query", "key"});
      writer.alias("MaskEntry", mask.dtype);
      writer.number("kMaskWidth", mask_width());
    }
  }

  const StepContext& context_;
  ir::Attention op_;
  Problem problem_;
  Masking masking_;
};

}  // namespace

int StreamedTiles::registers() const {
  // What the producer's warpgroup leaves of the block's, in multiples of 8.
  constexpr std::array kByConsumers = {248, 232, 160, 112};
  return kByConsumers.at(consumers - 1);
}

std::int64_t StreamedTiles::ring_bytes() const {
  const std::int64_t key_row = round_up(key_size, 64) * 2;
  const std::int64_t value_row = round_up(value_size, 64) * 2;
  return query_stages * queries() * key_row + stages * keys * (key_row + value_row);
}

std::int64_t StreamedTiles::shared_bytes() const {
  constexpr std::int64_t kBarriersOfSlot = 16;
  return ring_bytes() + (2 * stages + query_stages) * kBarriersOfSlot;
}

void write_consumer(KernelWriter& writer, const StreamedTiles& tiles, DType dtype,
                    bool scales_scores) {
  writer.number("kConsumers", tiles.consumers);
  writer.number("kConsumerRegisters", tiles.registers());
  writer.number("kTileKeys", tiles.keys);
  writer.number("kStages", tiles.stages);
  writer.number("kQueryStages", tiles.query_stages);
  writer.number("kRingBytes", tiles.ring_bytes());
  writer.flag("kScoresAreScaled", scales_scores);
  write_wgmma(writer, "score_first", WgmmaForm::Replace, dtype, tiles.keys);
  write_wgmma(writer, "score_more", WgmmaForm::Add, dtype, tiles.keys);
  write_wgmma(writer, "mix", WgmmaForm::AddFromRegisters, dtype, tiles.value_size);
}

std::vector<Candidate> streamed_candidates(const StepContext& context) {
  if (!can_stream(context)) {
    return {};
  }
  // Consumers, and the most keys. More consumers hide more of the softmax, and read the keys less
  // often. Fewer make more blocks.
  std::vector<std::pair<int, std::int64_t>> shapes = {{2, 128}, {1, 128}, {3, 128}};
  if (Problem(context.step).is_literal()) {
    shapes.insert(shapes.end(), {{4, 128}, {2, kMaxTileKeys}, {1, kMaxTileKeys}});
  }
  const Writer writer(context);
  std::set<std::pair<int, std::int64_t>> offered;
  std::vector<Candidate> candidates;
  for (const auto& [consumers, keys] : shapes) {
    const std::optional<StreamedTiles> tiles = writer.fit(consumers, keys);
    if (tiles && offered.emplace(consumers, tiles->keys).second) {
      candidates.push_back(writer.offer(*tiles));
    }
  }
  return candidates;
}

}  // namespace envoi::cuda
