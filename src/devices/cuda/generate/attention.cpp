#include "devices/cuda/generate/attention.h"

#include <algorithm>
#include <array>
#include <bit>
#include <iterator>
#include <optional>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/kernels.h"

namespace envoi::cuda {
namespace {

constexpr std::int64_t kMinScoresToChoose = 1 << 14;

using Problem = AttentionProblem;

void write_operand(KernelWriter& writer, std::string_view name, std::string_view pitches,
                   const fusion::View& view) {
  write_strided(writer, name, pitches, view, {"batch", "position", "head", "element"});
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
  const bool has_mask = step.operands.size() > 3 && as_cached(context) == nullptr;
  write_operand(writer, "queries", "QueryPitch", step.operands[0]);
  write_operand(writer, "keys", "KeyPitch", step.operands[1]);
  write_operand(writer, "values", "ValuePitch", step.operands[2]);
  write_problem(writer, context, tile.keys);
  writer.flag("kMaskIsBool", has_mask && step.operands[3].dtype == DType::Bool);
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

/// Cycles in kernels/attention_tiled.cuh, fitted to trials on Hopper. They only have to rank.
namespace cycles {
/// A warp's softmax of one key, besides one cycle for each 16 elements that it multiplies.
constexpr double kKey = 6;
/// In float32, those 16 elements are split and take six products.
constexpr double kSplitProducts = 7.5;
/// The barrier and the latency of a step.
constexpr double kStep = 300;
/// Loading 16 queries and storing their results, and each warp's part in merging those.
constexpr double kQueries = 120;
constexpr double kWarp = 30;
/// What a multiprocessor reads from the L2 cache in a cycle.
constexpr double kLoadedBytes = 44;
/// A multiprocessor issues for so many warps at once.
constexpr double kSchedulers = 4;
}  // namespace cycles

/// The sizes are literals.
double estimate_cycles(const Problem& problem, const WarpTiles& tiles, const Gpu& gpu) {
  const double sizes = problem.key_size + problem.value_size;
  const double products = ir::is_half(tiles.dtype) ? 1 : cycles::kSplitProducts;
  const double warp_step = tiles.warp_keys * (cycles::kKey + products * sizes / 16);
  const double warps = tiles.query_warps * tiles.key_warps;
  const double load = tiles.keys() * sizes * dtype_size(tiles.dtype) / cycles::kLoadedBytes;
  const double waves = divide_up(problem.blocks(tiles.queries()).value(), gpu.multiprocessors);
  const double step =
      std::max(2 * warp_step, waves * (warp_step * warps / cycles::kSchedulers + load / 2));
  return divide_up(problem.keys.value(), tiles.keys()) * (step + cycles::kStep) +
         waves * (tiles.query_warps * cycles::kQueries + warps * cycles::kWarp);
}

/// The most keys for each warp that fit, if any do.
std::optional<WarpTiles> fit_keys(WarpTiles tiles, const Problem& problem, const Gpu& gpu) {
  // Tiles of float32 are twice as large, and take all the memory that no other block needs.
  const bool is_alone = !ir::is_half(tiles.dtype) &&
                        surely_at_most(problem.blocks(tiles.queries()), gpu.multiprocessors);
  const std::int64_t limit =
      std::max<std::int64_t>(gpu.shared_bytes_each(is_alone ? 1 : 2), 96 << 10);
  for (std::int64_t most = tiles.warp_keys; most > 0; most -= 16) {
    tiles.warp_keys = most;
    if (problem.keys.is_literal()) {
      // Equal steps, so that the last is not mostly padding.
      const std::int64_t steps = divide_up(problem.keys.value(), tiles.keys());
      tiles.warp_keys = round_up(divide_up(problem.keys.value(), steps * tiles.key_warps), 16);
    }
    if (tiles.shared_bytes(problem.keys) <= limit) {
      return tiles;
    }
  }
  return std::nullopt;
}

/// How many threads the registers of a multiprocessor should hold, or 0 for no demand.
int resident_threads(const WarpTiles& tiles) {
  if (tiles.value_size > 64) {
    return 0;
  }
  // float32 has a second set of sums, for the corrections.
  return ir::is_half(tiles.dtype) || tiles.value_size + tiles.warp_keys <= 64 ? 512 : 384;
}

Launch tiled_kernel(const StepContext& context, const WarpTiles& tiles) {
  const Problem problem(context.step);
  KernelWriter writer = context.writer();
  write_common(
      writer, context,
      {tiles.queries(), tiles.keys(), tiles.warp_keys / 4, natural_width(context.step.body)});
  write_warps(writer, tiles);
  const std::int64_t bytes = tiles.shared_bytes(problem.keys);
  int resident = std::max(resident_threads(tiles) / tiles.threads(), 1);
  while (resident > 1 && bytes > context.gpu.shared_bytes_each(resident)) {
    --resident;
  }
  Launch launch = writer.finish(ir::op_name(context.anchor()), "attention_tiled.cuh",
                                {.blocks = problem.blocks(tiles.queries()),
                                 .threads = tiles.threads(),
                                 .shared_bytes = bytes,
                                 .resident_blocks = resident});
  launch.variant =
      ir::text("warps ", tiles.query_warps, "x", tiles.key_warps, ", keys ", tiles.warp_keys);
  return launch;
}

/// For symbolic sizes, a tiling for middling numbers of queries comes first.
std::vector<Candidate> tiled_candidates(const StepContext& context) {
  const Problem problem(context.step);
  const DType dtype = context.step.result.dtype;
  std::vector<std::pair<int, int>> warps = {{4, 1}, {8, 1}, {1, 4}, {2, 2}};
  if (!ir::is_half(dtype)) {
    // The registers would hold only one block of eight warps.
    warps = {{4, 1}, {1, 4}, {2, 2}, {2, 1}};
  }
  if (problem.is_literal()) {
    warps.insert(warps.end(), {{1, 1}, {2, 4}, {4, 2}});
  } else if (problem.key_size > kMaxPackedHeadSize) {
    // No more of such queries may fit in shared memory.
    warps.emplace_back(2, 1);
  }
  std::vector<Candidate> candidates;
  for (const auto& [query_warps, key_warps] : warps) {
    // In float32, shorter steps leave room for more warps.
    const bool has_long_steps = ir::is_half(dtype) || surely_at_most(problem.keys, key_warps * 64);
    const WarpTiles largest{dtype,       problem.key_size, problem.value_size,
                            query_warps, key_warps,        has_long_steps ? 64 : 32};
    if (const auto tiles = fit_keys(largest, problem, context.gpu)) {
      candidates.push_back(
          {.cycles = [tiles = *tiles, gpu = context.gpu](
                         const Problem& bound) { return estimate_cycles(bound, tiles, gpu); },
           .write = [&context, tiles = *tiles] { return tiled_kernel(context, tiles); }});
    }
  }
  return candidates;
}

/// For literal sizes, the `count` fastest by their estimates. If some must go, so do all that are
/// too slow to be worth their time to compile.
void keep_fastest(std::vector<Candidate>& candidates, const Problem& problem, std::size_t count) {
  constexpr double kErrorOfEstimates = 1.3;
  std::ranges::stable_sort(candidates, {},
                           [&](const Candidate& each) { return each.cycles(problem); });
  if (candidates.size() > count) {
    const double limit = candidates.front().cycles(problem) * kErrorOfEstimates;
    candidates.resize(count);
    std::erase_if(candidates, [&](const Candidate& each) { return each.cycles(problem) > limit; });
  }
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

void write_strided(KernelWriter& writer, std::string_view name, std::string_view pitches,
                   const fusion::View& view, const std::array<std::string_view, 4>& axes) {
  writer.operand(name, view);
  writer.line("struct ", pitches, " {");
  for (std::size_t axis = 0; axis < axes.size(); ++axis) {
    writer.accessor(axes.at(axis), writer.size_text(view.strides[axis]));
  }
  writer.line("};");
}

void write_problem(KernelWriter& writer, const StepContext& context, std::int64_t tile_keys) {
  const fusion::Step& step = context.step;
  const Problem problem(step);
  writer.alias("Element", step.result.dtype);
  writer.size("kQueries", problem.queries);
  writer.size("kKeys", problem.keys);
  writer.size("kHeads", problem.heads);
  writer.size("kHeadsPerGroup", floor_divide(problem.heads, step.operands[1].dims[2]));
  writer.number("kKeySize", problem.key_size);
  writer.number("kValueSize", problem.value_size);
  writer.flag("kHasRaggedKeys", !is_multiple(problem.keys, tile_keys));
  write_scoring(writer, context);
}

std::int64_t WarpTiles::shared_bytes(const ir::Size& all_keys) const {
  const auto row_bytes = [&](std::int64_t size) {
    return round_up(size, 16) * static_cast<std::int64_t>(dtype_size(dtype)) + 16;
  };
  const std::int64_t stages = surely_at_most(all_keys, keys()) ? 1 : 2;
  const std::int64_t operands = queries() * row_bytes(key_size) +
                                stages * keys() * (row_bytes(key_size) + row_bytes(value_size));
  return std::max(operands, (round_up(value_size, 16) + 8) * key_warps * queries() * 4);
}

void write_warps(KernelWriter& writer, const WarpTiles& tiles) {
  writer.condition("SPLITS_OPERANDS", !ir::is_half(tiles.dtype));
  writer.number("kKeyWarps", tiles.key_warps);
  writer.number("kWarpKeys", tiles.warp_keys);
}

Choices tiled_attention_kernels(const StepContext& context) {
  const Problem problem(context.step);
  // A trial would find a cache empty.
  const bool is_trivial = surely_less(problem.blocks(1) * problem.keys, kMinScoresToChoose) ||
                          (problem.is_literal() && as_cached(context) != nullptr);
  const std::size_t count = is_trivial ? 1 : context.max_choices;
  std::vector<Candidate> candidates = streamed_candidates(context);
  std::ranges::move(tiled_candidates(context), std::back_inserter(candidates));
  if (problem.is_literal()) {
    keep_fastest(candidates, problem, count);
  }
  Choices choices;
  for (const Candidate& candidate : candidates) {
    choices.push_back(candidate.write());
    if (!problem.is_literal()) {
      choices.back().cost = [problem, cycles = candidate.cycles](const ir::Bindings& bindings) {
        return cycles(problem.bind(bindings));
      };
    }
    if (choices.size() == count) {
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
