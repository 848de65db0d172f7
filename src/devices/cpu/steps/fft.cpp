// Fourier transforms, by pocketfft.

// It keeps the twiddle factors of so many lengths, and leaves threads to our own pool.
#define POCKETFFT_CACHE_SIZE 16
#define POCKETFFT_NO_MULTITHREADING
#include <pocketfft_hdronly.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <complex>
#include <new>
#include <span>

#include "devices/cpu/step.h"
#include "devices/cpu/steps/grid.h"
#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {
namespace {

/// pocketfft transforms up to so many rows at once, as the lanes of a vector.
constexpr std::int64_t kRowsTogether = 4;
constexpr std::int64_t kTasksForEachThread = 4;

/// In bytes, and without the axis of the two parts of a complex number.
pocketfft::stride_t byte_strides(const ir::Dims& strides, std::size_t rank, DType dtype) {
  pocketfft::stride_t result;
  for (const std::int64_t stride : std::span(strides).first(rank)) {
    result.push_back(stride * static_cast<std::int64_t>(dtype_size(dtype)));
  }
  return result;
}

/// A task is a stretch of the longest axis that is not transformed.
template <class T>
class FftStep : public Step {
 public:
  FftStep(const bound::Step& step, Planner& planner)
      : op_(anchor_of<ir::Fft>(step)), input_(step.operands[0]), target_(step.target()) {
    planner.use(input_.buffer);
    const std::size_t rank = input_.dims.size() - (op_.takes_pairs() ? 1 : 0);
    const std::size_t batch_axes = rank - op_.lengths.size();
    const std::span batch = std::span(input_.dims).first(batch_axes);
    signal_.assign(batch.begin(), batch.end());
    for (const ir::Size& length : op_.lengths) {
      axes_.push_back(signal_.size());
      signal_.push_back(length.value());
    }
    in_strides_ = byte_strides(input_.strides, rank, input_.dtype);
    out_strides_ = byte_strides(ir::row_major_strides(step.result.dims()), rank, input_.dtype);

    const auto points = static_cast<double>(ir::product(op_.lengths).value());
    const auto rows = static_cast<double>(ir::product(batch));
    threads_ = planner.threads_for(rows * points * std::log2(points + 1));
    split_axis_ = batch.empty() ? 0 : std::ranges::max_element(batch) - batch.begin();
    const auto length = static_cast<std::int64_t>(signal_[split_axis_]);
    const bool splits = !batch.empty() && threads_ > 1;
    const std::int64_t part =
        round_up(divide_up(length, threads_ * kTasksForEachThread), kRowsTogether);
    parts_ = Grid(length, 1, {.rows = splits ? part : length});
  }

  void run(Call& call) const override {
    const std::byte* in = call.buffer(input_.buffer) + input_.offset * sizeof(T);
    std::atomic<bool> lacks_memory = false;
    parallel(threads_, parts_.size(), [&](Tasks& tasks) {
      while (const auto task = tasks.next()) {
        try {
          transform(in, call.buffer(target_), parts_[*task]);
        } catch (const std::bad_alloc&) {
          lacks_memory = true;
        }
      }
    });
    if (lacks_memory) {
      throw std::bad_alloc();
    }
  }

  [[nodiscard]] std::string_view method() const override { return "pocketfft"; }

 private:
  void transform(const std::byte* in, std::byte* out, const Box& part) const {
    pocketfft::shape_t shape = signal_;
    shape[split_axis_] = part.rows;
    in += part.row * in_strides_[split_axis_];
    out += part.row * out_strides_[split_axis_];
    const auto* pairs_in = reinterpret_cast<const std::complex<T>*>(in);
    auto* pairs_out = reinterpret_cast<std::complex<T>*>(out);
    const bool forward = op_.is_forward();
    if (!op_.takes_pairs()) {
      pocketfft::r2c(shape, in_strides_, out_strides_, axes_, forward,
                     reinterpret_cast<const T*>(in), pairs_out, T{1});
    } else if (!op_.gives_pairs()) {
      pocketfft::c2r(shape, in_strides_, out_strides_, axes_, forward, pairs_in,
                     reinterpret_cast<T*>(out), T{1});
    } else {
      pocketfft::c2c(shape, in_strides_, out_strides_, axes_, forward, pairs_in, pairs_out, T{1});
    }
  }

  const ir::Fft& op_;
  const bound::View& input_;
  fusion::BufferId target_;
  pocketfft::shape_t signal_;
  pocketfft::shape_t axes_;
  pocketfft::stride_t in_strides_;
  pocketfft::stride_t out_strides_;
  std::size_t split_axis_;
  Grid parts_;
  int threads_;
};

}  // namespace

StepPtr plan_fft(const bound::Step& step, Planner& planner) {
  if (step.result.dtype == DType::Float32) {
    return std::make_unique<FftStep<float>>(step, planner);
  }
  return std::make_unique<FftStep<double>>(step, planner);
}

}  // namespace envoi::cpu
