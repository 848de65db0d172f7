#include <numeric>

#include "generation/decoder.h"
#include "runtime/routine.h"
#include "runtime/state.h"

namespace envoi::generation {
namespace {

using runtime::Array;

constexpr std::int64_t kChunk = 256;

class DenseDecoder final : public Decoder {
 public:
  DenseDecoder(const StepMethod& step, runtime::Executor& executor)
      : step_(step),
        method_(step.method),
        device_(executor.device()),
        routine_(method_.graph, executor, runtime::state_donations(method_), method_.input_names) {}

  [[nodiscard]] CacheLayout layout() const override {
    return {.page_size = step_.cache_length, .shares_prefixes = false};
  }

  [[nodiscard]] std::size_t page_bytes() const override {
    std::size_t bytes = 1;
    for (const std::uint32_t state : method_.states) {
      bytes += step_.program.states[state].initial->type.bytes();
    }
    return bytes;
  }

  [[nodiscard]] std::size_t allocated_bytes() const override {
    return pages_.size() * page_bytes();
  }

  [[nodiscard]] std::int64_t usual_step_tokens() const override { return kChunk; }

  void reserve(std::int64_t wanted, std::int64_t /*most*/) override {
    pages_.resize(std::max(std::ssize(pages_), wanted));
  }

  void describe(const Batch& batch, Upload& upload) override {
    handles_.clear();
    for (const Span& span : batch.spans) {
      std::vector<std::int64_t> positions(span.tokens.size());
      std::iota(positions.begin(), positions.end(), span.first_position);
      const ir::Dims dims = {1, std::ssize(positions)};
      handles_.push_back(upload.add_tokens(span.tokens, dims));
      handles_.push_back(upload.add(DType::Int64, positions, dims));
    }
  }

  Array run(const Batch& batch, const Upload& upload) override {
    std::vector<Array> rows;
    auto handle = handles_.begin();
    for (const Span& span : batch.spans) {
      Array logits = run_span(span, {upload[handle[0]], upload[handle[1]]});
      if (span.rows > 0) {
        rows.push_back(std::move(logits));
      }
      handle += 2;
    }
    if (rows.size() <= 1) {
      return rows.empty() ? Array() : rows[0];
    }
    const std::size_t bytes = rows[0].buffer->bytes();
    Array all{DType::Float32,
              {{std::ssize(rows), step_.vocabulary}},
              device_.allocate(rows.size() * bytes, nullptr)};
    for (std::size_t row = 0; row < rows.size(); ++row) {
      device_.copy(*part_of(*all.buffer, row * bytes, bytes), *rows[row].buffer, nullptr);
    }
    return all;
  }

 private:
  /// The further inputs come with a sequence's first tokens, and as empty batches after that.
  void add_further_inputs(const Span& span, std::vector<Array>& inputs) const {
    for (Tensor tensor : span.sequence->inputs) {
      if (span.first_position > 0) {
        tensor.shape[0] = 0;
      }
      inputs.push_back(runtime::borrow(tensor));
    }
  }

  Array run_span(const Span& span, std::vector<Array> inputs) {
    std::vector<Array>& states = pages_[span.pages[0][0]];
    if (span.first_position == 0) {
      states.clear();
      for (const std::uint32_t state : method_.states) {
        const ir::Weight& initial = *step_.program.states[state].initial;
        states.push_back(runtime::allocate_state(initial, device_));
        runtime::initialize_state(states.back(), initial, device_);
      }
    }
    add_further_inputs(span, inputs);
    inputs.insert(inputs.end(), states.begin(), states.end());
    std::vector<Array> outputs = routine_.run(inputs, runtime::Scope(method_.symbols), nullptr);
    for (const runtime::Donation& donation : runtime::state_donations(method_)) {
      states[donation.input - method_.input_names.size()] = outputs[donation.output];
    }
    prepare(std::move(inputs));
    return outputs[step_.logits_output];
  }

  /// Decoding has kernels of its own, and no reply should stop to wait for them.
  void prepare(std::vector<Array> inputs) {
    if (std::exchange(is_prepared_, true)) {
      return;
    }
    for (std::size_t input = 0; input < method_.input_names.size(); ++input) {
      inputs[input].layout.dims[input < 2 ? 1 : 0] = input < 2 ? 1 : 0;
    }
    routine_.prepare(inputs, runtime::Scope(method_.symbols));
  }

  const StepMethod& step_;
  const ir::Method& method_;
  runtime::Device& device_;
  runtime::Routine routine_;
  bool is_prepared_ = false;
  std::vector<std::vector<Array>> pages_;
  /// The tokens and the positions of each span of the step that was described last.
  std::vector<Upload::Handle> handles_;
};

}  // namespace

std::unique_ptr<Decoder> make_dense_decoder(const StepMethod& step, runtime::Executor& executor) {
  return std::make_unique<DenseDecoder>(step, executor);
}

}  // namespace envoi::generation
