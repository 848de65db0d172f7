#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "generation/page_pool.h"

namespace envoi::generation {

/// For each group, a page for each page of positions, or kNoPage where the window has left it.
using Pages = std::vector<std::vector<PageId>>;

/// The pages of one sequence. It must be cleared before it goes.
class PageTable {
 public:
  explicit PageTable(PagePool& pool) : pool_(pool), pages_(pool.layout().windows.size()) {}

  /// How many of the sequence's tokens have run, or are queued to.
  [[nodiscard]] std::int64_t length() const { return length_; }
  [[nodiscard]] const Pages& pages() const { return pages_; }
  [[nodiscard]] std::int64_t held() const { return held_; }

  /// How many more pages it takes to reach a length.
  [[nodiscard]] std::int64_t missing(std::int64_t length) const;
  /// They must be available.
  void extend(std::int64_t length);

  /// Forgets the positions from `length` on. It forgets more where the next token would write to a
  /// page that others may share, or would see one that the window has left.
  void truncate(std::int64_t length);
  void clear() { truncate(0); }

  /// Frees the pages that the next token does not see.
  void slide();

  /// Offers the whole pages of these tokens to other sequences, as far as they have run.
  void publish(std::span<const Token> tokens);
  /// Takes the longest prefix of `tokens` that is cached, if that is longer than what it has.
  void adopt(std::span<const Token> tokens);

 private:
  [[nodiscard]] std::int64_t page_size() const { return pool_.layout().page_size; }
  [[nodiscard]] std::int64_t count_pages(std::int64_t length) const;
  [[nodiscard]] std::int64_t first_seen_page(std::size_t group, std::int64_t position) const;
  void release(PageId& page);

  PagePool& pool_;
  Pages pages_;
  /// One for each page of positions that must no longer change.
  std::vector<std::shared_ptr<Prefix>> prefixes_;
  std::int64_t length_ = 0;
  std::int64_t held_ = 0;
};

}  // namespace envoi::generation
