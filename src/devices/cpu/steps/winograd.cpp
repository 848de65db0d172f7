// A 3x3 convolution by Winograd's F(4x4, 3x3), with a quarter of the multiplications. Where the
// guard finds that too inexact for a tile and a filter, their 16 results are summed directly.

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "devices/cpu/halves.h"
#include "devices/cpu/step.h"
#include "devices/cpu/steps/epilogue.h"
#include "devices/cpu/steps/float_view.h"
#include "devices/cpu/steps/grid.h"
#include "devices/cpu/steps/panels.h"
#include "devices/cpu/steps/windows.h"
#include "devices/cpu/steps/winograd_guard.h"
#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {
namespace {

constexpr std::int64_t kIn = WinogradTile::kInputs;
constexpr std::int64_t kOut = WinogradTile::kOutputs;
constexpr std::int64_t kPoints = kIn * kIn;
/// A cache line between a tile's points keeps them out of each other's cache sets.
constexpr std::int64_t kGap = 16;
// The size of a task.
constexpr std::int64_t kFewestTiles = 24;
constexpr std::int64_t kMostTiles = 30;
constexpr std::int64_t kUsualOutputs = 32;

/// A filter of three taps at each of the six points, over that point's divisor.
std::array<double, kIn> transform_taps(double g0, double g1, double g2) {
  constexpr double kA = WinogradTile::kNear;
  constexpr double kB = WinogradTile::kFar;
  constexpr double kNearScale = 1 / (2 * kA * kA * (kA * kA - kB * kB));
  constexpr double kFarScale = 1 / (2 * kB * kB * (kB * kB - kA * kA));
  const double near = g0 + kA * kA * g2;
  const double far = g0 + kB * kB * g2;
  return {g0 * (1 / (kA * kA * kB * kB)), (near + kA * g1) * kNearScale,
          (near - kA * g1) * kNearScale,  (far + kB * g1) * kFarScale,
          (far - kB * g1) * kFarScale,    g2};
}

/// From [9, count] to [36, count].
void transform_filters(float* to, const float* filters, std::int64_t count) {
  constexpr std::int64_t kChunk = 64;
  for (std::int64_t first = 0; first < count; first += kChunk) {
    // The 36 planes share their cache sets, so they are written a few lines at a time.
    std::array<std::array<float, kChunk>, kPoints> points;
    const std::int64_t size = std::min(kChunk, count - first);
    for (std::int64_t i = 0; i < size; ++i) {
      const float* taps = filters + first + i;
      std::array<std::array<double, kIn>, 3> across;
      for (std::int64_t y = 0; y < 3; ++y, taps += 3 * count) {
        across[y] = transform_taps(taps[0], taps[count], taps[2 * count]);
      }
      for (std::int64_t x = 0; x < kIn; ++x) {
        const auto down = transform_taps(across[0][x], across[1][x], across[2][x]);
        for (std::int64_t y = 0; y < kIn; ++y) {
          points[x * kIn + y][i] = static_cast<float>(down[y]);
        }
      }
    }
    for (std::int64_t point = 0; point < kPoints; ++point) {
      std::copy_n(points[point].begin(), size, to + point * count + first);
    }
  }
}

/// A task is a block of tiles and of output channels, and takes one product for each point.
class WinogradStep : public Step {
 public:
  WinogradStep(const bound::Step& step, Planner& planner)
      : kernels_(planner.kernels),
        windows_(step),
        image_pitch_(step.operands[0].strides[0]),
        channels_(step.operands[0].dims.back()),
        down_(divide_up(windows_.axes()[0].outputs, kOut)),
        across_(divide_up(windows_.last().outputs, kOut)),
        zeros_(channels_),
        input_(step.operands[0], planner),
        stored_filters_(step.operands[1], planner),
        epilogue_(step.body, Epilogue::Support::Addend, planner),
        guard_(winograd_guard(step.operands[1], planner).panels) {
    const std::int64_t tiles = step.operands[0].dims[0] * down_ * across_;
    const std::int64_t outputs = step.body.columns;
    threads_ = planner.threads_for(static_cast<double>(tiles * channels_ * outputs * 2));
    const std::int64_t owners = std::clamp<std::int64_t>(tiles / kFewestTiles, 1, threads_);
    blocks_ = Grid(tiles, outputs,
                   {.rows = even_part(divide_up(tiles, owners), kMostTiles),
                    .columns = even_part(outputs, kUsualOutputs, kernels_.tile_width)});
    const Box& block = blocks_.block();
    const auto room_for = [&](std::int64_t channels) {
      return planner.each_thread.reserve(block.rows * tile_stride(channels) * sizeof(float));
    };
    spread_ = room_for(channels_);
    products_ = room_for(block.columns);
    direct_ = planner.each_thread.reserve(kOut * kOut * block.columns * sizeof(float));
    line_elements_ = block.rows * kOut * block.columns;
    epilogue_.reserve(kOut * line_elements_, planner);
    plan_filters(step.operands[1], planner);
  }

  void run(Call& call) const override {
    const float* input = input_.prepare(call);
    const float* stored_filters = stored_filters_.prepare(call);
    parallel(threads_, blocks_.size(), [&](Tasks& tasks) {
      Worker worker{.input = input,
                    .stored_filters = stored_filters,
                    .spread = call.scratch<float>(tasks.thread(), spread_),
                    .products = call.scratch<float>(tasks.thread(), products_),
                    .direct = call.scratch<float>(tasks.thread(), direct_),
                    .writer = {epilogue_, call, tasks.thread()}};
      std::int64_t spread_row = -1;
      while (const auto task = tasks.next()) {
        const Box block = blocks_[*task];
        if (std::exchange(spread_row, block.row) != block.row) {
          read_tiles(input, block, worker.spread);
        }
        if (find_margins(worker.spread, block, worker.products)) {
          const std::int64_t next_column = blocks_[(*task + 1) % blocks_.size()].column;
          multiply(worker.spread, block, next_column, worker.products);
        }
        write_tiles(worker, block);
      }
    });
  }

  [[nodiscard]] std::string_view method() const override { return "winograd"; }

 private:
  struct Worker {
    const float* input;
    const float* stored_filters;
    /// For each tile of a block, its transformed input and then its energies.
    float* spread;
    /// For each tile, its products and then its margins.
    float* products;
    float* direct;
    Epilogue::Writer writer;
  };

  /// Where the guard's numbers start, after a tile's points.
  static std::int64_t guard_offset(std::int64_t channels) { return kPoints * (channels + kGap); }

  static std::int64_t tile_stride(std::int64_t channels) {
    return guard_offset(channels) + 2 * channels + kGap;
  }

  /// The transformed filters are [panels, points, channels, panel width].
  void plan_filters(const bound::View& view, Planner& planner) {
    const std::int64_t width = kernels_.panel_width;
    const std::int64_t outputs = view.dims[0];
    const std::int64_t panels = divide_up(outputs, width);
    const std::int64_t depth = 9 * channels_;
    const auto fill = [&](std::byte* to, const std::byte* stored) {
      std::vector<float> spare(2 * depth * width * threads_);
      parallel(threads_, panels, [&](Tasks& tasks) {
        float* filters = &spare[2 * depth * width * tasks.thread()];
        while (const auto panel = tasks.next()) {
          const std::int64_t start = view.offset + *panel * width * depth;
          const Matrix matrix{stored + start * dtype_size(view.dtype),
                              view.dtype,
                              {1, depth},
                              depth,
                              std::min(width, outputs - *panel * width)};
          pack_float_panels(kernels_, filters, matrix, filters + depth * width);
          transform_filters(reinterpret_cast<float*>(to) + *panel * kPoints * channels_ * width,
                            filters, channels_ * width);
        }
      });
    };
    filters_ = reinterpret_cast<const float*>(planner.weights.derived(
        planner.weight(view.buffer), WeightForms::Form::Winograd, {view.offset, outputs, channels_},
        panels * kPoints * channels_ * width * sizeof(float), fill));
  }

  [[nodiscard]] WinogradPatch patch_of(const float* input, std::int64_t tile) const {
    const Windows::Axis& vertical = windows_.axes()[0];
    const Windows::Axis& horizontal = windows_.last();
    const float* image = input + tile / across_ / down_ * image_pitch_;
    const std::int64_t top = tile / across_ % down_ * kOut;
    const std::int64_t left = tile % across_ * kOut;
    WinogradPatch patch;
    patch.channels = channels_;
    patch.rows = std::min(kOut, vertical.outputs - top);
    patch.columns = std::min(kOut, horizontal.outputs - left);
    for (std::int64_t i = 0; i < kIn; ++i) {
      const std::int64_t y = vertical.position(top, i);
      for (std::int64_t j = 0; j < kIn; ++j) {
        const std::int64_t x = horizontal.position(left, j);
        patch.pixels[i * kIn + j] =
            y >= 0 && x >= 0 ? image + y * vertical.pitch + x * horizontal.pitch : zeros_.data();
      }
    }
    return patch;
  }

  void read_tiles(const float* input, const Box& block, float* spread) const {
    for (std::int64_t tile = block.row; tile < block.row + block.rows; ++tile) {
      const WinogradPatch patch = patch_of(input, tile);
      kernels_.winograd_input({spread, channels_ + kGap, channels_}, patch);
      kernels_.winograd_energies(patch, spread + guard_offset(channels_));
      spread += tile_stride(channels_);
    }
  }

  /// Tells whether any filter has a margin on any tile of the block.
  bool find_margins(const float* spread, const Box& block, float* products) const {
    const std::int64_t plane = channels_ * kernels_.panel_width;
    float* margins = products + guard_offset(block.columns);
    kernels_.multiply({
        .rows = block.rows,
        .columns = block.columns,
        .depth = 2 * channels_,
        .left = spread + guard_offset(channels_),
        .left_stride = tile_stride(channels_),
        .right = guard_ + block.column * 2 * channels_,
        .panel_stride = 2 * plane,
        .upcoming = filters_ + block.column * kPoints * channels_,
        .upcoming_panel_stride = kPoints * plane,
        .out = {margins, tile_stride(block.columns)},
    });
    for (std::int64_t row = 0; row < block.rows; ++row, margins += tile_stride(block.columns)) {
      if (std::any_of(margins, margins + block.columns, WinogradFallback::has_margin)) {
        return true;
      }
    }
    return false;
  }

  void multiply(const float* spread, const Box& block, std::int64_t next_column,
                float* products) const {
    const std::int64_t plane = channels_ * kernels_.panel_width;
    const float* filters = filters_ + block.column * kPoints * channels_;
    for (std::int64_t point = 0; point < kPoints; ++point) {
      kernels_.multiply({
          .rows = block.rows,
          .columns = block.columns,
          .depth = channels_,
          .left = spread + point * (channels_ + kGap),
          .left_stride = tile_stride(channels_),
          .right = filters + point * plane,
          .panel_stride = kPoints * plane,
          .upcoming = point + 1 < kPoints ? filters + (point + 1) * plane
                                          : guard_ + next_column * 2 * channels_,
          .upcoming_panel_stride = (point + 1 < kPoints ? kPoints : 2) * plane,
          .out = {products + point * (block.columns + kGap), tile_stride(block.columns)},
      });
    }
  }

  WinogradFallback sum_directly(const Worker& worker, std::int64_t tile, const Box& block,
                                const float* margins) const {
    if (std::all_of(margins, margins + block.columns, WinogradFallback::has_margin)) {
      return {margins, nullptr};
    }
    const WinogradPatch patch = patch_of(worker.input, tile);
    for (std::int64_t column = 0; column < block.columns; ++column) {
      if (!WinogradFallback::has_margin(margins[column])) {
        const float* filter = worker.stored_filters + (block.column + column) * 9 * channels_;
        kernels_.winograd_direct(patch, filter, worker.direct + column, block.columns);
      }
    }
    return {margins, worker.direct};
  }

  /// Goes through the runs of tiles that lie side by side.
  void write_tiles(Worker& worker, const Box& block) const {
    const std::int64_t height = windows_.axes()[0].outputs;
    const std::int64_t width = windows_.last().outputs;
    const std::int64_t end = block.row + block.rows;
    float* products = worker.products;
    for (std::int64_t tile = block.row; tile < end;) {
      const std::int64_t left = tile % across_ * kOut;
      const std::int64_t top = tile / across_ % down_ * kOut;
      const std::int64_t corner = (tile / across_ / down_ * height + top) * width + left;
      const std::int64_t pixels = std::min((end - tile) * kOut, width - left);
      const auto line = [&](std::int64_t y) {
        return Box{corner + y * width, block.column, pixels, block.columns};
      };
      std::array<Destination, kOut> all_lines;
      const std::span lines = std::span(all_lines).first(std::min(kOut, height - top));
      for (std::int64_t y = 0; y < std::ssize(lines); ++y) {
        lines[y] = worker.writer.open(line(y), y * line_elements_);
      }
      for (std::int64_t x = 0; x < pixels; x += kOut, ++tile) {
        const float* margins = products + guard_offset(block.columns);
        kernels_.winograd_output({products, block.columns + kGap, block.columns},
                                 sum_directly(worker, tile, block, margins), lines, x, pixels - x);
        products += tile_stride(block.columns);
      }
      for (std::int64_t y = 0; y < std::ssize(lines); ++y) {
        worker.writer.close(line(y), y * line_elements_);
      }
    }
  }

  const Kernels& kernels_;
  Windows windows_;
  std::int64_t image_pitch_;
  std::int64_t channels_;
  /// The tiles of an image.
  std::int64_t down_;
  std::int64_t across_;
  std::vector<float> zeros_;
  FloatView input_;
  FloatView stored_filters_;
  Epilogue epilogue_;
  const float* guard_;
  const float* filters_ = nullptr;
  Grid blocks_;
  std::size_t spread_;
  std::size_t products_;
  std::size_t direct_;
  std::int64_t line_elements_;
  int threads_;
};

}  // namespace

bool suits_winograd(const bound::Step& step, const Planner& planner) {
  const bound::View& input = step.operands[0];
  if (input.dims.size() != 4 || anchor_of<ir::Convolution>(step).groups != 1 ||
      !planner.weight(step.operands[1].buffer) || reads_bfloat16(step, planner.kernels)) {
    return false;
  }
  const Windows windows(step);
  std::int64_t tiles = input.dims[0];
  for (const Windows::Axis& axis : windows.axes()) {
    if (axis.taps != 3 || axis.stride != 1 || axis.dilation != 1 || axis.input_dilation != 1) {
      return false;
    }
    tiles *= divide_up(axis.outputs, kOut);
  }
  const auto fills_vectors = [](std::int64_t channels) { return channels % 16 == 0; };
  // The filters grow fourfold, so too few tiles would only wait for memory.
  return fills_vectors(input.dims[3]) && fills_vectors(step.body.columns) && tiles >= 9 &&
         tiles * kPoints * 2 <= step.body.rows * 9 &&
         winograd_guard(step.operands[1], planner).pays;
}

StepPtr plan_winograd(const bound::Step& step, Planner& planner) {
  return std::make_unique<WinogradStep>(step, planner);
}

}  // namespace envoi::cpu
