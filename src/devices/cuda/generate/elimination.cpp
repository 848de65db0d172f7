#include <algorithm>
#include <bit>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/kernels.h"

namespace envoi::cuda {
namespace {

// As in kernels/eliminate.cuh.
enum class Pass : std::uint8_t { Whole, Load, Panel, Update, Store };
constexpr std::int64_t kPanelWidth = 32;

constexpr int kWarp = 32;
/// Left for the kernels' own arrays.
constexpr std::int64_t kStaticSharedBytes = 1024;

class EliminationWriter {
 public:
  explicit EliminationWriter(const StepContext& context)
      : context_(context),
        kind_(std::get<ir::Eliminate>(context.anchor()).kind),
        rows_(context.step.result.shape.end()[-2]),
        columns_(context.step.body.columns),
        matrices_(floor_divide(context.step.body.rows, rows_)),
        entry_bytes_(static_cast<std::int64_t>(dtype_size(context.step.result.dtype))),
        most_shared_bytes_(context.gpu.shared_bytes_each(1) - kStaticSharedBytes) {}

  [[nodiscard]] std::vector<Launch> write() const {
    return fits(shared_bytes(rows_, columns_), most_shared_bytes_ / 2) ? std::vector{whole()}
                                                                       : blocked();
  }

 private:
  /// A row has an odd number of entries.
  [[nodiscard]] ir::Size shared_bytes(const ir::Size& rows, const ir::Size& columns) const {
    return rows * (floor_divide(columns, 2) * 2 + 1) * entry_bytes_;
  }

  /// The passes depend on the sizes, so a plan serves those that decide alike.
  [[nodiscard]] bool fits(const ir::Size& size, std::int64_t limit) const {
    return context_.conditions.assume_at_most(size, limit) ||
           !context_.conditions.assume_at_most(limit + 1, size);
  }

  /// A loaded kernel keeps its limit of shared memory, so one source must ask for one amount. Few
  /// amounts let a few kernels serve every size.
  [[nodiscard]] std::int64_t rounded(const ir::Size& bytes) const {
    std::int64_t amount = 1024;
    while (amount < most_shared_bytes_ && !fits(bytes, amount)) {
      amount *= 2;
    }
    return std::min(amount, most_shared_bytes_);
  }

  [[nodiscard]] Launch whole() const {
    constexpr std::int64_t kEntriesForEachThread = 16;
    const std::int64_t bytes = rounded(shared_bytes(rows_, columns_));
    const std::int64_t wanted = bytes / entry_bytes_ / kEntriesForEachThread;
    const auto threads = std::bit_floor(std::clamp<std::uint64_t>(wanted, kWarp, 1024));
    return launch(
        Pass::Whole, 0,
        {.blocks = matrices_, .threads = static_cast<int>(threads), .shared_bytes = bytes});
  }

  [[nodiscard]] std::vector<Launch> blocked() const {
    const bool is_triangular = kind_ == ir::EliminationKind::Triangular;
    const Grid each_entry{.blocks = divide_up(matrices_ * rows_ * columns_, 256), .threads = 256};
    std::vector<Launch> passes = {launch(Pass::Load, 0, each_entry)};
    for (std::int64_t first = 0; !fits(rows_, first); first += kPanelWidth) {
      if (!is_triangular) {
        const bool is_held = fits(shared_bytes(rows_ - first, kPanelWidth), most_shared_bytes_);
        const std::int64_t bytes = is_held ? rounded(shared_bytes(rows_, kPanelWidth)) : 0;
        const int threads = fits(rows_, 512) ? 512 : 1024;
        passes.push_back(launch(Pass::Panel, first,
                                {.blocks = matrices_, .threads = threads, .shared_bytes = bytes}));
      }
      const ir::Size done = is_triangular ? rows_ : minimum(first + kPanelWidth, rows_);
      if (!surely_at_most(columns_, done)) {
        const ir::Size blocks = matrices_ * divide_up(columns_ - done, kWarp);
        passes.push_back(launch(Pass::Update, first, {.blocks = blocks, .threads = 512}));
      }
    }
    passes.push_back(launch(Pass::Store, 0, each_entry));
    return passes;
  }

  [[nodiscard]] Launch launch(Pass pass, std::int64_t first, const Grid& grid) const {
    const ir::Size entries = matrices_ * rows_ * columns_;
    const ir::Size workspace =
        divide_up(entries * entry_bytes_, 8) * 8 + matrices_ * kPanelWidth * 8;
    KernelWriter writer = context_.writer();
    writer.reach(entries);
    writer.alias("Number", context_.step.result.dtype);
    writer.number("kPass", static_cast<int>(pass));
    writer.flag("kPivots", kind_ == ir::EliminationKind::Pivoted);
    writer.flag("kTriangular", kind_ == ir::EliminationKind::Triangular);
    writer.number("kSharedBytes", grid.shared_bytes);
    writer.size("kMatrices", matrices_);
    writer.size("kRows", rows_);
    writer.size("kColumns", columns_);
    writer.line("#define kFirst ", writer.passed(first));
    writer.scratch(pass == Pass::Whole ? 0 : workspace);
    write_code(writer, "Prologue", context_.prologue(), 1);
    write_code(writer, "Body", context_.step.body, 1);
    return writer.finish("eliminate", "eliminate.cuh", grid);
  }

  const StepContext& context_;
  ir::EliminationKind kind_;
  ir::Size rows_;
  ir::Size columns_;
  ir::Size matrices_;
  std::int64_t entry_bytes_;
  std::int64_t most_shared_bytes_;
};

}  // namespace

std::vector<Launch> elimination_kernels(const StepContext& context) {
  return EliminationWriter(context).write();
}

}  // namespace envoi::cuda
