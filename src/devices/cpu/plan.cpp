#include "devices/cpu/plan.h"

#include <algorithm>
#include <iterator>
#include <string>
#include <utility>
#include <vector>

#include "devices/cpu/halves.h"
#include "devices/cpu/step.h"
#include "devices/cpu/steps/pipeline.h"
#include "devices/cpu/steps/quantized_panels.h"
#include "devices/cpu/tied_weights.h"
#include "fusion/grouping.h"
#include "fusion/views.h"
#include "recipes/composites.h"

namespace envoi::cpu {
namespace {

using BufferKind = fusion::Buffer::Kind;

/// A long row by a matrix that is no weight. Packing that costs more than the whole recipe does,
/// which would round a half type before its bias.
bool uses_each_factor_once(const ir::Graph& graph, const ir::Node& matmul) {
  constexpr std::int64_t kFewestFactors = 1 << 16;
  const ir::Node& right = graph[matmul.inputs[1]];
  const ir::Node& source = graph[fusion::skip_reshapes(graph, matmul.inputs[1])];
  const bool is_one_row = right.type.rank() == 2 && right.type.shape[1] == matmul.type.count();
  return matmul.type.dtype == DType::Float32 && is_one_row && !source.is<ir::Constant>() &&
         !fusion::is_plain_view(source) && right.type.count() >= kFewestFactors;
}

bool has_kernel(const ir::Graph& graph, const ir::Node& node) {
  const bool is_narrow_float = ir::compute_type(node.type.dtype) == DType::Float32;
  const auto cases = ir::Overloaded{
      [&](const ir::Matmul&) { return is_narrow_float && !uses_each_factor_once(graph, node); },
      [&](const ir::QuantizedMatmul&) { return QuantizedPanels::can_pack(graph, node); },
      [&](const ir::Convolution&) { return is_narrow_float; },
      [&](const ir::Pool&) { return is_narrow_float; },
      [&](const ir::Softmax&) { return is_narrow_float; },
      [&](const ir::LayerNorm&) { return is_narrow_float; },
      [&](const ir::RmsNorm&) { return is_narrow_float; },
      [&](const ir::Attention&) { return is_narrow_float; },
      [&](const ir::CachedAttention&) { return is_narrow_float; },
      [&](const ir::Distance&) { return is_narrow_float; },
      [](const ir::TopK&) { return true; },
      [](const ir::Eliminate&) { return true; },
      [](const ir::Fft&) { return true; },
      [](const ir::NotComposite auto&) { return true; }};
  return std::visit(cases, node.op);
}

class CpuTarget : public fusion::Target {
 public:
  [[nodiscard]] bool fuses_epilogue(const ir::Graph& /*graph*/,
                                    const ir::Node& anchor) const override {
    return !anchor.is<ir::Fft>();
  }

  [[nodiscard]] bool reads(const ir::Node& anchor, std::size_t position,
                           const fusion::View& view) const override {
    if (anchor.is<ir::Convolution>() && position == 1) {
      return view.is_dense();
    }
    if (const auto* fft = anchor.as<ir::Fft>(); fft != nullptr && !fft->takes_pairs()) {
      return true;
    }
    // These are packed or copied a block at a time, whatever their strides.
    const bool packed =
        anchor.is<ir::Attention>() || (anchor.is<ir::Matmul, ir::Distance>() && position == 1);
    return packed || view.strides.back() == 1;
  }

  [[nodiscard]] bool writes_in_parts(const ir::Node& node, bool is_stored) const override {
    // Below this a second step costs more than it saves. A Map must stay one step.
    constexpr std::int64_t kFewestElements = 4096;
    const std::int64_t count = node.type.count();
    const bool is_large = count >= kFewestElements && count < runtime::Map::kNominalLength;
    return node.inputs.size() > 2 || (is_large && (is_stored || fusion::interleaves(node)));
  }

  /// A looked-up place inside a division or a clamp makes a tile go element by element.
  [[nodiscard]] bool gathers_from_formulas() const override { return false; }
};

StepPtr plan_step(const fusion::Step& step, Planner& planner) {
  if (!step.anchor) {
    return plan_elementwise(step, planner);
  }
  const auto plan = ir::Overloaded{
      [&](const ir::Reduce&) { return plan_reduce(step, planner); },
      [&](const ir::Matmul&) { return plan_matmul(step, planner); },
      [&](const ir::Convolution&) { return plan_convolution(step, planner); },
      [&](const ir::Pool&) { return plan_sliding(step, planner); },
      [&](const ir::Attention&) { return plan_attention(step, planner); },
      [&](const ir::CachedAttention&) { return plan_attention(step, planner); },
      [&](const ir::QuantizedMatmul&) { return plan_quantized_matmul(step, planner); },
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
  for (const fusion::Step& step : run) {
    parts.push_back(plan_step(step, planner));
  }
  return run.size() == 1 ? std::move(parts[0]) : plan_pipeline(run, std::move(parts), planner);
}

class CpuPlan : public runtime::Plan {
 public:
  CpuPlan(fusion::Schedule schedule, Resources& resources)
      : resources_(resources),
        schedule_(std::move(schedule)),
        addresses_(schedule_.buffers.size()) {
    // Planning takes time in proportion to some sizes, so those that can never run go first.
    for (const fusion::Buffer& buffer : schedule_.buffers) {
      const bool is_ours =
          buffer.kind == BufferKind::Temporary || buffer.kind == BufferKind::Output;
      require_room(is_ours ? buffer.bytes() : 0);
    }
    widen_half_temporaries(schedule_);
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
      const fusion::Buffer& buffer = schedule_.buffers[id];
      if (buffer.kind == BufferKind::Temporary) {
        addresses_[id] = arena + temporaries_.offsets[id];
      } else if (buffer.kind == BufferKind::Input && inputs[buffer.input]) {
        addresses_[id] = static_cast<std::byte*>(inputs[buffer.input]->data());
      }
    }
    std::vector<runtime::BufferPtr> outputs;
    outputs.reserve(schedule_.outputs.size());
    for (const fusion::BufferId id : schedule_.outputs) {
      const fusion::Buffer& buffer = schedule_.buffers[id];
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
    for (const fusion::Step& step : runs_[i]) {
      name += (&step == runs_[i].data() ? "" : " | ") + fusion::summary(step);
    }
    return ir::text(name, " (", steps_[i]->method(), ", ", resources_.kernels.name, ")");
  }

  Resources& resources_;
  fusion::Schedule schedule_;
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

fusion::Schedule make_schedule(const ir::Graph& graph, std::span<const fusion::Reuse> reuses) {
  return fusion::make_schedule(recipes::expand_composites(graph, has_kernel), CpuTarget(), reuses);
}

std::unique_ptr<runtime::Plan> make_plan(const ir::Graph& graph,
                                         std::span<const runtime::Donation> donations,
                                         Resources& resources) {
  std::vector<fusion::Reuse> reuses;
  reuses.reserve(donations.size());
  for (const runtime::Donation& donation : donations) {
    reuses.emplace_back(donation.input, donation.output);
  }
  resources.weights.sweep();
  return std::make_unique<CpuPlan>(make_schedule(graph, reuses), resources);
}

}  // namespace envoi::cpu
