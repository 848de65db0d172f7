// int8 GEMM, convolution and depthwise convolution. See passes/integer_products.h for their form.

#include <string>

#include "devices/cpu/integer/epilogue.h"
#include "devices/cpu/integer/panels.h"
#include "devices/cpu/integer/patches.h"
#include "devices/cpu/step.h"
#include "devices/cpu/steps/grid.h"
#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {
namespace {

/// The sums of so many rows wait in the L1 cache for their epilogue.
constexpr std::int64_t kStripRows = 48;
constexpr std::int64_t kCacheLine = 64;

/// A task is a block of rows by one panel. A thread's tasks go through the panels, so the block's
/// codes stay in the L2 cache, and each panel is fetched while the one before it is at work.
class IntegerProductStep : public Step {
 public:
  IntegerProductStep(const bound::Step& step, Planner& planner)
      : kernels_(select_integer_kernels(planner.kernels)),
        is_depthwise_(anchor_if<ir::Convolution>(step) != nullptr && is_depthwise(step)),
        rows_(step.body.rows),
        patches_(step, is_depthwise_),
        panels_(step, patches_, is_depthwise_, kernels_, planner),
        epilogue_(step.body, kernels_, planner),
        method_(ir::text(is_depthwise_ ? "depthwise " : "", "int8 with ", kernels_.name,
                         epilogue_.is_in_registers() ? ", in registers" : "")) {
    const auto results = static_cast<double>(rows_ * step.body.columns);
    const auto words = static_cast<double>(words_in_row());
    const auto packed = static_cast<double>(panels_.count() * panels_.panel_bytes());
    threads_ =
        planner.threads_for(results * ((words + 8) / static_cast<double>(2 * kernels_.lanes) +
                                       epilogue_.cycles_per_element()) +
                            packed / 16);
    block_rows_ = choose_block_rows(step);
    patches_.reserve(rows_, block_rows_, planner);
    const std::int64_t strip = (kStripRows + kernels_.tile_rows) * panels_.width();
    sums_ = planner.each_thread.reserve(strip * sizeof(std::int32_t));
    epilogue_.reserve(strip, planner);
  }

  void run(Call& call) const override {
    const std::byte* packed = panels_.prepare(call);
    const std::int64_t panels = panels_.count();
    parallel(threads_, divide_up(rows_, block_rows_) * panels, [&](Tasks& tasks) {
      const int thread = tasks.thread();
      Patches::Reader reader(patches_, call, thread);
      Worker worker{packed, call.scratch<std::int32_t>(thread, sums_), {epilogue_, call, thread}};
      while (const auto task = tasks.next()) {
        const std::int64_t first = *task / panels * block_rows_;
        const Range rows{first, std::min(first + block_rows_, rows_)};
        compute(worker, first, reader.point_at(rows), *task % panels);
      }
    });
  }

  [[nodiscard]] std::string_view method() const override { return method_; }

 private:
  struct Worker {
    const std::byte* packed;
    std::int32_t* sums;
    IntegerEpilogue::Writer writer;
  };

  [[nodiscard]] std::int64_t words_in_row() const {
    return std::ssize(patches_.taps()) * panels_.words();
  }

  [[nodiscard]] std::int64_t choose_block_rows(const bound::Step& step) const {
    constexpr std::int64_t kCachedBytes = 256 << 10;
    constexpr std::int64_t kStreamedBlockBytes = 640 << 10;
    constexpr std::int64_t kMostRows = 480;
    constexpr std::int64_t kTasksForEachThread = 4;
    const std::int64_t channels = step.operands[0].dims.back();
    const std::int64_t weights = panels_.count() * panels_.panel_bytes();
    // Each block reads all of the weights again, which only matters if they leave the L2 cache.
    const std::int64_t budget = weights > kCachedBytes ? kStreamedBlockBytes : kCachedBytes / 4;
    std::int64_t blocks = divide_up(rows_, std::clamp(budget / channels, kStripRows, kMostRows));
    // Threads that own rows keep reading what they wrote themselves, from one step to the next.
    const bool shares_rows = weights <= rows_ * (channels + step.body.columns);
    if (threads_ > 1 && (shares_rows || panels_.count() < kTasksForEachThread * threads_)) {
      const std::int64_t wanted = divide_up(kTasksForEachThread * threads_, panels_.count());
      blocks = round_up(std::max(blocks, wanted), threads_);
    }
    return round_up(divide_up(rows_, blocks), kernels_.tile_rows);
  }

  void compute(Worker& worker, std::int64_t first, std::span<const std::uint8_t* const> rows,
               std::int64_t number) const {
    const IntegerPanels::Panel panel = panels_[number];
    const std::int64_t bytes = panels_.panel_bytes();
    const std::int64_t tiles = divide_up(std::ssize(rows), kernels_.tile_rows);
    IntegerSums sums{
        .taps = patches_.taps(),
        .words = panels_.words(),
        .first_channel = panel.channel,
        .panel = reinterpret_cast<const std::int32_t*>(worker.packed + number * bytes),
        .vectors = panel.vectors,
        .upcoming = worker.packed + (number + 1) * bytes,
        .upcoming_step = std::min(divide_up(bytes, tiles * words_in_row()), kCacheLine),
        .out = worker.sums};
    while (!rows.empty()) {
      const auto left = std::ssize(rows);
      const std::int64_t count = left < kStripRows + kernels_.tile_rows ? left : kStripRows;
      sums.rows = rows.first(count);
      is_depthwise_ ? kernels_.slide(sums) : kernels_.multiply(sums);
      worker.writer.write({first, panel.column, count, panel.columns}, sums.out);
      sums.upcoming += sums.upcoming_step * words_in_row() * (count / kernels_.tile_rows);
      rows = rows.subspan(count);
      first += count;
    }
  }

  const IntegerKernels& kernels_;
  bool is_depthwise_;
  std::int64_t rows_;
  Patches patches_;
  IntegerPanels panels_;
  IntegerEpilogue epilogue_;
  std::string method_;
  int threads_;
  std::int64_t block_rows_;
  std::size_t sums_;
};

}  // namespace

StepPtr plan_integer_product(const bound::Step& step, Planner& planner) {
  return std::make_unique<IntegerProductStep>(step, planner);
}

}  // namespace envoi::cpu
