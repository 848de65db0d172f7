#pragma once

#include <cstdint>
#include <exception>
#include <list>
#include <span>
#include <vector>

#include "envoi/error.h"
#include "generation/batch.h"

namespace envoi::generation {

#pragma GCC visibility push(default)
class NotFinite : public Error {
 public:
  NotFinite() : Error("the model's logits are not finite; float16 may be too narrow for it") {}
};
#pragma GCC visibility pop

struct StepLimits {
  std::int64_t sequences = 1;
  std::int64_t tokens = 1;
};

/// Decides what each step runs, first come first served. It knows no device.
///
/// A reply is admitted once its prompt fits. When pages run out, those of idle sequences go first,
/// and then those of the youngest replies, which are computed again later.
class Scheduler {
 public:
  Scheduler(CacheLayout layout, StepLimits limits, std::int64_t cache_length);

  /// The most tokens of a sequence that can run.
  [[nodiscard]] std::int64_t max_length() const { return max_length_; }
  [[nodiscard]] const PagePool& pool() const { return pool_; }
  [[nodiscard]] const PagePool& slots() const { return slots_; }
  /// Without the bytes.
  [[nodiscard]] const GeneratorStats& stats() const { return stats_; }
  /// The replies under way, the oldest first.
  [[nodiscard]] const std::vector<SequencePtr>& queue() const { return queue_; }

  SequencePtr open(std::vector<Tensor> inputs = {});
  void close(const SequencePtr& sequence);

  /// The prompt has from 1 to `max_length()` tokens.
  void start(const SequencePtr& sequence, std::span<const Token> prompt,
             std::shared_ptr<const Request> request);
  void cancel(SequenceState& sequence);

  /// At most one earlier batch may be unsettled, and none if a sequence has guesses.
  Batch schedule();
  /// Takes the output of each of the batch's rows.
  void settle(const Batch& batch, std::vector<Output> outputs);

  /// Ends every reply with the error, and trusts no page any more.
  void fail(const std::exception_ptr& error);

 private:
  bool admit(SequenceState& sequence);
  [[nodiscard]] bool has_room(const SequenceState& sequence, std::int64_t count) const;
  bool evict_idle(const SequenceState& needy);
  bool preempt_younger(const SequenceState& needy);
  std::int64_t make_room(SequenceState& sequence, std::int64_t count);
  void add_span(const SequencePtr& owner, std::int64_t count, Batch& batch);
  void settle_not_finite(SequenceState& sequence, Output output);
  void settle_span(const Span& span, std::span<Output> outputs);
  void finish(SequenceState& sequence, StopReason reason);

  PagePool pool_;
  /// Its pages are the slots of recurrent states.
  PagePool slots_;
  StepLimits limits_;
  std::int64_t max_length_;
  /// The least recently started first.
  std::list<SequencePtr> sequences_;
  std::vector<SequencePtr> queue_;
  GeneratorStats stats_;
};

}  // namespace envoi::generation
