#pragma once

#include <cstdint>
#include <memory>

#include "generation/page_pool.h"

namespace envoi::generation {

/// Where a span finds its recurrent state, and where it leaves the next.
struct SlotMove {
  PageId source = kNoPage;
  PageId target = kNoPage;
};

/// The slots that hold one sequence's recurrent state, which cannot be cut back as pages can. A
/// state that must stay is not copied: the next span leaves its own in another slot.
class StateSlots {
 public:
  /// The pool's pages are the slots. Without any, the model has no such state and this does
  /// nothing.
  explicit StateSlots(PagePool& pool) : pool_(pool) {}

  [[nodiscard]] bool exist() const { return pool_.layout().pages > 0; }
  [[nodiscard]] bool is_empty() const { return latest_.slot == kNoPage; }

  /// Whether there is a slot for `advance`.
  [[nodiscard]] bool can_advance(bool keeps) const;
  /// For a span that ends at `length`. With `keeps`, `rewind` can return to its start.
  SlotMove advance(std::int64_t length, bool keeps);
  /// Gives up the way back.
  void commit();
  /// Goes back to the latest state that has seen at most `length` tokens, and gives their number.
  std::int64_t rewind(std::int64_t length);

  /// Leaves the state with the prefix that it has seen, as a checkpoint.
  void publish(const std::shared_ptr<Prefix>& prefix);
  /// Takes a prefix's checkpoint. It must be empty.
  void adopt(const Prefix& prefix, std::int64_t length);

 private:
  struct State {
    PageId slot = kNoPage;
    std::int64_t length = 0;
    bool is_checkpoint = false;
  };

  [[nodiscard]] bool must_move(bool keeps) const;
  void release(State& state);

  PagePool& pool_;
  State latest_;
  State earlier_;
};

}  // namespace envoi::generation
