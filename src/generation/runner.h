#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "generation/decoder.h"
#include "generation/sampler.h"

namespace envoi::generation {

/// A step that has been queued on the device.
struct Launched {
  Batch batch;
  /// Only if a request wants them.
  runtime::Array logits;
  std::optional<Choice> choice;
  std::unique_ptr<runtime::Fence> fence;
};

/// All that touches the device. One thread at a time may launch and collect.
class Runner {
 public:
  Runner(Program program, const GeneratorOptions& options);

  [[nodiscard]] const StepMethod& step() const { return step_; }
  [[nodiscard]] const std::string& device_name() const { return device_name_; }
  [[nodiscard]] const std::optional<std::string>& why_not_paged() const { return why_not_paged_; }
  [[nodiscard]] const Decoder& decoder() const { return *decoder_; }
  [[nodiscard]] const CacheLayout& layout() const { return layout_; }
  /// The part of the budget that it leaves to a draft model.
  [[nodiscard]] std::size_t draft_bytes() const { return draft_bytes_; }
  [[nodiscard]] std::string describe_last_run() const { return executor_.describe_call(); }

  /// At most one earlier step may be uncollected, and the batch's pending tokens are that one's.
  Launched launch(Batch batch);
  /// Waits for the step, and gives an output for each row.
  std::vector<Output> collect(const Launched& step);

 private:
  std::unique_ptr<Decoder> make_decoder(const GeneratorOptions& options);
  CacheLayout divide_budget(const GeneratorOptions& options);

  Program program_;
  StepMethod step_;
  std::string device_name_;
  runtime::Executor executor_;
  std::optional<std::string> why_not_paged_;
  std::unique_ptr<Decoder> decoder_;
  std::size_t draft_bytes_ = 0;
  CacheLayout layout_;
  Upload upload_;
  Sampler sampler_;
  runtime::Array chosen_;
};

}  // namespace envoi::generation
