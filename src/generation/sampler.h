#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "generation/batch.h"
#include "generation/sampler_graph.h"
#include "generation/upload.h"

namespace envoi::generation {

/// What the device is choosing for a step.
struct Choice {
  SamplerFeatures features;
  runtime::Array tokens;
  /// The host can read it once the step is done.
  runtime::Array report;

  /// One for each row, without its logits.
  [[nodiscard]] std::vector<Output> read(const Batch& batch) const;
};

/// Runs the sampler's graph with the settings of a batch's rows.
class Sampler {
 public:
  Sampler(runtime::Executor& executor, std::int64_t vocabulary)
      : executor_(executor), vocabulary_(vocabulary) {}

  /// Adds what `run` will need. The batch has rows.
  void describe(const Batch& batch, Upload& upload);
  Choice run(const runtime::Array& logits, const Upload& upload);

 private:
  void describe_settings(const Batch& batch, Upload& upload);
  void describe_history(const Batch& batch, Upload& upload);
  void describe_biases(const Batch& batch, Upload& upload);
  void describe_masks(const Batch& batch, Upload& upload);

  runtime::Executor& executor_;
  std::int64_t vocabulary_;
  /// By their features, and whether they are for one row.
  std::map<std::pair<SamplerFeatures, bool>, runtime::Stage> stages_;
  MappedRing reports_;
  /// Of the step that was described last.
  SamplerFeatures features_;
  ir::Bindings sizes_;
  std::vector<Upload::Handle> handles_;
};

}  // namespace envoi::generation
