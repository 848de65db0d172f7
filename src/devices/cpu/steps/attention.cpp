#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>

#include "devices/cpu/step.h"
#include "devices/cpu/steps/epilogue.h"
#include "devices/cpu/steps/grid.h"
#include "devices/cpu/steps/panels.h"
#include "devices/cpu/steps/visible_keys.h"
#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {
namespace {

ir::Attention attributes_of(const bound::Step& step) {
  const auto* cached = anchor_if<ir::CachedAttention>(step);
  return cached != nullptr ? ir::Attention{.scale = cached->scale, .zero_masked_rows = true}
                           : anchor_of<ir::Attention>(step);
}

bool decodes(const bound::Step& step) {
  return anchor_if<ir::CachedAttention>(step) != nullptr && step.operands[0].dims[1] == 1;
}

/// A task is a block of the queries of one head. Only their scores are ever in memory.
class AttentionStep : public Step {
 public:
  AttentionStep(const bound::Step& step, Planner& planner)
      : kernels_(planner.kernels),
        op_(attributes_of(step)),
        query_(step.operands[0]),
        key_(step.operands[1]),
        value_(step.operands[2]),
        queries_(query_.dims[1]),
        heads_(query_.dims[2]),
        keys_(key_.dims[1]),
        depth_(key_.dims[3]),
        width_(value_.dims[3]),
        in_pairs_(attends_in_pairs(step, kernels_)),
        epilogue_(step.body, Epilogue::Support::Store, planner) {
    for (const bound::View& view : step.operands) {
      planner.use(view.buffer);
    }
    if (anchor_if<ir::CachedAttention>(step) != nullptr) {
      visible_.emplace(step);
    } else if (step.operands.size() > 3) {
      mask_ = &step.operands[3];
    }
    const std::int64_t padded_keys = round_up(keys_, kernels_.panel_width);
    const std::int64_t rows =
        even_part(queries_, std::clamp<std::int64_t>(8192 / keys_, 24, 72), kTileRows);
    blocks_ = Grid(query_.dims[0] * heads_, queries_, {.columns = rows});

    const std::int64_t key_count = padded_keys * depth_;
    const std::int64_t value_count = keys_ * round_up(width_, kernels_.panel_width);
    const auto floats = [&](std::int64_t count) {
      return planner.each_thread.reserve(count * sizeof(float));
    };
    key_panels_ = floats(key_count);
    value_panels_ = floats(value_count);
    staging_ = floats(std::max({key_count, value_count, rows * depth_, rows * keys_}));
    query_rows_ = floats(rows * depth_);
    scores_ = floats(rows * scores_stride(keys_));
    weight_pairs_ = floats(in_pairs_ ? rows * in_terms(scores_stride(keys_)) : 0);
    mask_rows_ = floats(step.operands.size() > 3 ? rows * keys_ : 0);
    factors_ = floats(rows);
    epilogue_.reserve(rows * width_, planner);
    const auto scores = static_cast<double>(query_.dims[0] * heads_ * (queries_ + 8) * keys_);
    threads_ = planner.threads_for(scores * (2 + static_cast<double>(depth_ + width_) / 16));
  }

  void run(Call& call) const override {
    parallel(threads_, blocks_.size(), [&](Tasks& tasks) {
      Epilogue::Writer writer(epilogue_, call, tasks.thread());
      std::pair<std::int64_t, std::int64_t> packed(-1, -1);
      Range keys{0, op_.causal ? std::min(keys_, queries_) : keys_};
      while (const auto task = tasks.next()) {
        const Box block = blocks_[*task];
        const Work work{call,         tasks.thread(), block.row / heads_, block.row % heads_,
                        block.column, block.columns};
        const std::pair group(work.batch, work.head / (heads_ / key_.dims[2]));
        if (std::exchange(packed, group) != group) {
          keys = visible_ ? visible_->of(call, work.batch, Range{0, queries_}) : keys;
          pack(work, group.second, keys);
        }
        const Box results{work.batch * queries_ + work.first, work.head * width_, work.rows,
                          width_};
        attend(work, keys, writer.open(results));
        writer.close(results);
      }
    });
  }

  [[nodiscard]] std::string_view method() const override {
    return in_pairs_ ? "tiled, bfloat16 pairs" : "tiled";
  }

 private:
  struct Work {
    Call& call;
    int thread;
    std::int64_t batch;
    std::int64_t head;
    std::int64_t first;
    std::int64_t rows;

    [[nodiscard]] float* floats(std::size_t offset) const {
      return call.scratch<float>(thread, offset);
    }
    /// The element [batch, second, third, 0].
    [[nodiscard]] const std::byte* at(const bound::View& view, std::int64_t second,
                                      std::int64_t third) const {
      const std::int64_t start = view.offset + batch * view.strides[0] + second * view.strides[1] +
                                 third * view.strides[2];
      return call.buffer(view.buffer) + start * dtype_size(view.dtype);
    }
  };

  /// The extra line keeps the rows of scores out of each other's cache sets.
  [[nodiscard]] std::int64_t scores_stride(std::int64_t keys) const {
    return round_up(keys, kernels_.panel_width) + 16;
  }

  void pack(const Work& work, std::int64_t group, Range range) const {
    if (range.size() == 0) {
      return;
    }
    const Matrix keys{work.at(key_, range.begin, group),
                      key_.dtype,
                      {key_.strides[3], key_.strides[1]},
                      depth_,
                      range.size()};
    const Matrix values{work.at(value_, range.begin, group),
                        value_.dtype,
                        {value_.strides[1], value_.strides[3]},
                        range.size(),
                        width_};
    if (in_pairs_) {
      pack_pair_panels(kernels_, work.floats(key_panels_), keys);
      pack_pair_panels(kernels_, work.floats(value_panels_), values);
    } else {
      pack_float_panels(kernels_, work.floats(key_panels_), keys, work.floats(staging_));
      pack_float_panels(kernels_, work.floats(value_panels_), values, work.floats(staging_));
    }
  }

  /// A length along the depth of a product, as the kernel counts it.
  [[nodiscard]] std::int64_t in_terms(std::int64_t length) const {
    return in_pairs_ ? divide_up(length, 2) : length;
  }

  const float* read_queries(const Work& work) const {
    float* rows = work.floats(query_rows_);
    const Matrix queries{work.at(query_, work.first, work.head),
                         query_.dtype,
                         {query_.strides[1], query_.strides[3]},
                         work.rows,
                         depth_};
    if (in_pairs_) {
      kernels_.copy(sizeof(std::uint16_t))(rows, {depth_, 1}, queries.data, queries.strides,
                                           work.rows, depth_);
    } else {
      read(work, rows, queries);
    }
    return rows;
  }

  /// The softmax has left a zero after an odd number of weights.
  const float* narrow_weights(const Work& work, const Scores& weights) const {
    const Map narrow = kernels_.cast(DType::Float32, DType::BFloat16);
    float* pairs = work.floats(weight_pairs_);
    for (std::int64_t row = 0; row < weights.rows; ++row) {
      const Operand floats{weights.data + row * weights.stride};
      narrow(pairs + row * in_terms(weights.stride), &floats, weights.columns);
    }
    return pairs;
  }

  /// A dense float32 copy. Bools become what a mask adds.
  void read(const Work& work, float* to, const Matrix& matrix) const {
    const bool is_dense = matrix.strides.column == 1 && matrix.strides.row == matrix.columns;
    const void* dense = matrix.data;
    if (!is_dense || matrix.dtype == DType::Float32) {
      float* place = matrix.dtype == DType::Float32 ? to : work.floats(staging_);
      kernels_.copy(dtype_size(matrix.dtype))(place, {matrix.columns, 1}, matrix.data,
                                              matrix.strides, matrix.rows, matrix.columns);
      dense = place;
    }
    if (matrix.dtype == DType::Bool) {
      kernels_.mask_to_bias(to, dense, matrix.rows * matrix.columns);
    } else if (dense != to) {
      widen(kernels_, to, dense, matrix.dtype, matrix.rows * matrix.columns);
    }
  }

  void set_mask(const Work& work, Scores& scores) const {
    const Strides strides = {mask_->strides[2], mask_->strides[3]};
    const Matrix block{work.at(*mask_, work.head, work.first), mask_->dtype, strides,
                       strides.row == 0 ? 1 : work.rows, keys_};
    const bool is_dense = strides.column == 1 && (block.rows == 1 || strides.row == keys_);
    if (block.dtype == DType::Bool && is_dense &&
        std::memchr(block.data, 0, block.rows * keys_) == nullptr) {
      return;
    }
    read(work, work.floats(mask_rows_), block);
    scores.mask = work.floats(mask_rows_);
    scores.mask_stride = strides.row == 0 ? 0 : keys_;
  }

  /// Consecutive positions need no mask, unless a window hides their first keys.
  void hide_unseen(const Work& work, Range keys, Scores& scores) const {
    const auto seen_by = [&](std::int64_t row) {
      const Range seen = visible_.value().of(work.call, work.batch, work.first + row);
      return Range{seen.begin - keys.begin, seen.end - keys.begin};
    };
    bool is_staircase = true;
    for (std::int64_t row = 0; row < work.rows; ++row) {
      is_staircase =
          is_staircase && seen_by(row).begin == 0 && seen_by(row).end == seen_by(0).end + row;
    }
    if (is_staircase) {
      scores.visible = seen_by(0).end;
      return;
    }
    float* mask = work.floats(mask_rows_);
    scores.mask = mask;
    scores.mask_stride = scores.columns;
    for (std::int64_t row = 0; row < work.rows; ++row, mask += scores.columns) {
      std::fill_n(mask, scores.columns, -kInfinity);
      std::fill_n(mask + seen_by(row).begin, seen_by(row).size(), 0);
    }
  }

  /// How many of the packed keys the block needs.
  [[nodiscard]] std::int64_t count_seen(const Work& work, Range keys) const {
    if (visible_) {
      const Range block{work.first, work.first + work.rows};
      return visible_->of(work.call, work.batch, block).end - keys.begin;
    }
    return op_.causal ? std::min(keys_, work.first + work.rows) : keys_;
  }

  void attend(const Work& work, Range keys, const Destination& out) const {
    const std::int64_t panel_width = kernels_.panel_width;
    const std::int64_t seen = count_seen(work, keys);
    const std::int64_t stride = scores_stride(seen);
    float* scores = work.floats(scores_);
    const Term term = in_pairs_ ? Term::PairProducts : Term::Product;
    kernels_.multiply({.rows = work.rows,
                       .columns = round_up(seen, panel_width / 2),
                       .depth = in_terms(depth_),
                       .left = read_queries(work),
                       .left_stride = in_terms(depth_),
                       .right = work.floats(key_panels_),
                       .panel_stride = in_terms(depth_) * panel_width,
                       .out = {scores, stride},
                       .term = term});

    Scores rows{scores,
                stride,
                work.rows,
                seen,
                op_.causal ? work.first + 1 : seen,
                static_cast<float>(op_.scale),
                nullptr,
                0};
    if (mask_ != nullptr) {
      set_mask(work, rows);
    } else if (visible_) {
      hide_unseen(work, keys, rows);
    }
    float* factors = work.floats(factors_);
    kernels_.online_softmax(rows, factors, factors);
    for (float& factor : std::span(factors, work.rows)) {
      factor = factor == 0 && op_.zero_masked_rows ? 0 : 1 / factor;
    }

    kernels_.multiply({.rows = work.rows,
                       .columns = width_,
                       .depth = in_terms(seen),
                       .left = in_pairs_ ? narrow_weights(work, rows) : scores,
                       .left_stride = in_terms(stride),
                       .right = work.floats(value_panels_),
                       .panel_stride = in_terms(keys.size()) * panel_width,
                       .out = out,
                       .term = term});
    kernels_.scale_rows(out, factors, work.rows, width_);
  }

  const Kernels& kernels_;
  ir::Attention op_;
  const bound::View& query_;
  const bound::View& key_;
  const bound::View& value_;
  const bound::View* mask_ = nullptr;
  std::optional<VisibleKeys> visible_;
  std::int64_t queries_;
  std::int64_t heads_;
  std::int64_t keys_;
  std::int64_t depth_;
  std::int64_t width_;
  bool in_pairs_;
  Epilogue epilogue_;
  /// A row for each head of each batch entry, and a column for each query.
  Grid blocks_;
  std::size_t key_panels_;
  std::size_t value_panels_;
  std::size_t staging_;
  std::size_t query_rows_;
  std::size_t scores_;
  std::size_t weight_pairs_;
  std::size_t mask_rows_;
  std::size_t factors_;
  int threads_;
};

}  // namespace

bool attends_in_pairs(const bound::Step& step, const Kernels& kernels) {
  const bool attends = anchor_if<ir::Attention>(step) != nullptr ||
                       (anchor_if<ir::CachedAttention>(step) != nullptr && !decodes(step));
  return attends && kernels.multiplies_pairs && step.result.dtype == DType::BFloat16 &&
         !attributes_of(step).wide_weights && step.operands[0].dims[3] % 2 == 0;
}

StepPtr plan_attention(const bound::Step& step, Planner& planner) {
  if (decodes(step)) {
    return plan_decoding(step, planner);
  }
  return std::make_unique<AttentionStep>(step, planner);
}

}  // namespace envoi::cpu
