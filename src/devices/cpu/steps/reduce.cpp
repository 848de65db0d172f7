#include "devices/cpu/dtypes.h"
#include "devices/cpu/step.h"
#include "devices/cpu/steps/grid.h"
#include "devices/cpu/thread_pool.h"
#include "devices/cpu/tile/runner.h"

namespace envoi::cpu {
namespace {

/// With few results, the reduced axis is cut too, into about so many tasks. The cuts depend on the
/// sizes alone, so the number of threads never changes a sum.
constexpr std::int64_t kWantedTasks = 64;
constexpr std::int64_t kSmallestPart = 16384;
/// With many results, a task takes up to so many rows, which share the cost of storing them.
constexpr std::int64_t kRowsInTask = kBlock;

/// A task reduces one part of the axis for a stretch of neighbouring results.
class ReduceStep : public Step {
 public:
  ReduceStep(const bound::Step& step, const ir::Reduce& reduce, const bound::Kernel& prologue,
             Planner& planner)
      : extents_(step.extents),
        reducer_(planner.kernels.reducer(reduce.kind, wide_type(prologue.code.back().dtype))),
        prologue_(prologue, planner),
        body_(step.body, planner) {
    const auto [outer, length, inner] = extents_;
    tile_ = prologue_.tile_for(inner == 1 ? length : inner);
    const std::int64_t tiles_in_task =
        std::max<std::int64_t>(std::min(outer / kWantedTasks, kRowsInTask) / tile_.rows, 1);
    results_ = inner == 1 ? Grid(1, outer, {.columns = tiles_in_task * tile_.rows})
                          : Grid(outer, inner, {.columns = tile_.columns});
    const std::int64_t width = results_.block().columns;
    const std::int64_t parts = std::clamp<std::int64_t>(kWantedTasks / results_.size(), 1,
                                                        divide_up(length * width, kSmallestPart));
    part_length_ = round_up(divide_up(length, parts), inner == 1 ? tile_.columns : tile_.rows);
    parts_ = divide_up(length, part_length_);

    states_bytes_ = round_up(width * reducer_.state_bytes, kAlignment);
    states_ = parts_ > 1 ? planner.shared.reserve(results_.size() * parts_ * states_bytes_)
                         : planner.each_thread.reserve(states_bytes_);
    finished_ = planner.each_thread.reserve(width * sizeof(double));
    const auto count = static_cast<double>(outer * length * inner);
    threads_ = planner.threads_for((prologue_.cycles_per_element + 0.25) * count);
  }

  void run(Call& call) const override {
    parallel(threads_, results_.size() * parts_, [&](Tasks& tasks) {
      TileRunner prologue(prologue_, call, tasks.thread());
      TileRunner body(body_, call, tasks.thread());
      while (const auto task = tasks.next()) {
        const Box results = results_[*task / parts_];
        void* states = parts_ > 1 ? call.shared(states_ + *task * states_bytes_)
                                  : call.scratch(tasks.thread(), states_);
        accumulate(prologue, results, *task % parts_ * part_length_, states);
        if (parts_ == 1) {
          finish(body, results, states, call.scratch(tasks.thread(), finished_));
        }
      }
    });
    if (parts_ > 1) {
      merge_parts(call);
    }
  }

  [[nodiscard]] std::string_view method() const override { return "tiles"; }

 private:
  void accumulate(TileRunner& prologue, const Box& results, std::int64_t first,
                  void* states) const {
    const std::int64_t end = std::min(first + part_length_, extents_.length);
    reducer_.start(states, results.columns);
    if (extents_.inner == 1) {
      for (std::int64_t row = 0; row < results.columns; row += tile_.rows) {
        std::byte* of_tile = static_cast<std::byte*>(states) + row * reducer_.state_bytes;
        for (std::int64_t i = first; i < end; i += tile_.columns) {
          const Box tile{results.column + row, i, std::min(tile_.rows, results.columns - row),
                         std::min(tile_.columns, end - i)};
          reducer_.update_each_row(of_tile, prologue.evaluate(tile), tile.rows, tile.columns, i);
        }
      }
    } else {
      for (std::int64_t i = first; i < end; i += tile_.rows) {
        const Box tile{results.row * extents_.length + i, results.column,
                       std::min(tile_.rows, end - i), results.columns};
        reducer_.update_each_column(states, prologue.evaluate(tile), tile.rows, tile.columns, i);
      }
    }
  }

  void finish(TileRunner& body, const Box& results, const void* states, void* values) const {
    reducer_.finish(values, states, results.columns);
    body.store(results, values, results.columns);
  }

  void merge_parts(Call& call) const {
    TileRunner body(body_, call, 0);
    for (std::int64_t block = 0; block < results_.size(); ++block) {
      std::byte* states = call.shared(states_ + block * parts_ * states_bytes_);
      for (std::int64_t part = 1; part < parts_; ++part) {
        reducer_.merge(states, states + part * states_bytes_, results_[block].columns);
      }
      finish(body, results_[block], states, call.scratch(0, finished_));
    }
  }

  bound::ReductionExtents extents_;
  Reducer reducer_;
  TileProgram prologue_;
  TileProgram body_;
  /// The shape of the prologue's tiles.
  Box tile_;
  Grid results_;
  std::int64_t part_length_;
  std::int64_t parts_;
  std::size_t states_bytes_;
  std::size_t states_;
  std::size_t finished_;
  int threads_;
};

}  // namespace

StepPtr plan_reduce(const bound::Step& step, Planner& planner) {
  return std::make_unique<ReduceStep>(step, anchor_of<ir::Reduce>(step), prologue_of(step),
                                      planner);
}

}  // namespace envoi::cpu
