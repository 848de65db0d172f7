#pragma once

#include <memory>
#include <span>

#include "devices/cpu/kernels.h"
#include "devices/cpu/memory.h"
#include "devices/cpu/weight_cache.h"
#include "fusion/schedule.h"
#include "runtime/device.h"

namespace envoi::cpu {

/// What the plans of one device share.
struct Resources {
  const Kernels& kernels;
  int threads;
  std::shared_ptr<BufferPool> buffers = std::make_shared<BufferPool>();
  WeightCache weights = {};
  /// Temporaries and scratch memory. Plans run one at a time, so they all use the same.
  Memory arena = {};

  std::byte* reserve_arena(std::size_t bytes);
};

fusion::Schedule make_schedule(const ir::Graph& graph, std::span<const fusion::Reuse> reuses);

std::unique_ptr<runtime::Plan> make_plan(const ir::Graph& graph,
                                         std::span<const runtime::Donation> donations,
                                         Resources& resources);

}  // namespace envoi::cpu
