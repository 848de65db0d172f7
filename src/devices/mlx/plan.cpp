#include "devices/mlx/plan.h"

#include <mlx/memory.h>
#include <mlx/transforms.h>

#include <algorithm>
#include <bit>
#include <set>
#include <unordered_set>
#include <utility>

#include "devices/mlx/memory.h"
#include "devices/mlx/operators.h"
#include "devices/mlx/padding.h"
#include "ir/infer.h"
#include "ir/print.h"
#include "passes/optimize.h"
#include "recipes/composites.h"

namespace envoi::mlx_device {
namespace {

using runtime::BufferPtr;

static_assert(std::endian::native == std::endian::little, "a Literal's low bytes must come first");

bool takes_memory(const ir::Node& node) {
  return !node.is<ir::Broadcast, ir::Reshape, ir::Permute, ir::Slice>();
}

/// MLX's CPU does not notice when it gets no memory for a result.
void require_fits(const ir::Node& node) {
  if (takes_memory(node) && node.type.bytes() > mx::get_memory_limit()) {
    throw DeviceError(ir::text("mlx: out of memory: ", ir::op_name(node.op), " gives ", node.type));
  }
}

/// On its CPU, MLX copies out every window of a convolution first.
void require_windows_fit(const ir::Graph& graph, const ir::Node& node) {
  const auto channels = static_cast<double>(node.type.shape.back().value());
  const auto groups = static_cast<double>(node.as<ir::Convolution>()->groups);
  const double floats = count_operations(graph, node, node.type.shape) / channels * groups;
  if (floats * sizeof(float) > static_cast<double>(mx::get_memory_limit())) {
    throw DeviceError(ir::text("mlx: out of memory: a convolution copies ", floats, " elements"));
  }
}

/// A float64 leaves as its bits, since MLX waits for all outputs on one stream, which may be the
/// GPU's.
mx::array as_output(const mx::array& x) {
  constexpr mx::Device::DeviceType kCpu = mx::Device::cpu;
  return x.dtype() == mx::float64 ? mx::view(mx::contiguous(x, false, kCpu), mx::int64, kCpu)
                                  : mx::contiguous(x);
}

/// MLX frees a temporary only once the GPU has used it, so a call that is queued all at once holds
/// those of many layers. These results of attention and recurrences lie far enough apart to keep
/// the GPU busy while the host waits for the one before.
std::vector<ir::ValueId> find_milestones(const ir::Graph& graph, const Schedule& schedule) {
  constexpr std::size_t kLeastBytesBetween = std::size_t{96} << 20U;
  std::vector<ir::ValueId> milestones;
  std::size_t bytes = 0;
  for (const Step& step : schedule.steps) {
    const ir::Node& node = graph[step.result];
    bytes += takes_memory(node) && !node.is<ir::Scatter>() ? node.type.bytes() : 0;
    if (node.is<ir::QuantizedMatmul, ir::GatherMatmul>() && step.note.empty()) {
      // Its weights, or their scales, are converted first.
      bytes += graph[node.inputs[1]].type.bytes() * 4;
    }
    if (step.untraced && !node.is<ir::Scatter>() && bytes >= kLeastBytesBetween) {
      milestones.push_back(step.result);
      bytes = 0;
    }
  }
  return milestones;
}

void queue_in_turn(Arrays milestones) {
  Completion earlier;
  for (mx::array& each : milestones) {
    const mx::array milestone = std::move(each);
    mx::async_eval(milestone);
    std::exchange(earlier, Completion(milestone)).wait();
  }
}

ArrayBuffer* as_ours(const BufferPtr& buffer) {
  return dynamic_cast<ArrayBuffer*>(buffer.get());
}

}  // namespace

Plan::Plan(const ir::Graph& graph, std::span<const runtime::Donation> donations, Session& session)
    : session_(&session) {
  session.worker->run([&] {
    graph_ = passes::split_broadcast_reductions(recipes::expand_composites(graph, has_kernel));
    graph_ = pad_convolutions(graph_);
    schedule_ = choose_steps(graph_, donations);
    on_gpu_ = on_gpu();
    // On its CPU, which also does any float64, MLX would call a C++ compiler at run time.
    const auto is_float64 = [](const ir::Node& node) { return node.type.dtype == DType::Float64; };
    if (on_gpu_ && std::none_of(graph_.begin(), graph_.end(), is_float64)) {
      tracer_.emplace(graph_, schedule_, session.traces);
      milestones_ = find_milestones(graph_, schedule_);
    }
  });
  for (const runtime::Donation& donation : donations) {
    if (std::ranges::count(schedule_.writes, donation.input, &PageWrite::input) == 0) {
      donated_.push_back(donation.input);
    }
  }
  for (const ir::ValueId output : graph_.outputs()) {
    require_fits({.type = graph_[output].type});
  }
  std::set<ir::ValueId> used(schedule_.results.begin(), schedule_.results.end());
  for (const Step& step : schedule_.steps) {
    const ir::Node& node = graph_[step.result];
    require_fits(node);
    if (!on_gpu_ && node.is<ir::Convolution>()) {
      require_windows_fit(graph_, node);
    }
    used.insert(step.operands.begin(), step.operands.end());
  }
  // Not on the worker, which other models would wait for while the weights load.
  for (const ir::ValueId id : used) {
    if (const auto* constant = graph_[id].as<ir::Constant>()) {
      constants_.emplace_back(id, stored(constant->weight, session.weights));
    } else if (const auto* literal = graph_[id].as<ir::Literal>()) {
      constants_.emplace_back(id, copy_to_mlx(&literal->bits, {}, to_mlx(literal->dtype)));
    }
  }
  for (const ir::Node& node : graph_) {
    if (const auto* check = node.as<ir::Check>()) {
      check_messages_.push_back(check->message);
    }
  }
}

Plan::Results Plan::build_results(std::span<const BufferPtr> inputs, Profile* profile) {
  Call call(graph_, inputs);
  for (const auto& [id, constant] : constants_) {
    call.set(id, constant);
  }
  if (tracer_ && profile == nullptr) {
    tracer_->build_all(call);
  } else {
    for (const Step& step : schedule_.steps) {
      build(step, call);
      if (profile != nullptr) {
        const auto start = KernelEvent::Clock::now();
        mx::eval(call[step.result]);
        const auto end = KernelEvent::Clock::now();
        profile->push_back({name_of(step), start, end, origins_of(graph_, step)});
      }
    }
  }
  Results results{.milestones = call[milestones_]};
  for (const ir::ValueId output : graph_.outputs()) {
    const bool is_empty = graph_[output].type.count() == 0;
    results.arrays.push_back(is_empty ? mx::zeros({0}) : as_output(call[output]));
  }
  for (const PageWrite& write : schedule_.writes) {
    results.arrays.push_back(call[write.result]);
  }
  for (const ir::ValueId passed : std::span(schedule_.results).last(check_messages_.size())) {
    results.checks.push_back(mx::all(call[passed]));
  }
  return results;
}

void Plan::require_checks_pass(const Arrays& passed) const {
  mx::eval(passed);
  for (std::size_t index = 0; index < passed.size(); ++index) {
    if (!*passed[index].data<bool>()) {
      throw InputError(check_messages_[index]);
    }
  }
}

/// Metal does not order a write after an earlier read, and a page that one step reads may be handed
/// to another sequence in the next. A step that takes its tokens from queued work follows it
/// anyway.
void Plan::wait_for_readers_of_pages(std::span<const BufferPtr> inputs) const {
  for (ir::ValueId id = 0; id < inputs.size(); ++id) {
    const ArrayBuffer* ours = as_ours(inputs[id]);
    const bool is_pool = std::ranges::count(schedule_.writes, id, &PageWrite::input) > 0;
    if (ours != nullptr && !is_pool && !ours->completion().is_reached()) {
      return;
    }
  }
  as_ours(inputs[schedule_.writes[0].input])->completion().wait();
}

std::vector<BufferPtr> Plan::to_buffers(const Arrays& results,
                                        std::span<const BufferPtr> inputs) const {
  const std::vector<ir::ValueId>& outputs = graph_.outputs();
  std::vector<BufferPtr> buffers(outputs.size());
  for (std::size_t at = 0; at < schedule_.writes.size(); ++at) {
    const PageWrite& write = schedule_.writes[at];
    const mx::array& written = results[outputs.size() + at];
    if (as_ours(inputs[write.input])->memory() != written.buffer().ptr()) {
      throw DeviceError("mlx: MLX did not write a page in place");
    }
    as_ours(inputs[write.input])->set_completion(Completion(written));
    if (const auto output = std::ranges::find(outputs, write.result); output != outputs.end()) {
      buffers[output - outputs.begin()] = inputs[write.input];
    }
  }

  // MLX returns views wherever it can, but each output must have its memory to itself.
  std::unordered_set<const void*> in_use;
  for (const BufferPtr& input : inputs) {
    in_use.insert(as_ours(input) != nullptr ? as_ours(input)->memory() : nullptr);
  }
  for (const auto& [id, constant] : constants_) {
    in_use.insert(constant.buffer().ptr());
  }
  for (std::size_t at = 0; at < outputs.size(); ++at) {
    const mx::array& result = results[at];
    if (buffers[at] != nullptr) {
      continue;
    }
    if (result.size() == 0) {
      buffers[at] = ArrayBuffer::allocate(0);
    } else if (in_use.insert(result.buffer().ptr()).second) {
      buffers[at] = std::make_shared<ArrayBuffer>(result, result.nbytes());
    } else {
      std::ranges::for_each(session_->latest, &Completion::wait);
      buffers[at] = std::make_shared<ArrayBuffer>(
          copy_to_mlx(result.data<void>(), result.shape(), result.dtype()), result.nbytes());
    }
  }
  return buffers;
}

std::vector<BufferPtr> Plan::run_on_worker(std::span<const BufferPtr> inputs, Profile* profile) {
  bound_freed_memory();
  Results results = build_results(inputs, profile);
  // The checks go first, so that a call that fails one leaves the state as it was.
  require_checks_pass(results.checks);
  for (const ir::ValueId input : donated_) {
    if (ArrayBuffer* ours = as_ours(inputs[input])) {
      ours->donate();
    }
  }
  if (!schedule_.writes.empty()) {
    wait_for_readers_of_pages(inputs);
  }
  queue_in_turn(std::move(results.milestones));
  mx::async_eval(results.arrays);
  session_->latest = std::vector<Completion>(results.arrays.begin(), results.arrays.end());
  return to_buffers(results.arrays, inputs);
}

std::vector<BufferPtr> Plan::run(std::span<const BufferPtr> inputs, runtime::Stream /*stream*/) {
  std::vector<BufferPtr> outputs;
  session_->worker->run([&] { outputs = run_on_worker(inputs, nullptr); });
  return outputs;
}

std::vector<BufferPtr> Plan::run_timed(std::span<const BufferPtr> inputs,
                                       runtime::Stream /*stream*/, Profile& profile) {
  std::vector<BufferPtr> outputs;
  session_->worker->run([&] { outputs = run_on_worker(inputs, &profile); });
  return outputs;
}

std::size_t Plan::held_bytes() const {
  // Weights are shared, and MLX frees intermediates after each call.
  return graph_.size() * sizeof(ir::Node);
}

std::string Plan::name_of(const Step& step) const {
  const ir::Node& node = graph_[step.result];
  const bool is_on_gpu = on_gpu_ && (!touches_float64(graph_, node) || only_moves_bits(node));
  return ir::text(is_on_gpu ? "mlx gpu: " : "mlx cpu: ", step.note, ir::to_string(node.op), " -> ",
                  node.type);
}

std::string Plan::describe() const {
  std::string lines;
  for (const Step& step : schedule_.steps) {
    lines += name_of(step) + "\n";
  }
  return lines;
}

}  // namespace envoi::mlx_device
