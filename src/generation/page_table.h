#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "generation/page_pool.h"
#include "generation/state_slots.h"

namespace envoi::generation {

/// For each group, a page for each page of positions, or kNoPage where the window has left it.
using Pages = std::vector<std::vector<PageId>>;

/// The pages and the recurrent state of one sequence. It must be cleared before it goes.
class PageTable {
 public:
  PageTable(PagePool& pool, PagePool& slots)
      : pool_(pool), pages_(pool.layout().windows.size()), states_(slots) {}

  /// How many of the sequence's tokens have run, or are queued to.
  [[nodiscard]] std::int64_t length() const { return length_; }
  [[nodiscard]] const Pages& pages() const { return pages_; }
  [[nodiscard]] std::int64_t held() const { return held_; }
  [[nodiscard]] const StateSlots& states() const { return states_; }

  /// How many more pages it takes to reach a length.
  [[nodiscard]] std::int64_t missing(std::int64_t length) const;
  /// They must be available, as must a slot. With `may_return`, it keeps the state that it has.
  SlotMove extend(std::int64_t length, bool may_return);

  /// Forgets the positions from `length` on. It forgets more where the next token would write to a
  /// page that others may share, or would see one that the window has left, or where it has no
  /// recurrent state for that length.
  void truncate(std::int64_t length);
  void clear() { truncate(0); }

  /// Frees the pages that the next token does not see, and any earlier state.
  void slide();

  /// Offers the whole pages of these tokens to other sequences, as far as they have run.
  void publish(std::span<const Token> tokens);
  /// Takes the longest prefix of `tokens` that is cached, if that is longer than what it has.
  void adopt(std::span<const Token> tokens);

  /// How far the next span may go, so that it ends where a checkpoint of the state would be of use.
  [[nodiscard]] std::int64_t next_checkpoint(std::int64_t prompt_length) const;
  /// Makes a checkpoint, if it is at such a place. No span of the next step may have been added.
  void publish_state(std::int64_t prompt_length);

 private:
  [[nodiscard]] std::int64_t page_size() const { return pool_.layout().page_size; }
  [[nodiscard]] std::int64_t count_pages(std::int64_t length) const;
  [[nodiscard]] std::int64_t first_seen_page(std::size_t group, std::int64_t position) const;
  void release(PageId& page);

  PagePool& pool_;
  Pages pages_;
  StateSlots states_;
  /// One for each page of positions that must no longer change.
  std::vector<std::shared_ptr<Prefix>> prefixes_;
  std::int64_t length_ = 0;
  std::int64_t held_ = 0;
  /// Where the prompt leaves those that came before it.
  std::int64_t fork_ = 0;
};

}  // namespace envoi::generation
