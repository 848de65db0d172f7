#include "devices/cpu/plan.h"

#include <algorithm>
#include <iterator>
#include <string>
#include <utility>
#include <vector>

#include "devices/cpu/halves.h"
#include "devices/cpu/step.h"
#include "devices/cpu/steps/pipeline.h"
#include "devices/cpu/tied_weights.h"

namespace envoi::cpu {
namespace {

using BufferKind = bound::Buffer::Kind;

StepPtr plan_step(const bound::Step& step, Planner& planner) {
  if (!step.anchor) {
    return plan_elementwise(step, planner);
  }
  if (multiplies_bytes(step)) {
    return plan_integer_product(step, planner);
  }
  const auto plan = ir::Overloaded{
      [&](const ir::Reduce&) { return plan_reduce(step, planner); },
      [&](const ir::Matmul&) { return plan_matmul(step, planner); },
      [&](const ir::Convolution&) { return plan_convolution(step, planner); },
      [&](const ir::Pool&) { return plan_sliding(step, planner); },
      [&](const ir::Attention&) { return plan_attention(step, planner); },
      [&](const ir::CachedAttention&) { return plan_attention(step, planner); },
      [&](const ir::PagedAttention&) { return plan_paged_attention(step, planner); },
      [&](const ir::QuantizedMatmul&) { return plan_quantized_matmul(step, planner); },
      [&](const ir::GatherMatmul&) { return plan_gather_matmul(step, planner); },
      [&](const ir::Recurrence& op) { return plan_recurrence(step, op.is_delta, planner); },
      [&](const ir::PagedRecurrence& op) { return plan_recurrence(step, op.is_delta, planner); },
      [&](const ir::Distance&) { return plan_matmul(step, planner); },
      [&](const ir::Scan&) { return plan_rows(step, planner); },
      [&](const ir::ArgSort&) { return plan_rows(step, planner); },
      [&](const ir::TopK&) { return plan_rows(step, planner); },
      [&](const ir::Softmax&) { return plan_rows(step, planner); },
      [&](const ir::LayerNorm&) { return plan_rows(step, planner); },
      [&](const ir::RmsNorm&) { return plan_rows(step, planner); },
      [&](const ir::Eliminate&) { return plan_elimination(step, planner); },
      [&](const ir::Fft&) { return plan_fft(step, planner); },
      [](const ir::NotAnchor auto& op) -> StepPtr {
        throw ir::GraphError(ir::text(op.kName, " cannot be the anchor of a step"));
      },
  };
  return std::visit(plan, *step.anchor);
}

StepPtr plan_run(StepRun run, Planner& planner) {
  std::vector<StepPtr> parts;
  for (const bound::Step& step : run) {
    parts.push_back(plan_step(step, planner));
  }
  return run.size() == 1 ? std::move(parts[0]) : plan_pipeline(run, std::move(parts), planner);
}

class CpuPlan : public runtime::Plan {
 public:
  /// `note` ends the description of each step.
  CpuPlan(bound::Schedule schedule, Resources& resources, std::string_view note = {})
      : resources_(resources),
        note_(note),
        schedule_(std::move(schedule)),
        addresses_(schedule_.buffers.size()) {
    // Planning takes time in proportion to some sizes, so those that can never run go first.
    for (const bound::Buffer& buffer : schedule_.buffers) {
      const bool is_ours =
          buffer.kind == BufferKind::Temporary || buffer.kind == BufferKind::Output;
      require_room(is_ours ? buffer.bytes() : 0);
    }
    widen_half_temporaries(schedule_, resources.kernels);
    const Planner fresh{schedule_, resources.kernels, resources.weights, resources.threads,
                        addresses_};
    look_up_in_panels(schedule_, fresh);
    runs_ = find_runs(schedule_, fresh);
    temporaries_ = plan_temporaries(schedule_, runs_);
    std::size_t shared_bytes = 0;
    for (const StepRun run : runs_) {
      Planner planner = fresh;
      steps_.push_back(plan_run(run, planner));
      shared_bytes = std::max(shared_bytes, planner.shared.bytes());
      thread_bytes_ = std::max(thread_bytes_, planner.each_thread.bytes());
    }
    // A loop reads to the end of its last block, which must not be in the next thread's part.
    thread_bytes_ += kBlock * sizeof(double);
    arena_.reserve(temporaries_.bytes);
    shared_offset_ = arena_.reserve(shared_bytes);
    thread_offset_ = arena_.reserve(thread_bytes_ * resources.threads);
  }

  std::vector<runtime::BufferPtr> run(std::span<const runtime::BufferPtr> inputs,
                                      runtime::Stream /*stream*/) override {
    return run_steps(inputs, [&](std::size_t i, Call& call) { steps_[i]->run(call); });
  }

  std::vector<runtime::BufferPtr> run_timed(std::span<const runtime::BufferPtr> inputs,
                                            runtime::Stream /*stream*/, Profile& profile) override {
    // Naming comes first, so that the steps follow each other as closely as in any other call.
    Profile events(steps_.size());
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      events[i].name = name_of(i);
      for (const bound::Step& step : runs_[i]) {
        ir::append_origins(events[i].debug_handles, step.origins);
      }
    }
    std::vector<runtime::BufferPtr> outputs = run_steps(inputs, [&](std::size_t i, Call& call) {
      events[i].start = KernelEvent::Clock::now();
      steps_[i]->run(call);
      events[i].end = KernelEvent::Clock::now();
    });
    std::ranges::move(events, std::back_inserter(profile));
    return outputs;
  }

  /// An estimate for the steps. The arena and the weights belong to the device.
  [[nodiscard]] std::size_t held_bytes() const override { return steps_.size() * 4096; }

  [[nodiscard]] std::string describe() const override {
    std::string lines;
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      lines += name_of(i) + "\n";
    }
    return lines;
  }

 private:
  template <class RunStep>
  std::vector<runtime::BufferPtr> run_steps(std::span<const runtime::BufferPtr> inputs,
                                            const RunStep& run_step) {
    std::byte* arena = resources_.reserve_arena(arena_.bytes());
    for (std::size_t id = 0; id < addresses_.size(); ++id) {
      const bound::Buffer& buffer = schedule_.buffers[id];
      if (buffer.kind == BufferKind::Temporary) {
        addresses_[id] = arena + temporaries_.offsets[id];
      } else if (buffer.kind == BufferKind::Input && inputs[buffer.input]) {
        addresses_[id] = static_cast<std::byte*>(inputs[buffer.input]->data());
      }
    }
    std::vector<runtime::BufferPtr> outputs;
    outputs.reserve(schedule_.outputs.size());
    for (const fusion::BufferId id : schedule_.outputs) {
      const bound::Buffer& buffer = schedule_.buffers[id];
      const bool donated = buffer.kind == BufferKind::Input;
      outputs.push_back(donated ? inputs[buffer.input]
                                : resources_.buffers->allocate(buffer.bytes()));
      addresses_[id] = static_cast<std::byte*>(outputs.back()->data());
    }

    Call call{addresses_.data(), arena + shared_offset_, arena + thread_offset_, thread_bytes_};
    for (std::size_t i = 0; i < steps_.size(); ++i) {
      run_step(i, call);
      if (const int failure = call.failure.load(std::memory_order_relaxed); failure >= 0) {
        throw InputError(schedule_.messages[failure]);
      }
    }
    return outputs;
  }

  [[nodiscard]] std::string name_of(std::size_t i) const {
    std::string name;
    for (const bound::Step& step : runs_[i]) {
      name += (&step == runs_[i].data() ? "" : " | ") + fusion::summary(step);
    }
    return ir::text(name, " (", steps_[i]->method(), ", ", resources_.kernels.name, ")", note_);
  }

  Resources& resources_;
  std::string_view note_;
  bound::Schedule schedule_;
  fusion::Arena temporaries_;
  std::vector<std::byte*> addresses_;
  std::vector<StepRun> runs_;
  /// One for each run.
  std::vector<StepPtr> steps_;
  Layout arena_;
  std::size_t shared_offset_ = 0;
  std::size_t thread_offset_ = 0;
  std::size_t thread_bytes_ = 0;
};

class CpuRangePlan : public runtime::RangePlan {
 public:
  CpuRangePlan(fusion::Schedule schedule, Resources& resources)
      : resources_(resources), schedule_(std::move(schedule)) {}

  std::unique_ptr<runtime::Plan> bind(const ir::Bindings& bindings) override {
    return std::make_unique<CpuPlan>(bound::bind(schedule_, bindings), resources_, kRangeNote);
  }

 private:
  Resources& resources_;
  fusion::Schedule schedule_;
};

}  // namespace

std::byte* Resources::reserve_arena(std::size_t bytes) {
  if (arena.bytes() < bytes) {
    // Growing in strides keeps ever longer inputs from faulting in a new arena each time.
    bytes = std::max(bytes, arena.bytes() / 2 * 3);
    arena = Memory();
    arena = Memory(bytes);
  }
  return arena.data();
}

std::unique_ptr<runtime::Plan> make_plan(bound::Schedule schedule, Resources& resources) {
  return std::make_unique<CpuPlan>(std::move(schedule), resources);
}

std::unique_ptr<runtime::RangePlan> make_range_plan(fusion::Schedule schedule,
                                                    Resources& resources) {
  return std::make_unique<CpuRangePlan>(std::move(schedule), resources);
}

}  // namespace envoi::cpu
