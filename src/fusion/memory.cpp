#include "fusion/memory.h"

#include <algorithm>
#include <functional>
#include <limits>

namespace envoi::fusion {
namespace {

struct Block {
  BufferId buffer = -1;
  std::size_t bytes = 0;
  std::size_t first_step = std::numeric_limits<std::size_t>::max();
  std::size_t last_step = 0;
  std::size_t offset = 0;
};

std::vector<Block> find_blocks(const Schedule& schedule, std::size_t alignment) {
  std::vector<Block> blocks(schedule.buffers.size());
  std::size_t time = 0;
  for (const Step& step : schedule.steps) {
    time += step.joins_previous ? 0 : 1;
    std::vector<BufferId> used = step.sources();
    used.push_back(step.target());
    for (const BufferId id : used) {
      const Buffer& buffer = schedule.buffers[id];
      if (buffer.kind == Buffer::Kind::Temporary) {
        const std::size_t bytes = (buffer.bytes() + alignment - 1) / alignment * alignment;
        blocks[id] = {id, bytes, std::min(blocks[id].first_step, time), time};
      }
    }
  }
  std::erase_if(blocks, [](const Block& block) { return block.buffer < 0; });
  return blocks;
}

}  // namespace

Arena plan_memory(const Schedule& schedule, std::size_t alignment) {
  // The largest go first, each into the lowest gap that is free for all of its life.
  std::vector<Block> blocks = find_blocks(schedule, alignment);
  std::ranges::stable_sort(blocks, std::greater(), &Block::bytes);

  Arena arena{0, std::vector<std::size_t>(schedule.buffers.size())};
  std::vector<Block> placed;
  for (Block& block : blocks) {
    for (const Block& other : placed) {
      if (other.offset >= block.offset + block.bytes) {
        break;
      }
      if (other.first_step <= block.last_step && block.first_step <= other.last_step) {
        block.offset = std::max(block.offset, other.offset + other.bytes);
      }
    }
    placed.insert(std::ranges::upper_bound(placed, block.offset, {}, &Block::offset), block);
    arena.offsets[block.buffer] = block.offset;
    arena.bytes = std::max(arena.bytes, block.offset + block.bytes);
    if (arena.bytes > std::numeric_limits<std::size_t>::max() / 4) {
      throw std::bad_alloc();
    }
  }
  return arena;
}

}  // namespace envoi::fusion
