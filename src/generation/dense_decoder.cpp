#include <algorithm>
#include <numeric>
#include <optional>

#include "generation/decoder.h"
#include "generation/embeddings.h"
#include "runtime/routine.h"
#include "runtime/state.h"

namespace envoi::generation {
namespace {

using runtime::Array;

constexpr std::int64_t kChunk = 256;

/// The value of each of the program's states.
using States = std::vector<Array>;

struct LoadedMethod {
  LoadedMethod(const ir::Method& source, runtime::Executor& executor)
      : method(source),
        routine(source.graph, executor, runtime::state_donations(source), source.input_names) {}

  [[nodiscard]] std::vector<Array> with_states(std::vector<Array> inputs,
                                               const States& states) const {
    for (const std::uint32_t state : method.states) {
      inputs.push_back(states[state]);
    }
    return inputs;
  }

  std::vector<Array> run(std::vector<Array> inputs, States& states) const {
    std::vector<Array> outputs = routine.run(with_states(std::move(inputs), states),
                                             runtime::Scope(method.symbols), nullptr);
    for (const runtime::Donation& donation : runtime::state_donations(method)) {
      states[method.states[donation.input - method.input_names.size()]] = outputs[donation.output];
    }
    return outputs;
  }

  const ir::Method& method;
  runtime::Routine routine;
};

/// Otherwise a state is recurrent, and holds nothing of what it was.
bool writes_only_by_position(const ir::Method& method) {
  const auto is_scattered = [&](const runtime::Donation& donation) {
    const ir::Node& next = method.graph[method.graph.outputs()[donation.output]];
    return next.is<ir::Scatter, ir::Input>();
  };
  return std::ranges::all_of(runtime::state_donations(method), is_scattered);
}

class DenseDecoder final : public Decoder {
 public:
  DenseDecoder(const StepMethod& step, runtime::Executor& executor)
      : step_(step),
        device_(executor.device()),
        decode_(step.decode != nullptr ? *step.decode : step.method, executor) {
    if (step.encode != nullptr) {
      encode_.emplace(*step.encode, executor);
    }
  }

  [[nodiscard]] CacheLayout layout() const override {
    return {.page_size = step_.cache_length,
            .shares_prefixes = false,
            .can_rewind = writes_only_by_position(decode_.method)};
  }

  [[nodiscard]] std::size_t slot_bytes() const override { return 0; }

  [[nodiscard]] std::size_t page_bytes() const override {
    std::size_t bytes = 1;
    for (const ir::State& state : step_.program.states) {
      bytes += state.initial->type.bytes();
    }
    return bytes;
  }

  [[nodiscard]] std::size_t allocated_bytes() const override {
    return pages_.size() * page_bytes();
  }

  [[nodiscard]] std::int64_t usual_step_tokens() const override { return kChunk; }

  void reserve(const Batch& batch, const CacheLayout& /*most*/) override {
    pages_.resize(std::max<std::int64_t>(std::ssize(pages_), batch.high_water));
  }

  void describe(const Batch& batch, Upload& upload) override {
    handles_.clear();
    for (const Span& span : batch.spans) {
      std::vector<std::int64_t> positions(span.tokens.size());
      std::iota(positions.begin(), positions.end(), span.first_position);
      const ir::Dims dims = {1, std::ssize(positions)};
      handles_.push_back(upload.add_tokens(span.tokens, dims));
      handles_.push_back(upload.add(DType::Int64, positions, dims));
      if (const std::int64_t width = step_.embedding_width; width > 0) {
        const std::vector<float> embeddings = embeddings_of({&span, 1}, width);
        handles_.push_back(upload.add(DType::Float32, embeddings, {1, dims[1], width}));
      }
    }
  }

  Array run(const Batch& batch, const Upload& upload) override {
    std::vector<Array> rows;
    auto handle = handles_.begin();
    for (const Span& span : batch.spans) {
      std::vector<Array> inputs(inputs_by_token());
      std::ranges::generate(inputs, [&] { return upload[*handle++]; });
      Array logits = run_span(span, std::move(inputs));
      if (span.rows > 0) {
        rows.push_back(std::move(logits));
      }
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
  [[nodiscard]] std::size_t inputs_by_token() const { return step_.embedding_width > 0 ? 3 : 2; }

  /// The further inputs come with a sequence's first tokens, and as empty batches after that.
  static void add_further_inputs(const Span& span, std::vector<Array>& inputs) {
    for (Tensor tensor : span.sequence->inputs) {
      if (span.first_position > 0) {
        tensor.shape[0] = 0;
      }
      inputs.push_back(runtime::borrow(tensor));
    }
  }

  Array run_span(const Span& span, std::vector<Array> inputs) {
    States& states = pages_[span.pages[0][0]];
    if (span.first_position == 0) {
      states.clear();
      for (const ir::State& state : step_.program.states) {
        states.push_back(runtime::allocate_state(*state.initial, device_));
        runtime::initialize_state(states.back(), *state.initial, device_);
      }
    }
    if (!encode_) {
      add_further_inputs(span, inputs);
    } else if (span.first_position == 0) {
      std::vector<Array> further;
      add_further_inputs(span, further);
      encode_->run(std::move(further), states);
    }
    Array logits = decode_.run(inputs, states)[first_result(decode_.method)];
    prepare(std::move(inputs), states);
    return logits;
  }

  /// Decoding has kernels of its own, and no reply should stop to wait for them.
  void prepare(std::vector<Array> inputs, const States& states) {
    if (std::exchange(is_prepared_, true)) {
      return;
    }
    for (std::size_t input = 0; input < inputs.size(); ++input) {
      // One token, and an empty batch of any further input.
      const int axis = input < inputs_by_token() ? 1 : 0;
      inputs[input].layout.dims[axis] = axis;
    }
    decode_.routine.prepare(decode_.with_states(std::move(inputs), states),
                            runtime::Scope(decode_.method.symbols));
  }

  const StepMethod& step_;
  runtime::Device& device_;
  /// Without it, `decode_` is the whole step.
  std::optional<LoadedMethod> encode_;
  LoadedMethod decode_;
  bool is_prepared_ = false;
  std::vector<States> pages_;
  /// The inputs by token of each span of the step that was described last.
  std::vector<Upload::Handle> handles_;
};

}  // namespace

std::unique_ptr<Decoder> make_dense_decoder(const StepMethod& step, runtime::Executor& executor) {
  return std::make_unique<DenseDecoder>(step, executor);
}

}  // namespace envoi::generation
