#pragma once

#include <cstddef>
#include <memory>

#include "generation/batch.h"
#include "generation/token_graph.h"
#include "generation/upload.h"

namespace envoi::generation {

/// A model and its cache on a device. It runs a batch, and gives the logits of its rows.
class Decoder {
 public:
  virtual ~Decoder() = default;

  /// Without the numbers of pages.
  [[nodiscard]] virtual CacheLayout layout() const = 0;
  [[nodiscard]] virtual std::size_t page_bytes() const = 0;
  /// Of a sequence's recurrent states. 0 if it has none.
  [[nodiscard]] virtual std::size_t slot_bytes() const = 0;
  [[nodiscard]] virtual std::size_t allocated_bytes() const = 0;
  /// How many tokens make a step that uses the device well.
  [[nodiscard]] virtual std::int64_t usual_step_tokens() const = 0;

  /// Makes sure that the batch's pages and slots exist. There will never be more than `most` has.
  virtual void reserve(const Batch& batch, const CacheLayout& most) = 0;

  /// Adds what `run` will need.
  virtual void describe(const Batch& batch, Upload& upload) = 0;
  /// Float32 [rows, vocabulary]. It is of no use if the batch has no rows.
  virtual runtime::Array run(const Batch& batch, const Upload& upload) = 0;
};

/// Throws NotPageable.
std::unique_ptr<Decoder> make_paged_decoder(const StepMethod& step,
                                            std::optional<DType> cache_dtype,
                                            runtime::Executor& executor);

/// Runs the method as it is stored, on one span at a time. A page is a whole set of its states.
std::unique_ptr<Decoder> make_dense_decoder(const StepMethod& step, runtime::Executor& executor);

}  // namespace envoi::generation
