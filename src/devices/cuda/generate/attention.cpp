#include <algorithm>
#include <array>
#include <bit>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/kernels.h"

namespace envoi::cuda {
namespace {

constexpr std::int64_t kMinScoresToChoose = 1 << 14;

struct Problem {
  ir::Size batch;
  ir::Size queries;
  ir::Size heads;
  ir::Size keys;
  std::int64_t key_size;
  std::int64_t value_size;

  explicit Problem(const fusion::Step& step)
      : batch(step.operands[0].dims[0]),
        queries(step.operands[0].dims[1]),
        heads(step.operands[0].dims[2]),
        keys(step.operands[1].dims[1]),
        key_size(step.operands[1].dims[3].value()),
        value_size(step.operands[2].dims[3].value()) {}

  [[nodiscard]] bool is_literal() const { return (blocks(1) * keys).is_literal(); }

  [[nodiscard]] Problem bind(const ir::Bindings& bindings) const {
    Problem bound = *this;
    for (ir::Size* size : {&bound.batch, &bound.queries, &bound.heads, &bound.keys}) {
      *size = size->evaluate(bindings);
    }
    return bound;
  }

  [[nodiscard]] ir::Size blocks(std::int64_t tile_queries) const {
    return batch * heads * divide_up(queries, tile_queries);
  }
};

void write_operand(KernelWriter& writer, std::string_view name, std::string_view pitches,
                   const fusion::View& view) {
  constexpr std::array kAxes = {"batch", "position", "head", "element"};
  writer.operand(name, view);
  writer.line("struct ", pitches, " {");
  for (std::size_t axis = 0; axis < kAxes.size(); ++axis) {
    writer.accessor(kAxes.at(axis), writer.size_text(view.strides[axis]));
  }
  writer.line("};");
}

/// What a block takes at a time, and how many neighbouring keys and result columns a thread takes.
struct TileShape {
  std::int64_t queries;
  std::int64_t keys;
  std::int64_t lane_keys = 1;
  int width = 1;
};

const ir::CachedAttention* as_cached(const StepContext& context) {
  return std::get_if<ir::CachedAttention>(&context.anchor());
}

/// Defines which keys a query sees, apart from the mask, and how they are scored.
void write_scoring(KernelWriter& writer, const StepContext& context) {
  const ir::CachedAttention* cached = as_cached(context);
  const ir::Attention attention =
      cached == nullptr ? std::get<ir::Attention>(context.anchor())
                        : ir::Attention{.scale = cached->scale, .zero_masked_rows = true};
  writer.real("kScale", attention.scale);
  writer.real("kSoftCap", 0);
  writer.flag("kHasSoftCap", false);
  writer.condition("IS_PAGED", false);
  writer.flag("kCausal", attention.causal);
  writer.flag("kZeroMaskedRows", attention.zero_masked_rows);
  writer.flag("kWideWeights", attention.wide_weights);
  writer.line("constexpr int64 kWindow = ", cached == nullptr ? 0 : cached->window, ";");
  writer.condition("HAS_POSITIONS", cached != nullptr);
  if (cached != nullptr) {
    const fusion::View& positions = context.step.operands[3];
    writer.operand("positions", positions);
    writer.size("kPositionBatchPitch", positions.strides[0]);
    writer.size("kPositionQueryPitch", positions.strides[1]);
  }
}

/// Defines what kernels/attention_common.cuh expects.
void write_common(KernelWriter& writer, const StepContext& context, const TileShape& tile) {
  const fusion::Step& step = context.step;
  const Problem problem(step);
  const bool has_mask = step.operands.size() > 3 && as_cached(context) == nullptr;
  write_operand(writer, "queries", "QueryPitch", step.operands[0]);
  write_operand(writer, "keys", "KeyPitch", step.operands[1]);
  write_operand(writer, "values", "ValuePitch", step.operands[2]);
  writer.alias("Element", step.result.dtype);
  writer.size("kQueries", problem.queries);
  writer.size("kKeys", problem.keys);
  writer.size("kHeads", problem.heads);
  writer.size("kHeadsPerGroup", floor_divide(problem.heads, step.operands[1].dims[2]));
  writer.number("kKeySize", problem.key_size);
  writer.number("kValueSize", problem.value_size);
  write_scoring(writer, context);
  writer.flag("kMaskIsBool", has_mask && step.operands[3].dtype == DType::Bool);
  writer.flag("kHasRaggedKeys", !is_multiple(problem.keys, tile.keys));
  writer.number("kTileQueries", tile.queries);
  writer.number("kWidth", tile.width);
  const int mask_width =
      has_mask ? pack_width(step.operands[3], dividing_width(8, tile.lane_keys)) : 1;
  writer.number("kMaskWidth", mask_width);
  write_code(writer, "Mask",
             has_mask ? view_reader(step.operands[3], 3) : constant_reader(DType::Float32, -0.0),
             mask_width);
  write_code(writer, "Body", step.body, tile.width);
}

/// How the warps of a block share its work.
struct Sharing {
  int query_warps;
  int key_warps;
  std::int64_t warp_keys = 64;

  [[nodiscard]] int tile_queries() const { return query_warps * 16; }
  [[nodiscard]] std::int64_t tile_keys() const { return key_warps * warp_keys; }

  [[nodiscard]] std::int64_t shared_bytes(const Problem& problem) const {
    const std::int64_t stages = surely_at_most(problem.keys, tile_keys()) ? 1 : 2;
    return half_attention_shared_bytes(
        {problem.key_size, problem.value_size, tile_queries(), key_warps, warp_keys, stages});
  }
};

/// Cycles in kernels/attention_half.cuh, fitted to trials on an H200. They only have to rank.
namespace cycles {
/// A warp's softmax of one key, besides one cycle for each 16 elements that it multiplies.
constexpr double kKey = 6;
/// The barrier and the latency of a step.
constexpr double kStep = 300;
/// Loading a warp's queries and storing its results.
constexpr double kWarp = 30;
/// What a multiprocessor reads from the L2 cache in a cycle.
constexpr double kLoadedBytes = 44;
/// A multiprocessor issues for so many warps at once.
constexpr double kSchedulers = 4;
}  // namespace cycles

/// The sizes are literals.
double estimate_cycles(const Problem& problem, const Sharing& sharing, const Gpu& gpu) {
  const double sizes = problem.key_size + problem.value_size;
  const double warp_step = sharing.warp_keys * (cycles::kKey + sizes / 16);
  const double warps = sharing.query_warps * sharing.key_warps;
  const double load = sharing.tile_keys() * sizes * 2 / cycles::kLoadedBytes;
  const double waves =
      divide_up(problem.blocks(sharing.tile_queries()).value(), gpu.multiprocessors);
  const double step =
      std::max(2 * warp_step, waves * (warp_step * warps / cycles::kSchedulers + load / 2));
  return divide_up(problem.keys.value(), sharing.tile_keys()) * (step + cycles::kStep) +
         waves * warps * cycles::kWarp;
}

/// For literal sizes, all that fit, by their estimated time. For symbolic ones, a sharing for
/// middling numbers of queries, then one for many and one for few.
std::vector<Sharing> ranked_sharings(const Problem& problem, const Gpu& gpu) {
  const std::int64_t limit = std::max<std::int64_t>(gpu.shared_bytes_each(2), 96 << 10);
  std::vector<Sharing> sharings = {{1, 1}, {1, 4}, {2, 2}, {2, 4}, {4, 1}, {4, 2}, {8, 1}};
  if (!problem.is_literal()) {
    sharings = {{4, 1}, {8, 1}, {1, 4}, {2, 2}};
  }
  for (Sharing& sharing : sharings) {
    if (problem.keys.is_literal()) {
      // Equal steps, so that the last is not mostly padding.
      const std::int64_t steps = divide_up(problem.keys.value(), sharing.tile_keys());
      sharing.warp_keys = round_up(divide_up(problem.keys.value(), steps * sharing.key_warps), 16);
    }
    while (sharing.warp_keys > 16 && sharing.shared_bytes(problem) > limit) {
      sharing.warp_keys -= 16;
    }
  }
  std::erase_if(sharings,
                [&](const Sharing& sharing) { return sharing.shared_bytes(problem) > limit; });
  if (problem.is_literal()) {
    std::ranges::stable_sort(sharings, {}, [&](const Sharing& sharing) {
      return estimate_cycles(problem, sharing, gpu);
    });
  }
  return sharings;
}

Launch half_kernel(const StepContext& context, const Problem& problem, const Sharing& sharing) {
  KernelWriter writer = context.writer();
  write_common(writer, context,
               {sharing.tile_queries(), sharing.tile_keys(), sharing.warp_keys / 4,
                natural_width(context.step.body)});
  writer.number("kKeyWarps", sharing.key_warps);
  writer.number("kWarpKeys", sharing.warp_keys);
  const int threads = sharing.query_warps * sharing.key_warps * 32;
  Launch launch = writer.finish(ir::op_name(context.anchor()), "attention_half.cuh",
                                {.blocks = problem.blocks(sharing.tile_queries()),
                                 .threads = threads,
                                 .shared_bytes = sharing.shared_bytes(problem),
                                 .resident_blocks = problem.value_size <= 64 ? 512 / threads : 1});
  launch.variant =
      ir::text("warps ", sharing.query_warps, "x", sharing.key_warps, ", keys ", sharing.warp_keys);
  if (!problem.is_literal()) {
    launch.cost = [problem, sharing, gpu = context.gpu](const ir::Bindings& bindings) {
      return estimate_cycles(problem.bind(bindings), sharing, gpu);
    };
  }
  return launch;
}

constexpr std::int64_t kMaxKeySplits = 16;

/// Blocks divide the keys of a query while some multiprocessor would be idle.
std::int64_t count_key_splits(std::int64_t queries, std::int64_t keys, const Gpu& gpu) {
  constexpr std::int64_t kMinKeysOfSplit = 128;
  return std::clamp<std::int64_t>(std::min(gpu.multiprocessors / queries, keys / kMinKeysOfSplit),
                                  1, kMaxKeySplits);
}

Launch query_kernel(const StepContext& context, const Problem& problem, std::int64_t splits) {
  constexpr int kThreads = 512;
  const ir::Size queries = problem.blocks(1);
  const bool is_settled = as_cached(context) == nullptr ||
                          std::ranges::count(context.previous, context.step.operands[3].buffer,
                                             &fusion::Step::target) == 0;
  const auto widest = static_cast<std::uint32_t>(std::max(problem.key_size, problem.value_size));
  const std::int64_t partial_bytes = (problem.value_size + 4) * 4;

  KernelWriter writer = context.writer();
  write_common(writer, context, {.queries = 1, .keys = 1});
  writer.number("kTeam", std::bit_ceil(widest / 8));
  writer.number("kSplits", splits);
  writer.flag("kRangeIsSettled", is_settled);
  writer.flag("kNextMayStartEarly", context.next_may_start_early);
  writer.scratch(splits == 1 ? 0 : queries * splits * partial_bytes);
  Launch launch =
      writer.finish(ir::op_name(context.anchor()), "attention_query.cuh",
                    {.blocks = queries * splits, .threads = kThreads, .resident_blocks = 2});
  launch.variant = ir::text("split ", splits);
  return launch;
}

}  // namespace

std::int64_t half_attention_shared_bytes(const HalfAttentionTiles& tiles) {
  const std::int64_t key_row = round_up(tiles.key_size, 16) + 8;
  const std::int64_t value_row = round_up(tiles.value_size, 16) + 8;
  const std::int64_t keys = tiles.stages * tiles.key_warps * tiles.warp_keys;
  return std::max((tiles.queries * key_row + keys * (key_row + value_row)) * 2,
                  tiles.key_warps * tiles.queries * value_row * 4);
}

Choices half_attention_kernels(const StepContext& context) {
  const Problem problem(context.step);
  // A trial would find a cache empty.
  const bool is_trivial = surely_less(problem.blocks(1) * problem.keys, kMinScoresToChoose) ||
                          (problem.is_literal() && as_cached(context) != nullptr);
  Choices choices;
  for (const Sharing& sharing : ranked_sharings(problem, context.gpu)) {
    choices.push_back(half_kernel(context, problem, sharing));
    if (is_trivial || choices.size() == context.max_choices) {
      break;
    }
  }
  return choices;
}

Launch float_attention_kernel(const StepContext& context) {
  constexpr int kTileQueries = 16;
  KernelWriter writer = context.writer();
  write_common(writer, context, {.queries = kTileQueries, .keys = 32});
  return writer.finish(ir::op_name(context.anchor()), "attention_float.cuh",
                       {.blocks = Problem(context.step).blocks(kTileQueries), .threads = 128});
}

Choices query_attention_kernels(const StepContext& context) {
  const Problem problem(context.step);
  const ir::Size queries = problem.blocks(1);
  const ir::CachedAttention* cached = as_cached(context);
  const bool has_window = cached != nullptr && cached->window > 0;
  const ir::Size keys = has_window ? minimum(cached->window, problem.keys) : problem.keys;
  if (problem.is_literal()) {
    return {query_kernel(context, problem,
                         count_key_splits(queries.value(), keys.value(), context.gpu))};
  }
  Choices choices;
  for (const std::int64_t splits : {std::int64_t{1}, kMaxKeySplits / 4, kMaxKeySplits}) {
    choices.push_back(query_kernel(context, problem, splits));
    choices.back().cost = [=, gpu = context.gpu](const ir::Bindings& bindings) {
      const std::int64_t wanted =
          count_key_splits(queries.evaluate(bindings), keys.evaluate(bindings), gpu);
      // Each query that is split takes one of few counters.
      return splits > 1 && wanted == 1 ? kCannotRun : octaves_between(splits, wanted);
    };
  }
  return choices;
}

}  // namespace envoi::cuda
