#include "runtime/weight_pool.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <string_view>

#include "ir/hash.h"
#include "ir/rewrite.h"

namespace envoi::runtime {
namespace {

/// Each program of a .pte has its own copy of a smaller weight, such as the statistics of a batch
/// norm, which may be folded into a large one. This is _LEAST_SHARED_BYTES of _named_data.py.
constexpr std::size_t kLeastKeyedBytes = 1024;

bool goes_by_contents(const ir::Weight& weight) {
  return weight.key.empty() && weight.recipe == nullptr && weight.type.bytes() > 0 &&
         weight.type.bytes() < kLeastKeyedBytes;
}

std::uint64_t hash_of(const ir::Weight& weight) {
  if (!weight.key.empty()) {
    return std::hash<std::string>()(weight.key);
  }
  if (goes_by_contents(weight)) {
    const ir::Bytes bytes = weight.read();
    const std::string_view contents(reinterpret_cast<const char*>(bytes.get()),
                                    weight.type.bytes());
    return std::hash<std::string_view>()(contents);
  }
  if (weight.recipe == nullptr) {
    return reinterpret_cast<std::uintptr_t>(&weight);
  }
  std::uint64_t hash = 0;
  for (const ir::Node& node : *weight.recipe) {
    hash = ir::hash_mix(hash, node.op.index());
    if (const auto* constant = node.as<ir::Constant>()) {
      hash = ir::hash_mix(hash, hash_of(*constant->weight));
    } else if (const auto* slice = node.as<ir::Slice>()) {
      hash = ir::hash_mix(hash, slice->start.hash());
    }
  }
  return hash;
}

bool same_weight(const ir::Weight& left, const ir::Weight& right);

bool same_node(const ir::Node& left, const ir::Node& right) {
  if (left.is<ir::Constant>() && right.is<ir::Constant>()) {
    return same_weight(*left.as<ir::Constant>()->weight, *right.as<ir::Constant>()->weight);
  }
  return same_computation(left, right);
}

bool same_weight(const ir::Weight& left, const ir::Weight& right) {
  if (&left == &right) {
    return true;
  }
  if (left.type != right.type || left.key != right.key) {
    return false;
  }
  if (left.recipe != nullptr && right.recipe != nullptr) {
    return left.recipe->outputs() == right.recipe->outputs() &&
           std::ranges::equal(*left.recipe, *right.recipe, same_node);
  }
  if (goes_by_contents(left) && goes_by_contents(right)) {
    return std::memcmp(left.read().get(), right.read().get(), left.type.bytes()) == 0;
  }
  return !left.key.empty();
}

}  // namespace

void WeightPool::share(ir::Graph& graph) {
  std::map<ir::ValueId, ir::WeightPtr> replacements;
  decltype(weights_) fresh;
  for (ir::ValueId id = 0; id < graph.size(); ++id) {
    const auto* constant = graph[id].as<ir::Constant>();
    if (constant == nullptr || (constant->weight->key.empty() && !constant->weight->recipe)) {
      continue;
    }
    const std::uint64_t hash = hash_of(*constant->weight);
    if (const ir::WeightPtr known = find(hash, *constant->weight); known == nullptr) {
      fresh.emplace(hash, constant->weight);
    } else if (known != constant->weight) {
      replacements.emplace(id, known);
    }
  }
  weights_.merge(fresh);
  if (replacements.empty()) {
    return;
  }
  graph = rewrite(graph, [&](ir::Graph& result, ir::ValueId old, const ir::Values& /*inputs*/) {
    const auto found = replacements.find(old);
    return found == replacements.end() ? std::nullopt
                                       : std::optional(emit(result, ir::Constant{found->second}));
  });
}

void WeightPool::sweep() {
  std::erase_if(weights_, [](const auto& entry) { return entry.second.expired(); });
}

ir::WeightPtr WeightPool::find(std::uint64_t hash, const ir::Weight& weight) const {
  for (auto [entry, end] = weights_.equal_range(hash); entry != end; ++entry) {
    if (ir::WeightPtr known = entry->second.lock(); known && same_weight(*known, weight)) {
      return known;
    }
  }
  return nullptr;
}

}  // namespace envoi::runtime
