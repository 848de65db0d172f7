#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "envoi/generation.h"

namespace envoi::generation {

using PageId = std::int32_t;
inline constexpr PageId kNoPage = -1;

/// How a model's cache is divided.
struct CacheLayout {
  std::int64_t page_size = 1;
  /// For each group of layers. 0 keeps every position.
  std::vector<std::int64_t> windows = {0};
  /// The most that may be in use.
  std::int64_t pages = 0;
  /// So many pages that nothing holds are kept for their prefixes, even if that takes new memory.
  std::int64_t spare_pages = 0;
  /// Whether equal tokens give equal pages.
  bool shares_prefixes = true;
  /// Whether a page stays right for its earlier positions when later ones are written.
  bool can_rewind = true;
  /// As `pages` and `spare_pages`, for the slots of recurrent states. 0 if there are none.
  std::int64_t slots = 0;
  std::int64_t spare_slots = 0;

  /// The fewest pages with which a sequence can reach this length, a token at a time.
  [[nodiscard]] std::int64_t pages_for(std::int64_t length) const;
};

/// Whole pages of tokens from the start of a sequence, as a node of a trie. It exists while a
/// sequence, a page or a longer prefix refers to it.
struct Prefix {
  Prefix(std::shared_ptr<Prefix> before, std::span<const Token> last_page, std::size_t groups);
  Prefix(const Prefix&) = delete;
  Prefix& operator=(const Prefix&) = delete;
  ~Prefix();

  /// Null if no sequence has gone on so.
  [[nodiscard]] std::shared_ptr<Prefix> find(std::span<const Token> next_page) const;

  std::shared_ptr<Prefix> parent;
  std::vector<Token> tokens;
  /// For each group, the page that holds `tokens`, if one still does. Then comes any slot that
  /// holds the recurrent state after them.
  std::vector<PageId> pages;
  std::map<std::vector<Token>, std::weak_ptr<Prefix>> children;
};

/// Counts the sequences that hold each page. A page that none holds stays with its prefix until it
/// is needed for something else.
class PagePool {
 public:
  explicit PagePool(CacheLayout layout);

  [[nodiscard]] const CacheLayout& layout() const { return layout_; }
  [[nodiscard]] const std::shared_ptr<Prefix>& root() const { return root_; }

  [[nodiscard]] std::int64_t available() const { return layout_.pages - used(); }
  [[nodiscard]] std::int64_t used() const;
  /// No page that was ever handed out is this or higher.
  [[nodiscard]] std::int64_t high_water() const { return std::ssize(pages_); }
  [[nodiscard]] int holders(PageId page) const { return pages_[page].holders; }

  /// One must be available.
  PageId allocate();
  void share(PageId page);
  void release(PageId page);

  /// Lets other sequences find the page, unless the prefix has one already. It must not change.
  void publish(PageId page, const std::shared_ptr<Prefix>& prefix, std::size_t group);
  /// No page can be found afterwards.
  void forget_prefixes();
  /// Starts again from page 0. None may be held.
  void reset();

 private:
  struct Page {
    int holders = 0;
    std::shared_ptr<Prefix> prefix;
    std::size_t group = 0;
    /// In `cached_`, if it has a prefix and no holder.
    std::list<PageId>::iterator place;
  };

  void unpublish(PageId page);

  CacheLayout layout_;
  std::shared_ptr<Prefix> root_;
  std::vector<Page> pages_;
  std::set<PageId> free_;
  /// The least recently used first.
  std::list<PageId> cached_;
};

}  // namespace envoi::generation
