// Gaussian elimination by Toledo's recursive LU, which does nearly all of its work as GEMM.

#include <algorithm>
#include <cmath>
#include <utility>

#include "devices/cpu/step.h"
#include "devices/cpu/steps/grid.h"
#include "devices/cpu/thread_pool.h"
#include "devices/cpu/tile/runner.h"

namespace envoi::cpu {
namespace {

using ir::EliminationKind;

constexpr std::int64_t kUnit = RankUpdate::kColumnUnit;

struct Problem {
  const Kernels& kernels;
  EliminationKind kind;
  std::int64_t rows;
  std::int64_t columns;
  /// Leaves room for a last unit of columns, which holds zeros.
  std::int64_t stride;
  /// For one matrix.
  int threads = 1;
};

/// Works on one matrix, and keeps the multipliers under its diagonal until it is done.
template <class T>
class Eliminator {
 public:
  Eliminator(const Problem& problem, T* matrix) : problem_(problem), matrix_(matrix) {}

  void run() const {
    const std::int64_t rows = problem_.rows;
    std::int64_t first_untouched = rows;
    if (problem_.kind == EliminationKind::Triangular) {
      divide_by_diagonal();
    } else {
      first_untouched = round_up(rows, kUnit);
      factor({0, first_untouched});
    }
    if (first_untouched < problem_.columns) {
      const std::int64_t width = round_up(problem_.columns - first_untouched, kUnit);
      substitute({0, rows}, {first_untouched, first_untouched + width});
    }
    for (std::int64_t i = 1; i < rows; ++i) {
      std::fill_n(row(i), i, T{0});
    }
  }

 private:
  [[nodiscard]] T* row(std::int64_t i) const { return matrix_ + i * problem_.stride; }

  static T multiple(T entry, T pivot) { return entry == 0 ? entry : entry / pivot; }

  void divide_by_diagonal() const {
    for (std::int64_t k = 0; k < problem_.rows; ++k) {
      const T pivot = row(k)[k];
      for (std::int64_t i = k + 1; i < problem_.rows; ++i) {
        row(i)[k] = multiple(row(i)[k], pivot);
      }
    }
  }

  void bring_up_pivot(std::int64_t k) const {
    std::int64_t best = k;
    T largest = std::abs(row(k)[k]);
    for (std::int64_t i = k + 1; i < problem_.rows && !std::isnan(largest); ++i) {
      if (const T size = std::abs(row(i)[k]); !(size <= largest)) {
        best = i;
        largest = size;
      }
    }
    if (best != k) {
      T* upper = row(k);
      T* lower = row(best);
      for (std::int64_t j = 0; j < problem_.columns; ++j) {
        lower[j] = std::exchange(upper[j], -lower[j]);
      }
    }
  }

  void factor_by_columns(Range columns) const {
    const std::int64_t end = std::min(columns.end, problem_.columns);
    for (std::int64_t k = columns.begin; k < std::min(end, problem_.rows); ++k) {
      if (problem_.kind == EliminationKind::Pivoted) {
        bring_up_pivot(k);
      }
      const T* pivots = row(k);
      for (std::int64_t i = k + 1; i < problem_.rows; ++i) {
        T* entries = row(i);
        const T factor = entries[k] = multiple(entries[k], pivots[k]);
        for (std::int64_t j = k + 1; j < end; ++j) {
          entries[j] -= factor * pivots[j];
        }
      }
    }
  }

  /// Eliminates within whole units of columns, and leaves those after them to the caller.
  void factor(Range columns) const {
    if (columns.size() == kUnit) {
      return factor_by_columns(columns);
    }
    const Range left{columns.begin, columns.begin + columns.size() / kUnit / 2 * kUnit};
    const Range right{left.end, columns.end};
    factor(left);
    substitute(left, right);
    subtract({left.end, problem_.rows}, left, right);
    factor(right);
  }

  /// Forward substitution: applies the multipliers among `rows` to their `columns`.
  void substitute(Range rows, Range columns) const {
    if (rows.size() == 1) {
      return;
    }
    const Range upper{rows.begin, rows.begin + rows.size() / 2};
    const Range lower{upper.end, rows.end};
    substitute(upper, columns);
    subtract(lower, upper, columns);
    substitute(lower, columns);
  }

  /// Takes their multiples of the rows `pivots` from `rows`.
  void subtract(Range rows, Range pivots, Range columns) const {
    // About 30 microseconds of work, against the one or two that handing it out costs.
    constexpr std::int64_t kTaskOperations = 1 << 20;
    constexpr DType kType = sizeof(T) == sizeof(float) ? DType::Float32 : DType::Float64;
    const auto subtract_from = [&](std::int64_t first, std::int64_t count) {
      problem_.kernels.subtract_product(
          kType,
          {row(first) + columns.begin, row(first) + pivots.begin, row(pivots.begin) + columns.begin,
           problem_.stride, count, pivots.size(), columns.size()});
    };
    const std::int64_t operations = rows.size() * pivots.size() * columns.size();
    const std::int64_t wanted =
        std::min<std::int64_t>(operations / kTaskOperations, problem_.threads);
    if (wanted <= 1) {
      return subtract_from(rows.begin, rows.size());
    }
    const Grid parts(rows.size(), 1, {.rows = divide_up(rows.size(), wanted)});
    parallel(problem_.threads, parts.size(), [&](Tasks& tasks) {
      while (const auto task = tasks.next()) {
        subtract_from(rows.begin + parts[*task].row, parts[*task].rows);
      }
    });
  }

  const Problem& problem_;
  T* matrix_;
};

/// An odd number of units keeps the rows out of each other's cache sets.
std::int64_t padded_stride(std::int64_t columns) {
  return (divide_up(columns + kUnit - 1, kUnit) | 1) * kUnit;
}

/// A task is one matrix, or as many small ones as fill a tile.
template <class T>
class EliminationStep : public Step {
 public:
  EliminationStep(const bound::Step& step, Planner& planner)
      : problem_{planner.kernels, anchor_of<ir::Eliminate>(step).kind, step.result.dims().end()[-2],
                 step.body.columns, padded_stride(step.body.columns)},
        prologue_(prologue_of(step), planner),
        body_(step.body, planner) {
    const std::int64_t each = problem_.rows * problem_.columns;
    const std::int64_t together = std::max<std::int64_t>(prologue_.capacity / each, 1);
    blocks_ = Grid(step.body.rows, problem_.columns,
                   {.rows = together * problem_.rows, .columns = problem_.columns});
    const auto count = static_cast<double>(step.result.count());
    threads_ = planner.threads_for(count * (4 + static_cast<double>(problem_.rows) / 16));
    if (blocks_.size() == 1) {
      problem_.threads = std::exchange(threads_, 1);
    }
    // One matrix may be large, and needs no room for each thread.
    Layout& layout = threads_ == 1 ? planner.shared : planner.each_thread;
    padded_ = layout.reserve((blocks_.block().rows * problem_.stride + kBlock) * sizeof(T));
  }

  void run(Call& call) const override {
    if (threads_ == 1) {
      for (std::int64_t task = 0; task < blocks_.size(); ++task) {
        compute(call, 0, blocks_[task], call.shared<T>(padded_));
      }
      return;
    }
    parallel(threads_, blocks_.size(), [&](Tasks& tasks) {
      while (const auto task = tasks.next()) {
        compute(call, tasks.thread(), blocks_[*task], call.scratch<T>(tasks.thread(), padded_));
      }
    });
  }

  [[nodiscard]] std::string_view method() const override { return "recursive LU"; }

 private:
  void compute(Call& call, int thread, const Box& block, T* padded) const {
    const std::int64_t stride = problem_.stride;
    std::fill_n(padded, block.rows * stride, T{0});
    TileRunner prologue(prologue_, call, thread);
    const Grid tiles(block.rows, block.columns, prologue_.tile_for(block.columns));
    for (std::int64_t number = 0; number < tiles.size(); ++number) {
      Box tile = tiles[number];
      T* place = padded + tile.row * stride + tile.column;
      tile.row += block.row;
      problem_.kernels.copy(sizeof(T))(place, {stride, 1}, prologue.evaluate(tile),
                                       {tile.columns, 1}, tile.rows, tile.columns);
    }
    for (std::int64_t first = 0; first < block.rows; first += problem_.rows) {
      Eliminator<T>(problem_, padded + first * stride).run();
    }
    TileRunner(body_, call, thread).store(block, padded, stride);
  }

  Problem problem_;
  TileProgram prologue_;
  TileProgram body_;
  Grid blocks_;
  std::size_t padded_;
  int threads_;
};

}  // namespace

StepPtr plan_elimination(const bound::Step& step, Planner& planner) {
  if (step.result.dtype == DType::Float32) {
    return std::make_unique<EliminationStep<float>>(step, planner);
  }
  return std::make_unique<EliminationStep<double>>(step, planner);
}

}  // namespace envoi::cpu
