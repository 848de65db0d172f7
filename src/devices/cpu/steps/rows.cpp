// The anchors that take a row and give a row.

#include <algorithm>

#include "devices/cpu/dtypes.h"
#include "devices/cpu/scalar.h"
#include "devices/cpu/sorting.h"
#include "devices/cpu/step.h"
#include "devices/cpu/steps/float_view.h"
#include "devices/cpu/steps/grid.h"
#include "devices/cpu/thread_pool.h"
#include "devices/cpu/tile/runner.h"

namespace envoi::cpu {
namespace {

struct Row {
  const Kernels& kernels;
  const Normalization& norm;
  void* out;
  const void* in;
  std::int64_t count;
};

using RowFunction = void (*)(const Row& row);

void softmax(const Row& row) {
  row.kernels.softmax(static_cast<float*>(row.out), static_cast<const float*>(row.in), row.count);
}

void normalize(const Row& row) {
  row.kernels.normalize(static_cast<float*>(row.out), static_cast<const float*>(row.in), row.count,
                        row.norm);
}

template <class T, class Combine>
void scan(const Row& row) {
  using Total = std::conditional_t<std::is_floating_point_v<T>, double, T>;
  const T* in = static_cast<const T*>(row.in);
  T* out = static_cast<T*>(row.out);
  Total total = out[0] = in[0];
  for (std::int64_t i = 1; i < row.count; ++i) {
    total = Combine{}(total, static_cast<Total>(in[i]));
    out[i] = static_cast<T>(total);
  }
}

RowFunction find_scan(ir::Reduction kind, DType dtype) {
  return visit_wide(dtype, [kind]<class T>(T /*zero*/) -> RowFunction {
    switch (kind) {
      case ir::Reduction::Sum:
        return scan<T, Plus>;
      case ir::Reduction::Product:
        return scan<T, Times>;
      case ir::Reduction::Minimum:
        return scan<T, Smaller>;
      default:
        return scan<T, Larger>;
    }
  });
}

class RowsStep : public Step {
 public:
  RowsStep(const bound::Step& step, Planner& planner)
      : kernels_(planner.kernels),
        prologue_(prologue_of(step), planner),
        body_(step.body, planner) {
    const DType in = wide_type(prologue_of(step).code.back().dtype);
    const DType out = wide_type(ir::compute_type(step.result.dtype));
    in_bytes_ = dtype_size(in);
    out_bytes_ = dtype_size(out);
    if (out == step.result.dtype && step.stores_anchor_directly() &&
        !std::ranges::count(step.sources(), step.target())) {
      target_ = step.target();
    }
    for (const bound::View& view : step.operands) {
      parameters_.emplace_back(view, planner);
    }

    const std::int64_t rows = prologue_of(step).rows;
    const std::int64_t columns = prologue_of(step).columns;
    blocks_ = Grid(rows, columns, {.rows = prologue_.tile_for(columns).rows, .columns = columns});
    in_ = planner.each_thread.reserve(blocks_.block().count() * in_bytes_);
    out_columns_ = step.body.columns;
    out_ = planner.each_thread.reserve(blocks_.block().rows * out_columns_ * out_bytes_);

    double cycles = prologue_.cycles_per_element + body_.cycles_per_element + 1;
    if (const auto* op = anchor_if<ir::Scan>(step)) {
      function_ = find_scan(op->kind, in);
    } else if (const auto* sort = anchor_if<ir::ArgSort>(step)) {
      cycles += plan_ranking(in, sort->descending, {columns, 0, columns}, planner);
    } else if (const auto* top = anchor_if<ir::TopK>(step)) {
      cycles +=
          plan_ranking(in, top->descending, {columns, top->start.value(), out_columns_}, planner);
    } else if (const auto* layer = anchor_if<ir::LayerNorm>(step)) {
      epsilon_ = static_cast<float>(layer->epsilon);
    } else if (const auto* rms = anchor_if<ir::RmsNorm>(step)) {
      epsilon_ = static_cast<float>(rms->epsilon);
    } else {
      function_ = softmax;
    }
    threads_ = planner.threads_for(cycles * static_cast<double>(rows * columns));
  }

  void run(Call& call) const override {
    Normalization norm{.epsilon = epsilon_};
    norm.weight = parameters_.empty() ? nullptr : parameters_[0].prepare(call);
    norm.bias = parameters_.size() < 2 ? nullptr : parameters_[1].prepare(call);
    parallel(threads_, blocks_.size(), [&](Tasks& tasks) {
      const int thread = tasks.thread();
      TileRunner prologue(prologue_, call, thread);
      TileRunner body(body_, call, thread);
      while (const auto task = tasks.next()) {
        const Box block = blocks_[*task];
        const std::int64_t count = block.columns;
        const auto* in =
            static_cast<const std::byte*>(prologue.evaluate(block, call.scratch(thread, in_)));
        const std::size_t row_bytes = out_columns_ * out_bytes_;
        std::byte* out = target_ >= 0 ? call.buffer(target_) + block.row * row_bytes
                                      : call.scratch(thread, out_);
        for (std::int64_t row = 0; row < block.rows; ++row) {
          const Row one{kernels_, norm, out + row * row_bytes, in + row * count * in_bytes_, count};
          if (rank_ != nullptr) {
            rank_(static_cast<std::int64_t*>(one.out), one.in, ranking_,
                  call.scratch(thread, spare_));
          } else {
            function_(one);
          }
        }
        if (target_ < 0) {
          body.store({block.row, 0, block.rows, out_columns_}, out, out_columns_);
        }
      }
    });
  }

  [[nodiscard]] std::string_view method() const override { return "rows"; }

 private:
  /// Gives the cycles that it takes for each element.
  double plan_ranking(DType dtype, bool descending, const Ranking& ranking, Planner& planner) {
    rank_ = find_rank(dtype, descending);
    ranking_ = ranking;
    spare_ = planner.each_thread.reserve(ranking.scratch_bytes());
    const auto kept = static_cast<double>(ranking.start + ranking.count);
    return 2 + 50 * kept / static_cast<double>(ranking.length);
  }

  const Kernels& kernels_;
  TileProgram prologue_;
  TileProgram body_;
  RowFunction function_ = normalize;
  /// A sort has these in the place of `function_`.
  Rank rank_ = nullptr;
  Ranking ranking_;
  std::vector<FloatView> parameters_;
  float epsilon_ = 0;
  /// Where the rows go, if the body would only copy them.
  fusion::BufferId target_ = -1;
  Grid blocks_;
  std::int64_t out_columns_;
  std::size_t in_bytes_;
  std::size_t out_bytes_;
  std::size_t in_;
  std::size_t out_;
  std::size_t spare_ = 0;
  int threads_;
};

}  // namespace

StepPtr plan_rows(const bound::Step& step, Planner& planner) {
  return std::make_unique<RowsStep>(step, planner);
}

}  // namespace envoi::cpu
