#pragma once

#include <cstddef>
#include <vector>

#include "fusion/schedule.h"

namespace envoi::fusion {

struct Arena {
  std::size_t bytes = 0;
  /// For each buffer of the schedule. Only those of Temporary buffers mean anything.
  std::vector<std::size_t> offsets;
};

/// Places the Temporary buffers so that two overlap only if their lives do not. It decides once
/// which lies above which, and their offsets then follow for any sizes.
class MemoryPlan {
 public:
  template <class Number>
  MemoryPlan(const BasicSchedule<Number>& schedule, std::size_t alignment);

  [[nodiscard]] Arena place(const ir::Bindings& bindings = {}) const;

 private:
  struct Block {
    BufferId buffer = -1;
    ir::Size bytes;
    std::size_t first_step = 0;
    std::size_t last_step = 0;
    /// Where it lies if every size is a literal.
    std::size_t start = 0;
    std::size_t end = 0;
    /// Otherwise, the positions of the blocks that lie below it and live while it does.
    std::vector<std::size_t> below = {};

    [[nodiscard]] bool meets(const Block& other) const {
      return other.first_step <= last_step && first_step <= other.last_step;
    }
  };

  void stack(std::vector<Block> blocks);
  [[nodiscard]] std::size_t end_of(std::size_t start, std::int64_t bytes) const;

  std::size_t buffer_count_;
  std::size_t alignment_;
  /// From the lowest address up.
  std::vector<Block> blocks_;
};

}  // namespace envoi::fusion
