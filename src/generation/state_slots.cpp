#include "generation/state_slots.h"

#include <utility>

namespace envoi::generation {

void StateSlots::release(State& state) {
  if (state.slot != kNoPage) {
    pool_.release(std::exchange(state, {}).slot);
  }
}

bool StateSlots::must_move(bool keeps) const {
  return is_empty() || latest_.is_checkpoint || keeps;
}

bool StateSlots::can_advance(bool keeps) const {
  const bool frees_own = !keeps && !is_empty() && pool_.holders(latest_.slot) == 1;
  return !exist() || frees_own || pool_.available() > 0;
}

SlotMove StateSlots::advance(std::int64_t length, bool keeps) {
  if (!exist()) {
    return {};
  }
  const PageId source = latest_.slot;
  if (must_move(keeps)) {
    // A step reads all its states before it writes any, so even this one may take the slot over.
    release(keeps ? earlier_ : latest_);
    earlier_ = keeps ? latest_ : earlier_;
    latest_ = {pool_.allocate()};
  }
  latest_.length = length;
  return {source, latest_.slot};
}

void StateSlots::commit() {
  release(earlier_);
}

std::int64_t StateSlots::rewind(std::int64_t length) {
  if (!exist()) {
    return length;
  }
  while (latest_.length > length) {
    release(latest_);
    latest_ = std::exchange(earlier_, {});
  }
  return latest_.length;
}

void StateSlots::publish(const std::shared_ptr<Prefix>& prefix) {
  if (!is_empty() && !latest_.is_checkpoint && prefix->pages.back() == kNoPage) {
    pool_.publish(latest_.slot, prefix, prefix->pages.size() - 1);
    latest_.is_checkpoint = true;
  }
}

void StateSlots::adopt(const Prefix& prefix, std::int64_t length) {
  if (exist()) {
    latest_ = {prefix.pages.back(), length, true};
    pool_.share(latest_.slot);
  }
}

}  // namespace envoi::generation
