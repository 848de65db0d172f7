#include <algorithm>
#include <limits>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/kernels.h"

namespace envoi::cuda {
namespace {

constexpr int kWarp = 32;
constexpr int kMergeThreads = 256;
constexpr int kMaxSortThreads = 512;
/// So many entries of 16 bytes fit in the shared memory that a block gets without asking.
constexpr std::int64_t kMaxFirstRun = 2048;

class SortWriter {
 public:
  explicit SortWriter(const StepContext& context)
      : context_(context),
        top_(std::get_if<ir::TopK>(&context.anchor())),
        rows_(context.prologue().rows),
        columns_(context.prologue().columns),
        start_(top_ != nullptr ? top_->start : 0),
        kept_(start_ + context.step.body.columns),
        dtype_(context.prologue().code.back().dtype),
        is_long_(!context.conditions.assume_at_most(columns_, kLongestNarrowRow)) {}

  [[nodiscard]] std::vector<Choices> write() const {
    std::vector<Choices> passes = {first_passes()};
    const std::int64_t longest = is_long_ ? context_.conditions.fix(columns_) : kLongestNarrowRow;
    for (std::int64_t half = kMaxFirstRun; half < longest && !surely_at_most(columns_, half);
         half *= 2) {
      // Of each run, only the entries that may end among the kept ones go on.
      const ir::Size merged = rows_ * divide_up(columns_, half) * minimum(half, kept_);
      const Grid grid{.blocks = is_longer_than(half) * divide_up(merged, kMergeThreads),
                      .threads = kMergeThreads};
      passes.push_back({launch(std::ssize(passes), 2 * half, grid)});
    }
    return passes;
  }

 private:
  static constexpr std::int64_t kLongestNarrowRow = std::numeric_limits<std::int32_t>::max();

  /// 1 or 0.
  [[nodiscard]] ir::Size is_longer_than(std::int64_t length) const {
    return minimum(floor_divide(columns_ - 1, length), 1);
  }

  [[nodiscard]] Launch first_pass(std::int64_t run) const {
    return launch(0, run,
                  {.blocks = rows_ * divide_up(columns_, run),
                   .threads = power_of_two(run / 2, kWarp, kMaxSortThreads)});
  }

  [[nodiscard]] Choices first_passes() const {
    if (columns_.is_literal()) {
      return {first_pass(power_of_two(columns_.value(), 1, kMaxFirstRun))};
    }
    Choices choices;
    for (const std::int64_t run : {kMaxFirstRun, kMaxFirstRun / 32, kMaxFirstRun / 4}) {
      choices.push_back(first_pass(run));
      choices.back().variant = ir::text("runs of ", run);
      // The merges start from the longest runs.
      choices.back().cost = [run, columns = columns_](const ir::Bindings& bindings) {
        const bool fits = run == kMaxFirstRun || columns.evaluate(bindings) <= run;
        return fits ? static_cast<double>(run) : kCannotRun;
      };
    }
    return choices;
  }

  [[nodiscard]] Launch launch(std::int64_t pass, std::int64_t run, const Grid& grid) const {
    const DType word = dtype_size(dtype_) == 8 || is_long_ ? DType::UInt64 : DType::UInt32;
    const auto entry_bytes = static_cast<std::int64_t>(2 * dtype_size(word));
    const bool descending =
        top_ != nullptr ? top_->descending : std::get<ir::ArgSort>(context_.anchor()).descending;
    KernelWriter writer = context_.writer();
    writer.alias("Number", dtype_);
    writer.alias("Word", word);
    writer.flag("kDescending", descending);
    writer.number("kFirstRun", pass == 0 ? run : 0);
    // All the merges are one kernel.
    writer.line("#define kPass ", pass == 0 ? "0" : writer.passed(pass));
    writer.line("#define kHalf int64(", pass == 0 ? "1" : writer.passed(run / 2), ")");
    writer.size("kRows", rows_);
    writer.size("kColumns", columns_);
    writer.size("kStart", start_);
    writer.size("kKept", kept_);
    writer.scratch(is_longer_than(kMaxFirstRun) * rows_ * columns_ * (2 * entry_bytes));
    write_code(writer, "Prologue", context_.prologue(), 1);
    write_code(writer, "Body", context_.step.body, 1);
    return writer.finish(ir::op_name(context_.anchor()), "sort.cuh", grid);
  }

  const StepContext& context_;
  const ir::TopK* top_;
  ir::Size rows_;
  ir::Size columns_;
  ir::Size start_;
  ir::Size kept_;
  DType dtype_;
  /// Whether a position needs more than 32 bits.
  bool is_long_;
};

}  // namespace

std::vector<Choices> sort_kernels(const StepContext& context) {
  return SortWriter(context).write();
}

}  // namespace envoi::cuda
