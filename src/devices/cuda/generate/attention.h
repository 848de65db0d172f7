#pragma once

#include <array>
#include <functional>
#include <string_view>
#include <vector>

#include "devices/cuda/generate/kernels.h"

/// What the generators of attention share.
namespace envoi::cuda {

struct AttentionProblem {
  ir::Size batch;
  ir::Size queries;
  ir::Size heads;
  ir::Size keys;
  std::int64_t key_size;
  std::int64_t value_size;

  explicit AttentionProblem(const fusion::Step& step)
      : batch(step.operands[0].dims[0]),
        queries(step.operands[0].dims[1]),
        heads(step.operands[0].dims[2]),
        keys(step.operands[1].dims[1]),
        key_size(step.operands[1].dims[3].value()),
        value_size(step.operands[2].dims[3].value()) {}

  [[nodiscard]] bool is_literal() const { return (blocks(1) * keys).is_literal(); }

  [[nodiscard]] AttentionProblem bind(const ir::Bindings& bindings) const {
    AttentionProblem bound = *this;
    for (ir::Size* size : {&bound.batch, &bound.queries, &bound.heads, &bound.keys}) {
      *size = size->evaluate(bindings);
    }
    return bound;
  }

  [[nodiscard]] ir::Size blocks(std::int64_t tile_queries) const {
    return batch * heads * divide_up(queries, tile_queries);
  }
};

/// Adds the operand `name`, and the struct `pitches` with a function for the stride of each axis.
void write_strided(KernelWriter& writer, std::string_view name, std::string_view pitches,
                   const fusion::View& view, const std::array<std::string_view, 4>& axes);

/// Defines the sizes of an Attention or CachedAttention, and what kernels/scores.cuh expects.
void write_problem(KernelWriter& writer, const StepContext& context, std::int64_t tile_keys);

/// A kernel for a step, which is ranked before it is written.
struct Candidate {
  /// About how long it takes, for sizes that are literals.
  std::function<double(const AttentionProblem&)> cycles;
  std::function<Launch()> write;
};

/// How a block of kernels/attention_tiled.cuh holds its operands, and how its warps share the work.
struct WarpTiles {
  DType dtype;
  std::int64_t key_size;
  std::int64_t value_size;
  int query_warps;
  int key_warps;
  std::int64_t warp_keys;

  [[nodiscard]] int queries() const { return query_warps * 16; }
  [[nodiscard]] std::int64_t keys() const { return key_warps * warp_keys; }
  [[nodiscard]] int threads() const { return query_warps * key_warps * 32; }
  /// For an attention to at most so many keys.
  [[nodiscard]] std::int64_t shared_bytes(const ir::Size& all_keys) const;
};

/// Defines what kernels/attention_tiled.cuh expects, besides what attention_common.cuh does.
void write_warps(KernelWriter& writer, const WarpTiles& tiles);

/// How a block of kernels/attention_consumer.cuh holds its operands.
struct StreamedTiles {
  std::int64_t key_size;
  std::int64_t value_size;
  int consumers;
  std::int64_t keys;
  std::int64_t stages = 2;
  std::int64_t query_stages = 1;

  [[nodiscard]] std::int64_t queries() const { return std::int64_t{64} * consumers; }
  [[nodiscard]] int threads() const { return (consumers + 1) * 128; }
  /// Of a consumer's thread.
  [[nodiscard]] int registers() const;
  [[nodiscard]] std::int64_t ring_bytes() const;
  /// With the barriers.
  [[nodiscard]] std::int64_t shared_bytes() const;
};

/// Defines what kernels/attention_consumer.cuh expects, besides what kernels/scores.cuh does. With
/// `scales_scores`, the kernel multiplies the scores by the scale as it adjusts them.
void write_consumer(KernelWriter& writer, const StreamedTiles& tiles, DType dtype,
                    bool scales_scores);

/// Tilings of kernels/attention_stream.cuh, first those that suit most sizes. None if it cannot
/// take the step.
std::vector<Candidate> streamed_candidates(const StepContext& context);

}  // namespace envoi::cuda
