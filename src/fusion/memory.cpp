#include "fusion/memory.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <new>

#include "ir/bounds.h"

namespace envoi::fusion {

template <class Number>
MemoryPlan::MemoryPlan(const BasicSchedule<Number>& schedule, std::size_t alignment)
    : buffer_count_(schedule.buffers.size()), alignment_(alignment) {
  std::vector<Block> blocks(buffer_count_);
  std::size_t time = 0;
  for (const BasicStep<Number>& step : schedule.steps) {
    time += step.joins_previous ? 0 : 1;
    std::vector<BufferId> used = step.sources();
    used.push_back(step.target());
    for (const BufferId id : used) {
      if (blocks[id].buffer < 0 && schedule.buffers[id].kind == BufferKind::Temporary) {
        blocks[id] = {id, schedule.buffers[id].bytes(), time};
      }
      blocks[id].last_step = time;
    }
  }
  std::erase_if(blocks, [](const Block& block) { return block.buffer < 0; });
  stack(std::move(blocks));
}

template MemoryPlan::MemoryPlan(const Schedule&, std::size_t);
template MemoryPlan::MemoryPlan(const bound::Schedule&, std::size_t);

/// The largest go first, each into the lowest gap that is free for all of its life.
void MemoryPlan::stack(std::vector<Block> blocks) {
  for (Block& block : blocks) {
    block.end = end_of(0, std::max<std::int64_t>(estimate(block.bytes), 1));
  }
  std::ranges::stable_sort(blocks, std::greater(), &Block::end);
  std::vector<Block*> placed;
  for (Block& block : blocks) {
    const auto bytes = static_cast<std::int64_t>(block.end);
    for (const Block* other : placed) {
      if (other->start >= block.end) {
        break;
      }
      if (block.meets(*other)) {
        block.start = std::max(block.start, other->end);
        block.end = end_of(block.start, bytes);
      }
    }
    placed.insert(std::ranges::upper_bound(placed, block.start, {}, &Block::start), &block);
  }
  const bool is_fixed = std::ranges::all_of(blocks, &ir::Size::is_literal, &Block::bytes);
  for (Block* block : placed) {
    for (std::size_t lower = 0; !is_fixed && lower < blocks_.size(); ++lower) {
      if (block->meets(blocks_[lower])) {
        block->below.push_back(lower);
      }
    }
    block->start = is_fixed ? block->start : 0;
    blocks_.push_back(std::move(*block));
  }
}

std::size_t MemoryPlan::end_of(std::size_t start, std::int64_t bytes) const {
  const std::size_t end = start + (bytes + alignment_ - 1) / alignment_ * alignment_;
  if (end > std::numeric_limits<std::size_t>::max() / 4) {
    throw std::bad_alloc();
  }
  return end;
}

Arena MemoryPlan::place(const ir::Bindings& bindings) const {
  Arena arena{0, std::vector<std::size_t>(buffer_count_)};
  std::vector<std::size_t> ends;
  ends.reserve(blocks_.size());
  for (const Block& block : blocks_) {
    std::size_t start = block.start;
    for (const std::size_t lower : block.below) {
      start = std::max(start, ends[lower]);
    }
    arena.offsets[block.buffer] = start;
    ends.push_back(end_of(start, block.bytes.evaluate(bindings)));
    arena.bytes = std::max(arena.bytes, ends.back());
  }
  return arena;
}

}  // namespace envoi::fusion
