#include "devices/cpu/step.h"
#include "devices/cpu/steps/grid.h"
#include "devices/cpu/thread_pool.h"
#include "devices/cpu/tile/regrid.h"
#include "devices/cpu/tile/runner.h"

namespace envoi::cpu {
namespace {

class ElementwiseStep : public Step {
 public:
  ElementwiseStep(const bound::Kernel& body, bool scatters, Planner& planner)
      : body_(body, planner) {
    const std::int64_t rows = body.rows;
    const std::int64_t columns = body.columns;
    const std::int64_t square =
        std::max(body_.capacity / std::min(rows, kBlock) / kBlock * kBlock, kBlock);
    tiles_ =
        Grid(rows, columns, body_.tile_for(body_.transposes ? std::min(columns, square) : columns));
    // The updates of a scatter may meet, so they go in order.
    const double cycles = body_.cycles_per_element * static_cast<double>(rows * columns);
    threads_ = scatters ? 1 : planner.threads_for(cycles);
  }

  void run(Call& call) const override {
    parallel(threads_, tiles_.size(), [&](Tasks& tasks) {
      TileRunner body(body_, call, tasks.thread());
      while (const auto task = tasks.next()) {
        body.store(tiles_[*task]);
      }
    });
  }

  [[nodiscard]] std::string_view method() const override { return "tiles"; }

 private:
  TileProgram body_;
  Grid tiles_;
  int threads_;
};

}  // namespace

StepPtr plan_elementwise(const bound::Step& step, Planner& planner) {
  const std::optional<bound::Kernel> longer = with_longer_rows(step.body);
  return std::make_unique<ElementwiseStep>(longer ? *longer : step.body, step.scatters, planner);
}

}  // namespace envoi::cpu
