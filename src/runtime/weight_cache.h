#pragma once

#include <algorithm>
#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "ir/weight.h"

namespace envoi::runtime {

/// What a device has made of weights, shared by all of a model's plans. A value is kept for as long
/// as the weights that it was made of exist, and must not hold them. Any thread may use the cache.
template <class Value>
class WeightCache {
 public:
  struct Key {
    std::vector<ir::WeightPtr> weights;
    /// Tells apart the things that are made of the same weights.
    ir::Dims form = {};
  };

  [[nodiscard]] std::optional<Value> find(const Key& key) const {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(address_of(key));
    // A new weight may have the address of a dead one.
    if (found == entries_.end() || found->second.is_dead()) {
      return std::nullopt;
    }
    return found->second.value;
  }

  /// `make` runs without the lock, since reading a folded weight runs another plan.
  template <class Make>
  Value find_or_make(const Key& key, const Make& make) {
    if (std::optional<Value> known = find(key)) {
      return std::move(*known);
    }
    Entry made{{key.weights.begin(), key.weights.end()}, make()};
    const std::scoped_lock lock(mutex_);
    const auto [entry, is_new] = entries_.try_emplace(address_of(key), made);
    if (!is_new && entry->second.is_dead()) {
      entry->second = std::move(made);
    }
    return entry->second.value;
  }

  /// Drops what was made of weights that no longer exist, and tells whether there was any.
  bool sweep() {
    const std::scoped_lock lock(mutex_);
    return std::erase_if(entries_, [](const auto& entry) { return entry.second.is_dead(); }) > 0;
  }

 private:
  using Address = std::pair<std::vector<const ir::Weight*>, ir::Dims>;

  struct Entry {
    std::vector<std::weak_ptr<const ir::Weight>> sources;
    Value value;

    [[nodiscard]] bool is_dead() const {
      return std::ranges::any_of(sources, [](const auto& source) { return source.expired(); });
    }
  };

  static Address address_of(const Key& key) {
    Address address{{}, key.form};
    for (const ir::WeightPtr& weight : key.weights) {
      address.first.push_back(weight.get());
    }
    return address;
  }

  mutable std::mutex mutex_;
  std::map<Address, Entry> entries_;
};

}  // namespace envoi::runtime
