#include "devices/cpu/integer/panels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>

#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {

IntegerPanels::IntegerPanels(const bound::Step& step, const Patches& patches, bool is_depthwise,
                             const IntegerKernels& kernels, Planner& planner)
    : view_(step.operands[1]),
      is_depthwise_(is_depthwise),
      lanes_(kernels.lanes),
      zero_(step.route),
      taps_(std::ssize(patches.taps())),
      run_(patches.run()),
      words_(divide_up(run_, kDotBytes)),
      strides_{view_.strides[0], view_.strides[1]} {
  if (const auto* convolution = anchor_if<ir::Convolution>(step)) {
    groups_ = is_depthwise ? 1 : convolution->groups;
    strides_ = {1, taps_ * run_};
  }
  group_columns_ = step.body.columns / groups_;
  group_channels_ = step.operands[0].dims.back() / groups_;
  width_ = std::min(round_up(group_columns_, lanes_), kernels.tile_vectors * lanes_);
  panels_in_group_ = divide_up(group_columns_, width_);

  const std::int64_t bytes = count() * panel_bytes();
  threads_ = planner.threads_for(static_cast<double>(bytes) / 2);
  const ir::WeightPtr& weight = planner.weight(view_.buffer);
  if (!weight || ir::product(view_.dims) > weight->type.count()) {
    planner.use(view_.buffer);
    scratch_ = planner.shared.reserve(bytes);
    return;
  }
  const ir::Dims details = {view_.offset, strides_.row, strides_.column,     taps_,
                            run_,         groups_,      group_columns_,      width_,
                            lanes_,       zero_,        is_depthwise ? 1 : 0};
  const auto fill = [&](std::byte* to, const std::byte* stored) { pack(to, stored); };
  packed_ = planner.weights.derived(weight, WeightForms::Form::IntegerPanels, details, bytes, fill);
}

IntegerPanels::Panel IntegerPanels::operator[](std::int64_t number) const {
  const std::int64_t group = number / panels_in_group_;
  const std::int64_t first = number % panels_in_group_ * width_;
  const std::int64_t columns = std::min(width_, group_columns_ - first);
  return {group * group_columns_ + first, columns, divide_up(columns, lanes_),
          is_depthwise_ ? first : group * group_channels_};
}

const std::byte* IntegerPanels::prepare(const Call& call) const {
  if (packed_ != nullptr) {
    return packed_;
  }
  pack(call.shared(scratch_), call.buffer(view_.buffer));
  return call.shared(scratch_);
}

void IntegerPanels::pack(std::byte* to, const std::byte* stored) const {
  const auto* weights = reinterpret_cast<const std::int8_t*>(stored) + view_.offset;
  parallel(threads_, count(), [&](Tasks& tasks) {
    while (const auto task = tasks.next()) {
      const Panel panel = (*this)[*task];
      auto* words = reinterpret_cast<std::int32_t*>(to + *task * panel_bytes());
      std::memset(words, 0, panel_bytes());
      for (std::int64_t column = 0; column < panel.columns; ++column) {
        pack_column(words + column, panel.vectors * lanes_,
                    weights + (panel.column + column) * strides_.column);
      }
    }
  });
}

void IntegerPanels::pack_column(std::int32_t* to, std::int64_t stride,
                                const std::int8_t* weights) const {
  const std::int64_t run = run_;
  const std::int64_t gap = strides_.row;
  std::int64_t total = 0;
  for (std::int64_t tap = 0; tap < taps_; ++tap, weights += run * gap) {
    std::int32_t* words = to + (1 + tap * words_) * stride;
    for (std::int64_t first = 0; first < run; first += kDotBytes, words += stride) {
      std::array<std::int8_t, kDotBytes> bytes{};
      if (gap == 1 && first + kDotBytes <= run) {
        std::memcpy(bytes.data(), weights + first, kDotBytes);
      } else {
        for (std::int64_t i = 0; i < std::min(kDotBytes, run - first); ++i) {
          bytes[i] = weights[(first + i) * gap];
        }
      }
      const int sum = std::accumulate(bytes.begin(), bytes.end(), 0);
      *words = is_depthwise_ ? sum : std::bit_cast<std::int32_t>(bytes);
      total += sum;
    }
  }
  *to = static_cast<std::int32_t>(-zero_ * total);
}

}  // namespace envoi::cpu
