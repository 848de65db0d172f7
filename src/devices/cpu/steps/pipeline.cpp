#include "devices/cpu/steps/pipeline.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <utility>

#include "devices/cpu/halves.h"
#include "devices/cpu/steps/windows.h"
#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {
namespace {

constexpr std::size_t kLongestPipeline = 4;
/// Anything smaller stays in the cores' own caches as it is. bfloat16 gains from half the bytes, as
/// its products are twice as fast.
constexpr std::int64_t kFewestHandedElements = 1 << 18;
/// Each band reads all of the weights again.
constexpr std::int64_t kMostWeights = 64 << 10;
constexpr std::int64_t kBandBytes = 160 << 10;
constexpr std::int64_t kFewestBandRows = 48;

bool can_run_in_bands(const bound::Step& step, const Planner& planner) {
  if (!slides_or_multiplies(step)) {
    return false;
  }
  const bound::View& input = step.operands[0];
  const bool is_matmul = anchor_if<ir::Matmul>(step) != nullptr;
  const bool needs_converting =
      input.dtype != DType::Float32 && !reads_bfloat16(step, planner.kernels);
  if (needs_converting || input.dims.size() != (is_matmul ? 2 : 4)) {
    return false;
  }
  if (step.operands.size() == 1) {
    return true;
  }
  const bound::View& weight = step.operands[1];
  return planner.weight(weight.buffer) && ir::product(weight.dims) <= kMostWeights &&
         (is_matmul || !suits_winograd(step, planner));
}

/// Whether `next` takes the rows that `step` stores, in order, and nothing else touches them.
bool hands_over(const bound::Step& step, const bound::Step& next, const Planner& planner,
                const std::vector<int>& touches) {
  const bound::Buffer& buffer = planner.schedule.buffers[step.target()];
  if (buffer.kind != bound::Buffer::Kind::Temporary || buffer.count < kFewestHandedElements ||
      touches[step.target()] != 2 || !can_run_in_bands(step, planner) ||
      !can_run_in_bands(next, planner)) {
    return false;
  }
  const bound::Kernel& body = step.body;
  const bound::Index in_order = bound::variable(fusion::kRow, body.rows) * body.columns +
                                bound::variable(fusion::kColumn, body.columns);
  const bound::View& input = next.operands[0];
  const auto loads_it = [&](const auto& instruction) { return instruction.buffer == input.buffer; };
  // A donated input could be overwritten before an earlier step has read all of it.
  const bool overwrites =
      planner.schedule.buffers[next.target()].kind == bound::Buffer::Kind::Input;
  return body.code.back().index == in_order && input.buffer == step.target() && input.is_dense() &&
         input.dims.back() == body.columns && ir::product(input.dims) == buffer.count &&
         std::ranges::none_of(next.body.code, loads_it) && !overwrites;
}

class Pipeline : public Step {
 public:
  Pipeline(StepRun run, std::vector<StepPtr> parts, Planner& planner)
      : buffer_count_(planner.schedule.buffers.size()),
        rows_(run.back().body.rows),
        threads_(planner.threads) {
    std::int64_t line = kTileRows;
    std::int64_t handed_bytes = 0;
    for (const bound::Step& step : run) {
      const std::size_t bytes = dtype_size(planner.schedule.buffers[step.target()].dtype);
      Stage stage{std::move(parts[stages_.size()]), std::nullopt, step.target(),
                  step.body.columns * static_cast<std::int64_t>(bytes)};
      if (anchor_if<ir::Matmul>(step) == nullptr) {
        line = stage.windows.emplace(step).last().outputs;
      }
      handed_bytes += &step != &run.back() ? step.body.rows * stage.row_bytes : 0;
      stages_.push_back(std::move(stage));
    }
    const std::int64_t bands = std::max<std::int64_t>(handed_bytes / kBandBytes, 4 * threads_);
    band_ = round_up(std::max(rows_ / bands, kFewestBandRows), line);
    reserve_bands(planner);
    buffers_ = planner.each_thread.reserve(buffer_count_ * sizeof(std::byte*));
  }

  void run(Call& call) const override {
    parallel(threads_, divide_up(rows_, band_), [&](Tasks& tasks) {
      // Each thread has the values inside the pipeline at addresses of its own.
      Worker worker{{call.scratch<std::byte*>(tasks.thread(), buffers_), call.shared_scratch,
                     call.thread_scratch, call.thread_scratch_bytes},
                    tasks.thread()};
      std::copy_n(call.buffers, buffer_count_, worker.call.buffers);
      while (const auto task = tasks.next()) {
        compute(worker, stages_.size() - 1, band(*task));
      }
      if (const int failure = worker.call.failure; failure >= 0) {
        call.failure = failure;
      }
    });
  }

  [[nodiscard]] std::string_view method() const override { return "pipelined"; }

 private:
  struct Stage {
    StepPtr step;
    std::optional<Windows> windows;
    fusion::BufferId target;
    std::int64_t row_bytes;
    /// Where a thread holds its band of the target.
    std::size_t band = 0;

    [[nodiscard]] Range input_rows(Range rows) const {
      return windows ? windows->input_pixels(rows) : rows;
    }
  };

  struct Worker {
    Call call;
    int thread;
    std::array<Range, kLongestPipeline> held = {};
  };

  [[nodiscard]] Range band(std::int64_t number) const {
    return {number * band_, std::min((number + 1) * band_, rows_)};
  }

  void reserve_bands(Planner& planner) {
    std::array<std::int64_t, kLongestPipeline> most_rows{};
    for (std::int64_t number = 0; number < divide_up(rows_, band_); ++number) {
      Range rows = band(number);
      for (std::size_t i = stages_.size() - 1; i > 0 && rows.size() > 0; --i) {
        rows = stages_[i].input_rows(rows);
        most_rows[i - 1] = std::max(most_rows[i - 1], rows.size());
      }
    }
    for (std::size_t i = 0; i + 1 < stages_.size(); ++i) {
      stages_[i].band = planner.each_thread.reserve(most_rows[i] * stages_[i].row_bytes);
    }
  }

  void compute(Worker& worker, std::size_t position, Range rows) const {
    if (rows.size() > 0) {
      const Stage& stage = stages_[position];
      if (position > 0) {
        hold(worker, position - 1, stage.input_rows(rows));
      }
      static_cast<const BandStep&>(*stage.step).run_band(worker.call, worker.thread, rows);
    }
  }

  /// Brings `rows` of a stage into the thread's band. Those that the last band had too are moved.
  void hold(Worker& worker, std::size_t position, Range rows) const {
    const Stage& stage = stages_[position];
    std::byte* band = worker.call.scratch(worker.thread, stage.band);
    const Range held = std::exchange(worker.held[position], rows);
    Range missing = rows;
    if (rows.size() > 0 && held.begin <= rows.begin && rows.begin < held.end) {
      missing.begin = std::min(held.end, rows.end);
      std::memmove(band, band + (rows.begin - held.begin) * stage.row_bytes,
                   (missing.begin - rows.begin) * stage.row_bytes);
    }
    worker.call.buffers[stage.target] = band - rows.begin * stage.row_bytes;
    compute(worker, position, missing);
  }

  std::vector<Stage> stages_;
  std::size_t buffer_count_;
  std::int64_t rows_;
  int threads_;
  /// The rows of the last stage in one task.
  std::int64_t band_;
  std::size_t buffers_;
};

}  // namespace

std::vector<StepRun> find_runs(const bound::Schedule& schedule, const Planner& planner) {
  std::vector<int> touches(schedule.buffers.size());
  for (const bound::Step& step : schedule.steps) {
    ++touches[step.target()];
    for (const fusion::BufferId source : step.sources()) {
      ++touches[source];
    }
  }
  std::vector<StepRun> runs;
  for (const bound::Step& step : schedule.steps) {
    if (!runs.empty() && runs.back().size() < kLongestPipeline &&
        hands_over(runs.back().back(), step, planner, touches)) {
      runs.back() = {runs.back().data(), runs.back().size() + 1};
    } else {
      runs.emplace_back(&step, 1);
    }
  }
  return runs;
}

fusion::Arena plan_temporaries(const bound::Schedule& schedule, std::span<const StepRun> runs) {
  if (runs.size() == schedule.steps.size()) {
    return fusion::MemoryPlan(schedule, kAlignment).place();
  }
  bound::Schedule merged{.buffers = schedule.buffers};
  for (const StepRun run : runs) {
    merged.steps.push_back(run.back());
    for (const bound::Step& step : run.first(run.size() - 1)) {
      merged.buffers[step.target()].count = 0;
      for (const fusion::BufferId source : step.sources()) {
        merged.steps.back().operands.push_back({source});
      }
    }
  }
  return fusion::MemoryPlan(merged, kAlignment).place();
}

StepPtr plan_pipeline(StepRun run, std::vector<StepPtr> parts, Planner& planner) {
  return std::make_unique<Pipeline>(run, std::move(parts), planner);
}

}  // namespace envoi::cpu
