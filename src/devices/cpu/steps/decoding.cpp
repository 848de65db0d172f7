// CachedAttention with one query for each head, where packing the keys would cost more than using
// them.

#include <algorithm>
#include <cmath>
#include <span>

#include "devices/cpu/steps/epilogue.h"
#include "devices/cpu/steps/visible_keys.h"
#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {
namespace {

/// The keys of one task. It does not depend on the threads, so neither does the result.
constexpr std::int64_t kChunk = 64;

/// A task takes the heads of one group through a chunk of the keys that they see. The chunks'
/// results are then weighed against each other.
class DecodingStep : public Step {
 public:
  DecodingStep(const bound::Step& step, Planner& planner)
      : kernels_(planner.kernels),
        scale_(static_cast<float>(anchor_of<ir::CachedAttention>(step).scale)),
        query_(step.operands[0]),
        key_(step.operands[1]),
        value_(step.operands[2]),
        visible_(step),
        batches_(query_.dims[0]),
        groups_(key_.dims[2]),
        heads_(query_.dims[2] / groups_),
        width_(value_.dims[3]),
        most_chunks_(divide_up(key_.dims[1], kChunk)),
        epilogue_(step.body, Epilogue::Support::Store, planner),
        threads_(planner.threads) {
    for (const bound::View& view : step.operands) {
      planner.use(view.buffer);
    }
    const std::int64_t depth = key_.dims[3];
    parts_ =
        planner.shared.reserve(batches_ * groups_ * most_chunks_ * part_size() * sizeof(float));
    queries_ = planner.each_thread.reserve(heads_ * depth * sizeof(float));
    rows_ = planner.each_thread.reserve(kChunk * std::max(depth, width_) * sizeof(float));
    scores_ = planner.each_thread.reserve(heads_ * kChunk * sizeof(float));
    epilogue_.reserve(step.body.columns, planner);
  }

  void run(Call& call) const override {
    std::int64_t chunks = 0;
    for (std::int64_t batch = 0; batch < batches_; ++batch) {
      chunks = std::max(chunks, chunks_of(call, batch));
    }
    parallel(threads_, batches_ * groups_ * chunks, [&](Tasks& tasks) {
      while (const auto task = tasks.next()) {
        const std::int64_t group = *task / chunks;
        attend(call, tasks.thread(), group / groups_, group % groups_, *task % chunks);
      }
    });
    parallel(threads_, batches_, [&](Tasks& tasks) {
      Epilogue::Writer writer(epilogue_, call, tasks.thread());
      while (const auto batch = tasks.next()) {
        const Box results{*batch, 0, 1, groups_ * heads_ * width_};
        float* out = writer.open(results).data;
        for (std::int64_t head = 0; head < groups_ * heads_; ++head) {
          merge(call, *batch, head, {out + head * width_, static_cast<std::size_t>(width_)});
        }
        writer.close(results);
      }
    });
  }

  [[nodiscard]] std::string_view method() const override { return "split"; }

 private:
  /// What a task leaves for each head: its largest score, and the sums of the weights and of the
  /// weighted values, where that score has the weight 1.
  struct Part {
    float* peaks;
    float* totals;
    float* values;
  };

  [[nodiscard]] std::int64_t part_size() const { return round_up(heads_ * (width_ + 2), 16); }

  [[nodiscard]] Part part_of(const Call& call, std::int64_t group, std::int64_t chunk) const {
    float* start = call.shared<float>(parts_) + (group * most_chunks_ + chunk) * part_size();
    return {start, start + heads_, start + 2 * heads_};
  }

  [[nodiscard]] std::int64_t chunks_of(const Call& call, std::int64_t batch) const {
    return divide_up(visible_.of(call, batch, 0).size(), kChunk);
  }

  /// `count` rows from `start` along `axis` of a view. Halves are converted into `spare`.
  FloatRows read(const Call& call, const bound::View& view, std::int64_t start, std::size_t axis,
                 std::int64_t count, float* spare) const {
    const std::int64_t columns = view.dims[3];
    const std::int64_t stride = view.strides[axis];
    if (view.dtype == DType::Float32) {
      return {call.buffer<float>(view.buffer) + view.offset + start, stride, count, columns};
    }
    const auto* halves = call.buffer<std::uint16_t>(view.buffer) + view.offset + start;
    const std::int64_t together = stride == columns ? count : 1;
    for (std::int64_t row = 0; row < count; row += together) {
      widen(kernels_, spare + row * columns, halves + row * stride, view.dtype, together * columns);
    }
    return {spare, columns, count, columns};
  }

  void attend(Call& call, int thread, std::int64_t batch, std::int64_t group,
              std::int64_t chunk) const {
    const Range seen = visible_.of(call, batch, 0);
    const std::int64_t first = seen.begin + chunk * kChunk;
    const std::int64_t count = std::min(kChunk, seen.end - first);
    if (count <= 0) {
      return;
    }
    const auto read_cache = [&](const bound::View& view) {
      const ir::Dims& strides = view.strides;
      return read(call, view, batch * strides[0] + first * strides[1] + group * strides[2], 1,
                  count, call.scratch<float>(thread, rows_));
    };
    const FloatRows queries =
        read(call, query_, batch * query_.strides[0] + group * heads_ * query_.strides[2], 2,
             heads_, call.scratch<float>(thread, queries_));
    auto* scores = call.scratch<float>(thread, scores_);
    const Part part = part_of(call, batch * groups_ + group, chunk);
    kernels_.score_keys(queries, read_cache(key_), scores, kChunk);
    kernels_.online_softmax({scores, kChunk, heads_, count, count, scale_, nullptr, 0}, part.peaks,
                            part.totals);
    kernels_.mix_values({scores, kChunk, heads_, count}, read_cache(value_), part.values);
  }

  void merge(const Call& call, std::int64_t batch, std::int64_t head, std::span<float> out) const {
    const std::int64_t group = batch * groups_ + head / heads_;
    const std::int64_t row = head % heads_;
    const std::int64_t chunks = chunks_of(call, batch);
    float peak = std::numeric_limits<float>::lowest();
    for (std::int64_t chunk = 0; chunk < chunks; ++chunk) {
      peak = std::max(peak, part_of(call, group, chunk).peaks[row]);
    }
    float total = 0;
    for (std::int64_t chunk = 0; chunk < chunks; ++chunk) {
      const Part part = part_of(call, group, chunk);
      part.peaks[row] = std::exp(part.peaks[row] - peak);
      total += part.peaks[row] * part.totals[row];
    }
    std::ranges::fill(out, 0);
    for (std::int64_t chunk = 0; chunk < chunks && total != 0; ++chunk) {
      const Part part = part_of(call, group, chunk);
      kernels_.add_scaled(out.data(), part.values + row * width_, part.peaks[row] / total, width_);
    }
  }

  const Kernels& kernels_;
  float scale_;
  const bound::View& query_;
  const bound::View& key_;
  const bound::View& value_;
  VisibleKeys visible_;
  std::int64_t batches_;
  std::int64_t groups_;
  /// In one group.
  std::int64_t heads_;
  std::int64_t width_;
  std::int64_t most_chunks_;
  Epilogue epilogue_;
  int threads_;
  std::size_t parts_;
  std::size_t queries_;
  std::size_t rows_;
  std::size_t scores_;
};

}  // namespace

StepPtr plan_decoding(const bound::Step& step, Planner& planner) {
  return std::make_unique<DecodingStep>(step, planner);
}

}  // namespace envoi::cpu
