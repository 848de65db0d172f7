// Flash attention on pages. A task takes all the heads of one group, so it reads their keys once.

#include <algorithm>
#include <cmath>
#include <span>

#include "devices/cpu/steps/epilogue.h"
#include "devices/cpu/steps/pages.h"
#include "devices/cpu/steps/panels.h"
#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {
namespace {

using Op = ir::PagedAttention;

/// The keys that are scored at a time.
constexpr std::int64_t kTileKeys = 256;
/// The extra line keeps the rows of scores out of each other's cache sets.
constexpr std::int64_t kScoreStride = kTileKeys + 16;
/// A task of a long span has so many queries, which makes packing its keys a small part.
constexpr std::int64_t kBlockQueries = 72;
/// The keys of a single query are split among tasks. That depends on neither the threads nor the
/// other spans, so the result does not.
constexpr std::int64_t kMostSplits = 16;
constexpr std::int64_t kLeastSplitKeys = 128;

/// For each of some rows: the largest score, and the sums of the weights and of the weighted
/// values, where that score has the weight 1.
struct Sums {
  float* peaks;
  float* totals;
  float* values;
  std::int64_t width;

  static std::int64_t floats(std::int64_t rows, std::int64_t width) {
    return round_up(rows * (width + 2), 16);
  }

  Sums(float* memory, std::int64_t rows, std::int64_t columns)
      : peaks(memory), totals(memory + rows), values(memory + 2 * rows), width(columns) {}

  void clear(std::int64_t rows) const {
    std::fill_n(peaks, rows, -kInfinity);
    std::fill_n(totals, rows, 0);
    std::fill_n(values, rows * width, 0);
  }

  /// Takes the rows of `more` into those from `first` on.
  void add(const Kernels& kernels, std::int64_t first, const Sums& more, std::int64_t rows) const {
    for (std::int64_t row = 0; row < rows; ++row) {
      float& peak = peaks[first + row];
      float* sums = values + (first + row) * width;
      if (more.peaks[row] > peak) {
        const float decay = std::exp(peak - more.peaks[row]);
        kernels.scale_rows({sums}, &decay, 1, width);
        totals[first + row] *= decay;
        peak = more.peaks[row];
      }
      const float share = more.peaks[row] == peak ? 1 : std::exp(more.peaks[row] - peak);
      kernels.add_scaled(sums, more.values + row * width, share, width);
      totals[first + row] += more.totals[row] * share;
    }
  }

  void finish(std::int64_t row, const float* sink, float* out) const {
    const float total = totals[row] + (sink == nullptr ? 0 : std::exp(*sink - peaks[row]));
    const float factor = total == 0 ? 0 : 1 / total;
    for (std::int64_t column = 0; column < width; ++column) {
      out[column] = values[row * width + column] * factor;
    }
  }
};

class PagedAttentionStep : public Step {
 public:
  PagedAttentionStep(const bound::Step& step, Planner& planner)
      : step_(step),
        kernels_(planner.kernels),
        op_(anchor_of<Op>(step)),
        queries_(step.operands[Op::kQueries]),
        keys_(step, Op::kKeys, Op::kKeyScales, kernels_),
        values_(step, Op::kValues, Op::kValueScales, kernels_),
        spans_(step.operands[Op::kSpans].dims[0]),
        groups_(step.operands[Op::kKeys].dims[1]),
        heads_(queries_.dims[1] / groups_),
        block_(std::min(kBlockQueries, queries_.dims[0] - spans_ + 1)),
        epilogue_(step.body, Epilogue::Support::Store, planner),
        threads_(planner.threads) {
    for (const bound::View& view : step.operands) {
      planner.use(view.buffer);
    }
    const std::int64_t width = values_.size();
    const std::int64_t tile = kTileKeys * round_up(std::max(keys_.size(), width), kBlock);
    const std::int64_t tile_rows = std::max(block_, heads_);
    const auto floats = [&](std::int64_t count) {
      return planner.each_thread.reserve((count + kBlock) * sizeof(float));
    };
    query_rows_ = floats(block_ * heads_ * keys_.size());
    staging_ = floats(tile);
    key_panels_ = floats(tile);
    value_panels_ = floats(tile);
    scores_ = floats(tile_rows * kScoreStride);
    tile_sums_ = floats(Sums::floats(tile_rows, width));
    block_sums_ = floats(Sums::floats(block_ * heads_, width));
    epilogue_.reserve(block_ * heads_ * width, planner);
    first_tasks_ = planner.shared.reserve((spans_ + 1) * sizeof(std::int64_t));
    splits_ = planner.shared.reserve(spans_ * groups_ * kMostSplits * Sums::floats(heads_, width) *
                                     sizeof(float));
  }

  void run(Call& call) const override {
    const std::span first_tasks(call.shared<std::int64_t>(first_tasks_), spans_ + 1);
    first_tasks[0] = 0;
    for (std::int64_t number = 0; number < spans_; ++number) {
      first_tasks[number + 1] = first_tasks[number] + groups_ * parts_of({step_, call, number});
    }
    parallel(threads_, first_tasks.back(), [&](Tasks& tasks) {
      Epilogue::Writer writer(epilogue_, call, tasks.thread());
      while (const auto task = tasks.next()) {
        const std::int64_t number =
            std::ranges::upper_bound(first_tasks, *task) - first_tasks.begin() - 1;
        const Span span(step_, call, number);
        const std::int64_t parts = parts_of(span);
        const std::int64_t place = *task - first_tasks[number];
        const Work work{call, tasks.thread(), span, place / parts};
        if (span.count == 1) {
          attend_split(work, place % parts, split_of(work, number, place % parts));
        } else {
          attend_block(work, place % parts * kBlockQueries, writer);
        }
      }
    });
    parallel(spans_ == 1 ? 1 : threads_, spans_, [&](Tasks& tasks) {
      Epilogue::Writer writer(epilogue_, call, tasks.thread());
      while (const auto number = tasks.next()) {
        const Span span(step_, call, *number);
        for (std::int64_t group = 0; group < groups_ && span.count == 1; ++group) {
          merge_splits({call, tasks.thread(), span, group}, *number, writer);
        }
      }
    });
  }

  [[nodiscard]] std::string_view method() const override { return "paged"; }

 private:
  struct Work {
    Call& call;
    int thread;
    const Span& span;
    std::int64_t group;

    [[nodiscard]] float* floats(std::size_t offset) const {
      return call.scratch<float>(thread, offset);
    }
  };

  /// The tasks for each group of a span.
  [[nodiscard]] std::int64_t parts_of(const Span& span) const {
    if (span.count > 1) {
      return divide_up(span.count, kBlockQueries);
    }
    const std::int64_t keys = span.seen_by({0, 1}, op_.window).size();
    return std::min(divide_up(keys, kLeastSplitKeys), kMostSplits);
  }

  [[nodiscard]] Sums split_of(const Work& work, std::int64_t span, std::int64_t split) const {
    const std::int64_t place = (span * groups_ + work.group) * kMostSplits + split;
    return {work.call.shared<float>(splits_) + place * Sums::floats(heads_, values_.size()), heads_,
            values_.size()};
  }

  /// As [heads, queries, size].
  [[nodiscard]] const float* read_queries(const Work& work, Range queries) const {
    float* to = work.floats(query_rows_);
    for (std::int64_t head = work.group * heads_; head < (work.group + 1) * heads_; ++head) {
      for (std::int64_t query = queries.begin; query < queries.end; ++query, to += keys_.size()) {
        const std::int64_t start = queries_.offset + head * queries_.strides[1] +
                                   (work.span.first_token + query) * queries_.strides[0];
        widen(kernels_, to, work.call.buffer(queries_.buffer) + start * dtype_size(queries_.dtype),
              queries_.dtype, keys_.size());
      }
    }
    return work.floats(query_rows_);
  }

  /// Of the products in the thread's scores. It caps them, if the operator does.
  [[nodiscard]] Scores scores_of(const Work& work, std::int64_t rows, std::int64_t keys) const {
    Scores scores{work.floats(scores_),         kScoreStride, rows, keys, keys,
                  static_cast<float>(op_.scale)};
    if (op_.soft_cap == 0) {
      return scores;
    }
    const auto factor = static_cast<float>(op_.scale / op_.soft_cap);
    const Operand scaled{work.floats(staging_)};
    for (std::int64_t row = 0; row < rows; ++row) {
      float* products = scores.data + row * kScoreStride;
      std::transform(products, products + keys, work.floats(staging_),
                     [&](float product) { return product * factor; });
      kernels_.map(ir::ElementOp::Tanh, DType::Float32)(products, &scaled, keys);
    }
    scores.scale = static_cast<float>(op_.soft_cap);
    return scores;
  }

  /// Packing would cost a single query more than using the keys where they lie.
  void attend_split(const Work& work, std::int64_t split, const Sums& sums) const {
    const Range seen = work.span.seen_by({0, 1}, op_.window);
    const std::int64_t parts = parts_of(work.span);
    const std::int64_t end = seen.begin + seen.size() * (split + 1) / parts;
    const FloatRows queries{read_queries(work, {0, 1}), keys_.size(), heads_, keys_.size()};
    const Sums tile(work.floats(tile_sums_), heads_, values_.size());
    float* scores = work.floats(scores_);
    sums.clear(heads_);
    for (std::int64_t first = seen.begin + seen.size() * split / parts; first < end;
         first += kTileKeys) {
      const Range keys{first, std::min(first + kTileKeys, end)};
      for_each_page(work, keys_, keys, [&](const FloatRows& page, std::int64_t column) {
        kernels_.score_keys(queries, page, scores + column, kScoreStride);
      });
      kernels_.online_softmax(scores_of(work, heads_, keys.size()), tile.peaks, tile.totals);
      std::fill_n(tile.values, heads_ * tile.width, 0);
      for_each_page(work, values_, keys, [&](const FloatRows& page, std::int64_t column) {
        float* mixed = work.floats(block_sums_);
        kernels_.mix_values({scores + column, kScoreStride, heads_, page.rows}, page, mixed);
        kernels_.add_scaled(tile.values, mixed, 1, heads_ * tile.width);
      });
      sums.add(kernels_, 0, tile, heads_);
    }
  }

  template <class Action>
  void for_each_page(const Work& work, const PagedRows& rows, Range keys,
                     const Action& action) const {
    for (Range rest = keys; rest.size() > 0;) {
      const Range page = rows.in_first_page(rest);
      rest.begin = page.end;
      if (rest.size() > 0) {
        rows.announce(work.call, work.span, work.group, rest.begin);
      }
      action(rows.read(work.call, work.span, work.group, page, work.floats(staging_)),
             page.begin - keys.begin);
    }
  }

  void merge_splits(const Work& work, std::int64_t number, Epilogue::Writer& writer) const {
    const Sums sums = split_of(work, number, 0);
    for (std::int64_t split = 1; split < parts_of(work.span); ++split) {
      sums.add(kernels_, 0, split_of(work, number, split), heads_);
    }
    store(work, {0, 1}, sums, writer);
  }

  void store(const Work& work, Range queries, const Sums& sums, Epilogue::Writer& writer) const {
    const Box results{work.span.first_token + queries.begin, work.group * heads_ * sums.width,
                      queries.size(), heads_ * sums.width};
    const Destination out = writer.open(results);
    for (std::int64_t row = 0; row < heads_ * queries.size(); ++row) {
      const std::int64_t head = row / queries.size();
      sums.finish(row, sink_of(work, head),
                  out.data + row % queries.size() * out.stride + head * sums.width);
    }
    writer.close(results);
  }

  [[nodiscard]] const float* sink_of(const Work& work, std::int64_t head) const {
    const bound::View& sinks = step_.operands.back();
    return op_.has_sinks
               ? work.call.buffer<float>(sinks.buffer) + sinks.offset + work.group * heads_ + head
               : nullptr;
  }

  void pack(const Work& work, Range keys) const {
    float* rows = work.floats(staging_);
    const auto* bytes = reinterpret_cast<const std::byte*>(rows);
    keys_.copy(work.call, work.span, work.group, keys, rows);
    pack_panels(kernels_, work.floats(key_panels_),
                {bytes, DType::Float32, {1, keys_.size()}, keys_.size(), keys.size()});
    values_.copy(work.call, work.span, work.group, keys, rows);
    pack_panels(kernels_, work.floats(value_panels_),
                {bytes, DType::Float32, {values_.size(), 1}, keys.size(), values_.size()});
  }

  /// What the packed keys give for the queries of one head.
  void attend_tile(const Work& work, const float* query_rows, Range queries, Range keys,
                   const Sums& tile) const {
    const std::int64_t panel_width = kernels_.panel_width;
    kernels_.multiply({.rows = queries.size(),
                       .columns = round_up(keys.size(), panel_width / 2),
                       .depth = keys_.size(),
                       .left = query_rows,
                       .left_stride = keys_.size(),
                       .right = work.floats(key_panels_),
                       .panel_stride = keys_.size() * panel_width,
                       .out = {work.floats(scores_), kScoreStride}});
    Scores scores = scores_of(work, queries.size(), keys.size());
    scores.visible = work.span.first_position + queries.begin + 1 - keys.begin;
    for (std::int64_t row = 0; row < scores.rows && op_.window > 0; ++row) {
      const std::int64_t before_window = scores.visible + row - op_.window;
      std::fill_n(scores.data + row * kScoreStride,
                  std::clamp<std::int64_t>(before_window, 0, keys.size()), -kInfinity);
    }
    kernels_.online_softmax(scores, tile.peaks, tile.totals);
    kernels_.multiply({.rows = queries.size(),
                       .columns = tile.width,
                       .depth = keys.size(),
                       .left = scores.data,
                       .left_stride = kScoreStride,
                       .right = work.floats(value_panels_),
                       .panel_stride = keys.size() * panel_width,
                       .out = {tile.values, tile.width}});
  }

  void attend_block(const Work& work, std::int64_t first_query, Epilogue::Writer& writer) const {
    const Range queries{first_query, std::min(first_query + kBlockQueries, work.span.count)};
    const std::int64_t count = queries.size();
    const Range seen = work.span.seen_by(queries, op_.window);
    const float* query_rows = read_queries(work, queries);
    const Sums sums(work.floats(block_sums_), heads_ * count, values_.size());
    const Sums tile(work.floats(tile_sums_), count, values_.size());
    sums.clear(heads_ * count);
    for (std::int64_t first = seen.begin; first < seen.end; first += kTileKeys) {
      const Range keys{first, std::min(first + kTileKeys, seen.end)};
      pack(work, keys);
      for (std::int64_t head = 0; head < heads_; ++head) {
        attend_tile(work, query_rows + head * count * keys_.size(), queries, keys, tile);
        sums.add(kernels_, head * count, tile, count);
      }
    }
    store(work, queries, sums, writer);
  }

  const bound::Step& step_;
  const Kernels& kernels_;
  Op op_;
  const bound::View& queries_;
  PagedRows keys_;
  PagedRows values_;
  std::int64_t spans_;
  std::int64_t groups_;
  /// In one group.
  std::int64_t heads_;
  /// The most queries of a task.
  std::int64_t block_;
  Epilogue epilogue_;
  int threads_;
  // Offsets in each thread's scratch memory.
  std::size_t query_rows_;
  std::size_t staging_;
  std::size_t key_panels_;
  std::size_t value_panels_;
  std::size_t scores_;
  std::size_t tile_sums_;
  std::size_t block_sums_;
  // In that of all threads.
  std::size_t first_tasks_;
  std::size_t splits_;
};

}  // namespace

StepPtr plan_paged_attention(const bound::Step& step, Planner& planner) {
  return std::make_unique<PagedAttentionStep>(step, planner);
}

}  // namespace envoi::cpu
