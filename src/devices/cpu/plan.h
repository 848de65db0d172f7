#pragma once

#include <memory>

#include "devices/cpu/kernels.h"
#include "devices/cpu/memory.h"
#include "devices/cpu/weight_forms.h"
#include "fusion/schedule.h"
#include "runtime/device.h"

namespace envoi::cpu {

/// What the plans of one device share.
struct Resources {
  const Kernels& kernels;
  int threads;
  std::shared_ptr<BufferPool> buffers = std::make_shared<BufferPool>();
  WeightForms weights = {};
  /// Temporaries and scratch memory. Plans run one at a time, so they all use the same.
  Memory arena = {};

  std::byte* reserve_arena(std::size_t bytes);
};

std::unique_ptr<runtime::Plan> make_plan(bound::Schedule schedule, Resources& resources);

/// Binding it chooses each step's blocking and kernel for the sizes.
std::unique_ptr<runtime::RangePlan> make_range_plan(fusion::Schedule schedule,
                                                    Resources& resources);

}  // namespace envoi::cpu
