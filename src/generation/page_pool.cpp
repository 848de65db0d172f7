#include "generation/page_pool.h"

#include <algorithm>
#include <utility>

namespace envoi::generation {

std::int64_t CacheLayout::pages_for(std::int64_t length) const {
  const auto divide_up = [&](std::int64_t count) { return (count + page_size - 1) / page_size; };
  std::int64_t count = 0;
  for (const std::int64_t window : windows) {
    const std::int64_t in_window = divide_up(std::min(window, length) - 1) + 1;
    count += window == 0 ? divide_up(length) : std::min(divide_up(length), in_window);
  }
  return count;
}

Prefix::Prefix(std::shared_ptr<Prefix> before, std::span<const Token> last_page, std::size_t groups)
    : parent(std::move(before)),
      tokens(last_page.begin(), last_page.end()),
      pages(groups, kNoPage) {}

Prefix::~Prefix() {
  if (parent != nullptr) {
    parent->children.erase(tokens);
  }
  // A long chain would overflow the stack if each node freed its parent.
  while (parent.use_count() == 1) {
    parent = std::shared_ptr(parent->parent);
  }
}

std::shared_ptr<Prefix> Prefix::find(std::span<const Token> next_page) const {
  const auto found = children.find({next_page.begin(), next_page.end()});
  return found == children.end() ? nullptr : found->second.lock();
}

PagePool::PagePool(CacheLayout layout)
    : layout_(std::move(layout)),
      root_(std::make_shared<Prefix>(nullptr, std::span<const Token>(), 0)) {}

std::int64_t PagePool::used() const {
  return high_water() - std::ssize(free_) - std::ssize(cached_);
}

PageId PagePool::allocate() {
  const bool keeps_enough = std::ssize(cached_) > std::max(layout_.spare_pages, used());
  if (free_.empty() && (high_water() == layout_.pages || keeps_enough)) {
    unpublish(cached_.front());
  }
  if (free_.empty()) {
    free_.insert(static_cast<PageId>(pages_.size()));
    pages_.emplace_back();
  }
  const PageId page = free_.extract(free_.begin()).value();
  pages_[page].holders = 1;
  return page;
}

void PagePool::share(PageId page) {
  if (pages_[page].holders++ == 0) {
    cached_.erase(pages_[page].place);
  }
}

void PagePool::release(PageId page) {
  Page& entry = pages_[page];
  if (--entry.holders > 0) {
    return;
  }
  if (entry.prefix == nullptr) {
    free_.insert(page);
  } else {
    entry.place = cached_.insert(cached_.end(), page);
  }
}

void PagePool::publish(PageId page, const std::shared_ptr<Prefix>& prefix, std::size_t group) {
  if (page != kNoPage && prefix->pages[group] == kNoPage) {
    prefix->pages[group] = page;
    pages_[page].prefix = prefix;
    pages_[page].group = group;
  }
}

void PagePool::unpublish(PageId page) {
  Page& entry = pages_[page];
  if (entry.prefix == nullptr) {
    return;
  }
  entry.prefix->pages[entry.group] = kNoPage;
  entry.prefix = nullptr;
  if (entry.holders == 0) {
    cached_.erase(entry.place);
    free_.insert(page);
  }
}

void PagePool::forget_prefixes() {
  for (PageId page = 0; page < high_water(); ++page) {
    unpublish(page);
  }
}

void PagePool::reset() {
  forget_prefixes();
  pages_.clear();
  free_.clear();
}

}  // namespace envoi::generation
