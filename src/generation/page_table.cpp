#include "generation/page_table.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace envoi::generation {
namespace {

/// A reply leaves a checkpoint after so many pages, which bounds what rolling back computes again.
constexpr std::int64_t kPagesBetweenCheckpoints = 8;

}  // namespace

std::int64_t PageTable::count_pages(std::int64_t length) const {
  return (length + page_size() - 1) / page_size();
}

std::int64_t PageTable::first_seen_page(std::size_t group, std::int64_t position) const {
  const std::int64_t window = pool_.layout().windows[group];
  return window == 0 ? 0 : std::max<std::int64_t>(position - window + 1, 0) / page_size();
}

void PageTable::release(PageId& page) {
  if (page != kNoPage) {
    pool_.release(std::exchange(page, kNoPage));
    --held_;
  }
}

std::int64_t PageTable::missing(std::int64_t length) const {
  return (count_pages(length) - count_pages(length_)) * std::ssize(pages_);
}

SlotMove PageTable::extend(std::int64_t length, bool may_return) {
  for (std::vector<PageId>& pages : pages_) {
    while (std::ssize(pages) < count_pages(length)) {
      pages.push_back(pool_.allocate());
      ++held_;
    }
  }
  length_ = length;
  return states_.advance(length, may_return);
}

void PageTable::truncate(std::int64_t length) {
  if (length >= length_) {
    return;
  }
  length = pool_.layout().can_rewind ? states_.rewind(length) : 0;
  if (length / page_size() < std::ssize(prefixes_)) {
    length -= length % page_size();
  }
  for (std::size_t group = 0; group < pages_.size(); ++group) {
    const std::int64_t first = first_seen_page(group, length);
    if (first < count_pages(length) && pages_[group][first] == kNoPage) {
      length = 0;
    }
  }
  length = states_.rewind(length);
  // The last pages go first, and so are the first to be evicted.
  while (std::ssize(pages_[0]) > count_pages(length)) {
    for (std::vector<PageId>& pages : pages_) {
      release(pages.back());
      pages.pop_back();
    }
  }
  prefixes_.resize(std::min<std::int64_t>(std::ssize(prefixes_), length / page_size()));
  length_ = length;
}

void PageTable::slide() {
  states_.commit();
  for (std::size_t group = 0; group < pages_.size(); ++group) {
    std::vector<PageId>& pages = pages_[group];
    const auto end = pages.begin() + first_seen_page(group, length_);
    auto page = end;
    while (page != pages.begin() && page[-1] != kNoPage) {
      --page;
    }
    std::for_each(page, end, [&](PageId& each) { release(each); });
  }
}

void PageTable::publish(std::span<const Token> tokens) {
  const std::int64_t whole = std::min<std::int64_t>(length_, std::ssize(tokens)) / page_size();
  while (pool_.layout().shares_prefixes && std::ssize(prefixes_) < whole) {
    const std::shared_ptr<Prefix>& before = prefixes_.empty() ? pool_.root() : prefixes_.back();
    const auto page_tokens = tokens.subspan(prefixes_.size() * page_size(), page_size());
    std::shared_ptr<Prefix> prefix = before->find(page_tokens);
    if (prefix == nullptr) {
      prefix = std::make_shared<Prefix>(before, page_tokens, pages_.size() + 1);
      before->children.emplace(prefix->tokens, prefix);
    }
    for (std::size_t group = 0; group < pages_.size(); ++group) {
      pool_.publish(pages_[group][prefixes_.size()], prefix, group);
    }
    prefixes_.push_back(std::move(prefix));
  }
}

void PageTable::adopt(std::span<const Token> tokens) {
  const std::int64_t whole = std::ssize(tokens) / page_size();
  if (whole * page_size() <= length_) {
    return;
  }
  std::vector<std::shared_ptr<Prefix>> chain;
  // For each group, the page from which on none is missing.
  std::vector<std::int64_t> unbroken_from(pages_.size());
  std::int64_t usable = 0;
  for (std::int64_t page = 0; page < whole; ++page) {
    const Prefix& before = chain.empty() ? *pool_.root() : *chain.back();
    std::shared_ptr<Prefix> prefix = before.find(tokens.subspan(page * page_size(), page_size()));
    if (prefix == nullptr) {
      break;
    }
    bool is_usable = !states_.exist() || prefix->pages.back() != kNoPage;
    for (std::size_t group = 0; group < pages_.size(); ++group) {
      unbroken_from[group] = prefix->pages[group] == kNoPage ? page + 1 : unbroken_from[group];
      is_usable &= unbroken_from[group] <= first_seen_page(group, (page + 1) * page_size());
    }
    usable = is_usable ? page + 1 : usable;
    chain.push_back(std::move(prefix));
  }
  fork_ = std::ssize(chain) * page_size();
  if (usable * page_size() <= length_) {
    return;
  }

  // Clearing evicts nothing, so the pages that were found stay.
  clear();
  chain.resize(usable);
  prefixes_ = std::move(chain);
  length_ = usable * page_size();
  states_.adopt(*prefixes_.back(), length_);
  for (std::size_t group = 0; group < pages_.size(); ++group) {
    pages_[group].assign(first_seen_page(group, length_), kNoPage);
    while (std::ssize(pages_[group]) < usable) {
      pages_[group].push_back(prefixes_[pages_[group].size()]->pages[group]);
      pool_.share(pages_[group].back());
      ++held_;
    }
  }
}

std::int64_t PageTable::next_checkpoint(std::int64_t prompt_length) const {
  std::int64_t next = std::numeric_limits<std::int64_t>::max();
  // The prompt's last token always runs again.
  for (const std::int64_t place : {fork_, (prompt_length - 1) / page_size() * page_size()}) {
    next = states_.exist() && place > length_ ? std::min(next, place) : next;
  }
  return next;
}

void PageTable::publish_state(std::int64_t prompt_length) {
  const std::int64_t pages = std::ssize(prefixes_);
  const bool is_wanted = length_ <= prompt_length || pages % kPagesBetweenCheckpoints == 0;
  if (is_wanted && pages > 0 && length_ == pages * page_size()) {
    states_.publish(prefixes_.back());
  }
}

}  // namespace envoi::generation
