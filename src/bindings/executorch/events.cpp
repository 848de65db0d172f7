#include "bindings/executorch/events.h"

#include <executorch/runtime/platform/platform.h>

#include <span>

#include "ir/text.h"

namespace envoi::delegate {
namespace {

namespace et = ::executorch::runtime;

/// The Inspector maps an event by the key that its name contains, in a table that _backend.py wrote
/// at export. Kernels are only formed when loading, so a key cannot stand for more than one node.
std::string key_of(std::uint32_t debug_handle) {
  return ir::text("[node ", debug_handle, "]");
}

}  // namespace

void log_kernels(const Profile& profile, et::EventTracer& tracer) {
  // ExecuTorch has a clock of its own, so each time is counted back from the present.
  const et_tick_ratio_t nanoseconds_per_tick = et::pal_ticks_to_ns_multiplier();
  const auto now = KernelEvent::Clock::now();
  const et_timestamp_t ticks_now = et::pal_current_ticks();
  const auto to_ticks = [&](KernelEvent::Clock::time_point time) {
    const auto ago = static_cast<et_timestamp_t>(std::chrono::nanoseconds(now - time).count());
    return ticks_now - ago * nanoseconds_per_tick.denominator / nanoseconds_per_tick.numerator;
  };
  for (std::size_t position = 0; position < profile.size(); ++position) {
    const KernelEvent& kernel = profile[position];
    const auto log = [&](const std::string& what, KernelEvent::Clock::time_point start) {
      // The Inspector would take kernels of one name for one kernel.
      const std::string name = ir::text(position, ": ", what);
      tracer.log_profiling_delegate(name.c_str(), et::kUnsetDelegateDebugIntId, to_ticks(start),
                                    to_ticks(kernel.end), nullptr, 0);
    };
    if (kernel.debug_handles.empty()) {
      log(kernel.name, kernel.start);
      continue;
    }
    log(ir::text(kernel.name, " ", key_of(kernel.debug_handles[0])), kernel.start);
    for (const std::uint32_t handle : std::span(kernel.debug_handles).subspan(1)) {
      log("fused " + key_of(handle), kernel.end);
    }
  }
}

}  // namespace envoi::delegate
