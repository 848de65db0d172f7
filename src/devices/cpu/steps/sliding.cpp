// Pooling and depthwise convolution.

#include "devices/cpu/step.h"
#include "devices/cpu/steps/epilogue.h"
#include "devices/cpu/steps/float_view.h"
#include "devices/cpu/steps/grid.h"
#include "devices/cpu/steps/windows.h"
#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {
namespace {

constexpr std::int64_t kBlockElements = 8192;

WindowKind kind_of(const bound::Step& step) {
  const auto* pool = anchor_if<ir::Pool>(step);
  if (pool == nullptr) {
    return WindowKind::Weighted;
  }
  return pool->kind == ir::Reduction::Sum ? WindowKind::Sum : WindowKind::Maximum;
}

/// With fewer channels than a vector has lanes, so many neighbouring pixels are taken as one.
std::int64_t count_merged_pixels(const Windows::Axis& axis, std::int64_t channels,
                                 const Kernels& kernels) {
  const bool are_neighbours = axis.stride == 1 && axis.pitch == channels;
  return are_neighbours && 2 * channels < kernels.panel_width ? kernels.panel_width : 1;
}

/// A task is a piece of one line.
class SlidingStep : public BandStep {
 public:
  SlidingStep(const bound::Step& step, Planner& planner)
      : kernels_(planner.kernels),
        kind_(kind_of(step)),
        channels_(step.body.columns),
        windows_(step),
        by_lines_(suits_depthwise_lines(step)),
        merged_(count_merged_pixels(windows_.last(), channels_, kernels_)),
        input_(step, planner),
        epilogue_(step.body,
                  kind_ == WindowKind::Weighted && merged_ == 1 ? Epilogue::Support::Bias
                                                                : Epilogue::Support::Clamp,
                  planner, input_.dtype() == DType::BFloat16) {
    const std::int64_t width = windows_.last().outputs;
    pieces_ = Grid(step.body.rows / width, width,
                   {.columns = even_part(width, std::max(kBlockElements / channels_, kBlock))});
    epilogue_.reserve(pieces_.block().columns * channels_, planner);
    lines_ = planner.each_thread.reserve(windows_.outer_taps() * sizeof(std::int64_t));
    taps_ = planner.each_thread.reserve(windows_.taps() * sizeof(Tap));
    const double cycles =
        0.1 * static_cast<double>(windows_.taps()) + epilogue_.cycles_per_element();
    threads_ = planner.threads_for(cycles * static_cast<double>(step.body.rows * channels_));
    if (kind_ == WindowKind::Weighted) {
      plan_weights(step.operands[1], planner);
    }
  }

  void run(Call& call) const override {
    const std::byte* input = input_.prepare(call);
    const float* weights = weights_;
    if (varying_weights_) {
      weights = call.shared<float>(transposed_);
      transpose(call.shared<float>(transposed_), varying_weights_->prepare(call));
    }
    parallel(threads_, pieces_.size(), [&](Tasks& tasks) {
      Epilogue::Writer writer(epilogue_, call, tasks.thread());
      while (const auto task = tasks.next()) {
        compute(call, tasks.thread(), writer, {input, weights}, pieces_[*task]);
      }
    });
  }

  void run_band(Call& call, int thread, Range rows) const override {
    Epilogue::Writer writer(epilogue_, call, thread);
    const Operands operands{input_.prepare(call), weights_};
    const std::int64_t width = windows_.last().outputs;
    while (rows.size() > 0) {
      const std::int64_t column = rows.begin % width;
      const std::int64_t pixels = std::min({rows.size(), width - column, pieces_.block().columns});
      compute(call, thread, writer, operands, {rows.begin / width, column, 1, pixels});
      rows.begin += pixels;
    }
  }

  [[nodiscard]] std::string_view method() const override {
    return input_.dtype() == DType::BFloat16 ? "sliding, bfloat16" : "sliding";
  }

 private:
  struct Operands {
    const std::byte* input;
    const float* weights;
  };

  void compute(Call& call, int thread, Epilogue::Writer& writer, const Operands& operands,
               const Box& piece) const {
    const Windows::Axis& axis = windows_.last();
    const Box block{piece.row * axis.outputs + piece.column, 0, piece.columns, channels_};
    auto* lines = call.scratch<std::int64_t>(thread, lines_);
    windows_.find_input_lines(piece.row, lines);
    auto* taps = call.scratch<Tap>(thread, taps_);
    if (by_lines_) {
      convolve_line(operands, writer.open(block), piece, lines, taps);
    } else {
      const WindowRun run{.kind = kind_,
                          .channels = channels_,
                          .input = reinterpret_cast<const float*>(operands.input),
                          .pixel_stride = axis.stride * axis.pitch,
                          .weights = operands.weights,
                          .out = writer.open(block)};
      slide(run, piece, lines, taps);
    }
    writer.close(block);
  }

  void convolve_line(const Operands& operands, const Destination& out, const Box& piece,
                     const std::int64_t* lines, Tap* starts) const {
    const Windows::Axis& axis = windows_.last();
    std::size_t count = 0;
    for (std::int64_t outer = 0; outer < windows_.outer_taps(); ++outer) {
      if (lines[outer] >= 0) {
        starts[count++] = {lines[outer], outer * axis.taps * channels_};
      }
    }
    kernels_.convolve_depthwise({.taps = axis.taps,
                                 .stride = axis.stride,
                                 .pixels = piece.columns,
                                 .channels = channels_,
                                 .input = operands.input,
                                 .input_type = input_.dtype(),
                                 .size = axis.size,
                                 .pitch = axis.pitch,
                                 .first = piece.column * axis.stride - axis.before,
                                 .weights = operands.weights,
                                 .starts = {starts, count},
                                 .out = out});
  }

  /// From [channels, taps] to [taps, merged pixels, channels].
  void transpose(float* to, const float* from) const {
    const std::int64_t taps = windows_.taps();
    for (std::int64_t pixel = 0; pixel < merged_; ++pixel) {
      kernels_.copy(sizeof(float))(to + pixel * channels_, {merged_ * channels_, 1}, from,
                                   {1, taps}, taps, channels_);
    }
  }

  void plan_weights(const bound::View& view, Planner& planner) {
    const std::int64_t count = windows_.taps() * channels_;
    const ir::WeightPtr& weight = planner.weight(view.buffer);
    if (!weight) {
      varying_weights_.emplace(view, planner);
      transposed_ = planner.shared.reserve(merged_ * count * sizeof(float));
      return;
    }
    const auto fill = [&](std::byte* to, const std::byte* stored) {
      std::vector<float> floats(count);
      widen(kernels_, floats.data(), stored + view.offset * dtype_size(view.dtype), view.dtype,
            count);
      transpose(reinterpret_cast<float*>(to), floats.data());
    };
    weights_ = reinterpret_cast<const float*>(planner.weights.derived(
        weight, WeightForms::Form::Depthwise, {view.offset, channels_, count, merged_},
        merged_ * count * sizeof(float), fill));
  }

  /// The pixels whose windows are whole go together, and those at the ends one by one.
  void slide(WindowRun run, const Box& piece, const std::int64_t* lines, Tap* taps) const {
    const Windows::Axis& axis = windows_.last();
    const std::int64_t end = piece.column + piece.columns;
    for (std::int64_t pixel = piece.column; pixel < end; pixel += run.pixels) {
      run.pixels = std::clamp<std::int64_t>(axis.whole_windows_from(pixel), 1, end - pixel);
      const bool merges = run.pixels >= merged_ && run.out.stride == channels_;
      run.pixels -= merges ? run.pixels % merged_ : 0;
      std::size_t count = 0;
      for (std::int64_t outer = 0; outer < windows_.outer_taps(); ++outer) {
        for (std::int64_t tap = 0; tap < axis.taps && lines[outer] >= 0; ++tap) {
          if (const std::int64_t position = axis.position(pixel, tap); position >= 0) {
            taps[count++] = {lines[outer] + position * axis.pitch,
                             (outer * axis.taps + tap) * merged_ * channels_};
          }
        }
      }
      run.taps = {taps, count};
      kernels_.slide(merges ? as_merged_pixels(run) : run);
      run.out.data += run.pixels * run.out.stride;
    }
  }

  [[nodiscard]] WindowRun as_merged_pixels(WindowRun run) const {
    run.pixels /= merged_;
    run.channels *= merged_;
    run.pixel_stride *= merged_;
    run.out.stride *= merged_;
    return run;
  }

  const Kernels& kernels_;
  WindowKind kind_;
  std::int64_t channels_;
  Windows windows_;
  bool by_lines_;
  std::int64_t merged_;
  StepInput input_;
  Epilogue epilogue_;
  const float* weights_ = nullptr;
  std::optional<FloatView> varying_weights_;
  std::size_t transposed_ = 0;
  Grid pieces_;
  std::size_t lines_;
  std::size_t taps_;
  int threads_;
};

}  // namespace

bool is_depthwise(const bound::Step& step) {
  const std::int64_t groups = anchor_of<ir::Convolution>(step).groups;
  return groups == step.operands[0].dims.back() && groups == step.body.columns;
}

bool suits_depthwise_lines(const bound::Step& step) {
  const Windows::Axis axis = Windows(step).last();
  return kind_of(step) == WindowKind::Weighted && axis.dilation == 1 && axis.input_dilation == 1 &&
         DepthwiseLine::suits(axis.taps, axis.stride, step.body.columns);
}

StepPtr plan_sliding(const bound::Step& step, Planner& planner) {
  return std::make_unique<SlidingStep>(step, planner);
}

}  // namespace envoi::cpu
