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
        rows_(context.step.result.dims().end()[-2]),
        columns_(context.step.body.columns),
        matrices_(context.step.body.rows / rows_),
        entry_bytes_(static_cast<std::int64_t>(dtype_size(context.step.result.dtype))),
        most_shared_bytes_(context.gpu.shared_bytes_each(1) - kStaticSharedBytes) {}

  [[nodiscard]] std::vector<Launch> write() const {
    return shared_bytes(rows_, columns_) <= most_shared_bytes_ / 2 ? std::vector{whole()}
                                                                   : blocked();
  }

 private:
  [[nodiscard]] std::int64_t shared_bytes(std::int64_t rows, std::int64_t columns) const {
    return rows * (columns | 1) * entry_bytes_;
  }

  /// A loaded kernel keeps its limit of shared memory, so one source must ask for one amount. Few
  /// amounts let a few kernels serve every size.
  [[nodiscard]] std::int64_t rounded(std::int64_t bytes) const {
    const auto power =
        std::bit_ceil(static_cast<std::uint64_t>(std::max<std::int64_t>(bytes, 1024)));
    return std::min(static_cast<std::int64_t>(power), most_shared_bytes_);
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
    for (std::int64_t first = 0; first < rows_; first += kPanelWidth) {
      if (!is_triangular) {
        const bool fits = shared_bytes(rows_ - first, kPanelWidth) <= most_shared_bytes_;
        const std::int64_t bytes = fits ? rounded(shared_bytes(rows_, kPanelWidth)) : 0;
        const int threads = rows_ <= 512 ? 512 : 1024;
        passes.push_back(launch(Pass::Panel, first,
                                {.blocks = matrices_, .threads = threads, .shared_bytes = bytes}));
      }
      const std::int64_t done = is_triangular ? rows_ : std::min(first + kPanelWidth, rows_);
      if (done < columns_) {
        const std::int64_t blocks = matrices_ * divide_up(columns_ - done, kWarp);
        passes.push_back(launch(Pass::Update, first, {.blocks = blocks, .threads = 512}));
      }
    }
    passes.push_back(launch(Pass::Store, 0, each_entry));
    return passes;
  }

  [[nodiscard]] Launch launch(Pass pass, std::int64_t first, const Grid& grid) const {
    const std::int64_t entries = matrices_ * rows_ * columns_;
    const std::int64_t workspace =
        round_up(entries * entry_bytes_, 8) + matrices_ * kPanelWidth * 8;
    KernelWriter writer = context_.writer();
    writer.reach(entries);
    writer.alias("Number", context_.step.result.dtype);
    writer.number("kPass", static_cast<int>(pass));
    writer.flag("kPivots", kind_ == ir::EliminationKind::Pivoted);
    writer.flag("kTriangular", kind_ == ir::EliminationKind::Triangular);
    writer.number("kSharedBytes", grid.shared_bytes);
    writer.extent("kMatrices", matrices_);
    writer.extent("kRows", rows_);
    writer.extent("kColumns", columns_);
    writer.line("#define kFirst ", writer.passed(first));
    writer.scratch(pass == Pass::Whole ? 0 : workspace);
    write_code(writer, "Prologue", context_.prologue(), 1);
    write_code(writer, "Body", context_.step.body, 1);
    return writer.finish("eliminate", "eliminate.cuh", grid);
  }

  const StepContext& context_;
  ir::EliminationKind kind_;
  std::int64_t rows_;
  std::int64_t columns_;
  std::int64_t matrices_;
  std::int64_t entry_bytes_;
  std::int64_t most_shared_bytes_;
};

}  // namespace

std::vector<Launch> elimination_kernels(const StepContext& context) {
  return EliminationWriter(context).write();
}

}  // namespace envoi::cuda
