// One row times quantized weights, which is what decoding a token spends its time on.

#include <algorithm>
#include <array>
#include <utility>

#include "devices/cpu/steps/epilogue.h"
#include "devices/cpu/steps/float_view.h"
#include "devices/cpu/steps/grid.h"
#include "devices/cpu/steps/quantized_panels.h"
#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {
namespace {

constexpr std::int64_t kWidestPanel = 32;

/// Streams the codes straight into sums, without expanding them.
class QuantizedRowStep : public Step {
 public:
  QuantizedRowStep(const bound::Step& step, StepPtr expanding, Planner& planner)
      : kernels_(planner.kernels),
        expanding_(std::move(expanding)),
        input_(step.operands[0], planner),
        weights_(step, planner),
        epilogue_(step.body, Epilogue::Support::Addend, planner) {
    // Small enough that no thread is left waiting for another's last one.
    constexpr std::int64_t kWeightsInTask = 32768;
    const std::int64_t depth = step.operands[0].dims.back();
    const std::int64_t columns = step.body.columns;
    blocks_ = Grid(1, columns,
                   {.columns = even_part(columns, kWeightsInTask / depth, kernels_.panel_width)});
    epilogue_.reserve(blocks_.block().count(), planner);
    values_ = planner.shared.reserve(depth * sizeof(float));
    sums_ = planner.shared.reserve(weights_.groups() * sizeof(float));
    threads_ = planner.threads_for(static_cast<double>(depth * columns) / 8);
  }

  void run(Call& call) const override {
    const PreparedRow row{call.shared<float>(values_), call.shared<float>(sums_),
                          weights_.groups()};
    if (!kernels_.prepare_row(weights_.format(), input_.prepare(call), row)) {
      expanding_->run(call);
      return;
    }
    parallel(threads_, blocks_.size(), [&](Tasks& tasks) {
      Epilogue::Writer writer(epilogue_, call, tasks.thread());
      while (const auto task = tasks.next()) {
        const Box block = blocks_[*task];
        compute(row, block, writer.open(block));
        writer.close(block);
      }
    });
  }

  [[nodiscard]] std::string_view method() const override { return "streamed"; }

 private:
  void compute(const PreparedRow& row, const Box& block, const Destination& out) const {
    std::array<float, kWidestPanel> sums;
    for (std::int64_t first = 0; first < block.columns; first += kernels_.panel_width) {
      kernels_.multiply_row(weights_.format(), weights_.panel(block.column + first), row,
                            sums.data());
      const std::int64_t end = std::min(block.columns, first + kernels_.panel_width);
      for (std::int64_t column = first; column < end; ++column) {
        out.finish(0, column, sums[column - first]);
      }
    }
  }

  const Kernels& kernels_;
  StepPtr expanding_;
  FloatView input_;
  QuantizedPanels weights_;
  Epilogue epilogue_;
  Grid blocks_;
  std::size_t values_;
  std::size_t sums_;
  int threads_;
};

}  // namespace

StepPtr plan_quantized_row(const bound::Step& step, StepPtr expanding, Planner& planner) {
  return std::make_unique<QuantizedRowStep>(step, std::move(expanding), planner);
}

}  // namespace envoi::cpu
