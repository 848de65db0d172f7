#include "devices/cpu/steps/quantized_panels.h"

#include <algorithm>
#include <cstring>

#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {
namespace {

// The positions of a QuantizedMatmul's operands.
constexpr std::size_t kCodes = 1;
constexpr std::size_t kScales = 2;
constexpr std::size_t kZeros = 3;

constexpr std::int64_t kWord = sizeof(std::uint32_t);

QuantizedFormat format_of(const bound::Step& step) {
  const bound::View& scales = step.operands[kScales];
  return {.bits = anchor_of<ir::QuantizedMatmul>(step).bits,
          .group = step.operands[0].dims.back() / scales.dims.back(),
          .scale_type = scales.dtype,
          .scale_bytes = static_cast<std::int64_t>(dtype_size(scales.dtype)),
          .has_zeros = step.operands.size() > kZeros};
}

}  // namespace

struct QuantizedPanels::Stored {
  const std::byte* codes;
  ir::Bytes scales;
  ir::Bytes zeros;
};

bool QuantizedPanels::can_pack(const ir::Graph& graph, const ir::Node& node) {
  return ir::group_size(graph, node) % QuantizedFormat::kDepthUnit == 0 &&
         ir::has_constant_weights(graph, node);
}

QuantizedPanels::QuantizedPanels(const bound::Step& step, Planner& planner)
    : kernels_(planner.kernels),
      format_(format_of(step)),
      groups_(step.operands[kScales].dims.back()),
      panel_bytes_(groups_ * format_.group_bytes() * kernels_.panel_width),
      panels_(divide_up(step.body.columns, kernels_.panel_width)) {
  const auto weight = [&](std::size_t position) {
    return planner.weight(step.operands[position].buffer);
  };
  const std::int64_t width = kernels_.panel_width;
  const std::int64_t columns = step.body.columns;
  const auto fill = [&](std::byte* to, const std::byte* codes) {
    const Stored stored{codes, weight(kScales)->read(),
                        format_.has_zeros ? weight(kZeros)->read() : nullptr};
    std::memset(to + (panels_ - 1) * panel_bytes_, 0, panel_bytes_);
    const int threads = planner.threads_for(0.5 * static_cast<double>(panels_ * panel_bytes_));
    parallel(threads, panels_, [&](Tasks& tasks) {
      while (const auto task = tasks.next()) {
        const std::int64_t end = std::min(columns, (*task + 1) * width);
        for (std::int64_t column = *task * width; column < end; ++column) {
          pack_column(stored, column, to + *task * panel_bytes_);
        }
      }
    });
  };
  // The same codes may be used with other scales.
  std::vector<ir::WeightPtr> others;
  for (std::size_t position = kScales; position < step.operands.size(); ++position) {
    others.push_back(weight(position));
  }
  packed_ = planner.weights.derived(weight(kCodes), WeightForms::Form::Quantized, {format_.bits},
                                    panels_ * panel_bytes_, fill, std::move(others));
}

void QuantizedPanels::pack_column(const Stored& stored, std::int64_t column,
                                  std::byte* panel) const {
  const std::int64_t width = kernels_.panel_width;
  const std::int64_t lane = column % width;
  const std::int64_t words = format_.group / format_.codes_in_word();
  const std::int64_t scale_bytes = format_.scale_bytes;
  for (std::int64_t group = column * groups_; group < (column + 1) * groups_; ++group) {
    std::memcpy(panel + lane * scale_bytes, stored.scales.get() + group * scale_bytes, scale_bytes);
    if (format_.has_zeros) {
      panel[width * scale_bytes + lane] = stored.zeros.get()[group];
    }
    panel += width * format_.header_bytes();
    for (std::int64_t word = group * words; word < (group + 1) * words; ++word) {
      std::memcpy(panel + lane * kWord, stored.codes + word * kWord, kWord);
      panel += width * kWord;
    }
  }
}

PackedRows QuantizedPanels::packed_rows() const {
  const std::int64_t code_bytes = format_.group_bytes() - format_.header_bytes();
  const auto position = [=, format = format_, width = kernels_.panel_width,
                         panel_bytes = panel_bytes_](const bound::Index& row,
                                                     const bound::Index& byte) {
    const bound::Index group = divide(row, width) * panel_bytes +
                               divide(byte, code_bytes) * (format.group_bytes() * width);
    const bound::Index word = divide(modulo(byte, code_bytes), kWord) * width + modulo(row, width);
    return group + format.header_bytes() * width + word * kWord + modulo(byte, kWord);
  };
  return {packed_, DType::UInt8, panels_ * panel_bytes_, groups_ * code_bytes, position};
}

void QuantizedPanels::reserve(const Box& largest, Planner& planner) {
  const std::int64_t count = largest.rows * round_up(largest.columns, kernels_.panel_width);
  floats_ = planner.each_thread.reserve(count * sizeof(float));
}

void QuantizedPanels::provide(Product& product, Call& call, int thread, std::int64_t /*number*/,
                              const Box& block) const {
  auto* floats = call.scratch<float>(thread, floats_);
  for (std::int64_t column = 0; column < block.columns; column += kernels_.panel_width) {
    kernels_.expand_panel(format_, panel(block.column + column), block.row, block.rows,
                          floats + column * block.rows);
  }
  product.right = floats;
  product.panel_stride = block.rows * kernels_.panel_width;
}

void QuantizedPanels::announce(Product& product, std::int64_t /*number*/, const Box& block) const {
  const std::int64_t depth = groups_ * format_.group;
  product.upcoming = panel(block.column) + panel_bytes_ * block.row / depth;
  product.upcoming_element_bytes = 1;
  product.upcoming_panel_stride = panel_bytes_;
}

}  // namespace envoi::cpu
