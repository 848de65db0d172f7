#include "devices/mlx/plan.h"

#include <mlx/compile.h>
#include <mlx/memory.h>
#include <mlx/transforms.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <map>
#include <unordered_set>
#include <utility>

#include "devices/mlx/operators.h"
#include "devices/mlx/padding.h"
#include "ir/infer.h"
#include "ir/print.h"
#include "passes/optimize.h"
#include "recipes/composites.h"

namespace envoi::mlx_device {
namespace {

/// The operand that is the mask or the positions.
constexpr std::size_t kLastOfAttention = 3;
/// The part of a cache that is read grows by so many keys at a time.
constexpr int kReachStep = 256;
constexpr int kLongestReach = std::numeric_limits<int>::max();

static_assert(std::endian::native == std::endian::little, "a Literal's low bytes must come first");

/// MLX's CPU does not notice when it gets no memory for a result.
void require_fits(const ir::Node& node) {
  const bool takes_memory = !node.is<ir::Broadcast, ir::Reshape, ir::Permute, ir::Slice>();
  if (takes_memory && node.type.bytes() > mx::get_memory_limit()) {
    throw DeviceError(ir::text("mlx: out of memory: ", ir::op_name(node.op), " gives ", node.type));
  }
}

std::vector<bool> find_position_sources(const ir::Graph& graph) {
  std::vector<bool> needed;
  for (ir::ValueId id = graph.size(); id-- > 0;) {
    if (graph[id].is<ir::CachedAttention>()) {
      needed.resize(graph.size());
      needed[graph[id].inputs[kLastOfAttention]] = true;
    }
    if (!needed.empty() && needed[id]) {
      for (const ir::ValueId input : graph[id].inputs) {
        needed[input] = true;
      }
    }
  }
  return needed;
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

mx::array array_of(const runtime::Buffer& buffer, const ir::Type& type) {
  const auto* ours = dynamic_cast<const ArrayBuffer*>(&buffer);
  return ours != nullptr ? ours->view(type)
                         : copy_to_mlx(buffer.data(), to_mlx(type.shape), to_mlx(type.dtype));
}

/// A float64 leaves as its bits, since MLX waits for all outputs on one stream, which may be the
/// GPU's.
mx::array as_output(const mx::array& x) {
  constexpr mx::Device::DeviceType kCpu = mx::Device::cpu;
  return x.dtype() == mx::float64 ? mx::view(mx::contiguous(x, false, kCpu), mx::int64, kCpu)
                                  : mx::contiguous(x);
}

/// MLX returns views wherever it can, but each output must have its memory to itself.
std::vector<runtime::BufferPtr> to_own_buffers(const Arrays& outputs,
                                               std::unordered_set<const void*> memory_in_use) {
  std::vector<runtime::BufferPtr> buffers;
  for (const mx::array& output : outputs) {
    if (output.size() == 0) {
      buffers.push_back(ArrayBuffer::allocate(0));
      continue;
    }
    const bool is_unshared = memory_in_use.insert(output.buffer().ptr()).second;
    buffers.push_back(std::make_shared<ArrayBuffer>(
        is_unshared ? output : copy_to_mlx(output.data<void>(), output.shape(), output.dtype()),
        output.nbytes()));
  }
  return buffers;
}

}  // namespace

Plan::Plan(const ir::Graph& graph, std::span<const runtime::Donation> donations,
           WeightCache& weights, Worker& worker)
    : worker_(&worker), is_donated_(graph.input_count(), false) {
  worker.run([&] {
    graph_ = passes::split_broadcast_reductions(recipes::expand_composites(graph, has_kernel));
    graph_ = pad_convolutions(std::move(graph_));
    roundings_ = choose_roundings(graph_);
    on_gpu_ = on_gpu();
    function_ = [this](const Arrays& sources) { return trace(sources); };
    // On its CPU, which also does any float64, MLX would call a C++ compiler at run time.
    const auto is_float64 = [](const ir::Node& node) { return node.type.dtype == DType::Float64; };
    if (on_gpu_ && std::none_of(graph_.begin(), graph_.end(), is_float64)) {
      function_ = mx::compile(function_);
    }
  });
  for (const runtime::Donation& donation : donations) {
    is_donated_[donation.input] = true;
  }
  // Not on the worker: reading a folded weight runs another plan.
  for (const ir::Node& node : graph_) {
    require_fits(node);
    if (!on_gpu_ && node.is<ir::Convolution>()) {
      require_windows_fit(graph_, node);
    }
    if (const auto* constant = node.as<ir::Constant>()) {
      constants_.push_back(stored(constant->weight, weights));
    } else if (const auto* literal = node.as<ir::Literal>()) {
      constants_.push_back(copy_to_mlx(&literal->bits, {}, to_mlx(literal->dtype)));
    } else if (const auto* check = node.as<ir::Check>()) {
      check_messages_.push_back(check->message);
    } else if (node.is<ir::QuantizedMatmul>()) {
      add_affine(node, weights);
    }
  }
  feeds_positions_ = find_position_sources(graph_);
}

void Plan::add_affine(const ir::Node& node, WeightCache& weights) {
  WeightCache::Key key;
  Arrays parts;
  for (const ir::ValueId input : std::span(node.inputs).subspan(2)) {
    key.weights.push_back(graph_[input].as<ir::Constant>()->weight);
    parts.push_back(stored(key.weights.back(), weights));
  }
  worker_->run([&] {
    const AffineForm form = affine_form(graph_, node);
    key.form = form.numbers();
    const Arrays affine = weights.find_or_make(key, [&] { return scales_and_biases(form, parts); });
    constants_.insert(constants_.end(), affine.begin(), affine.end());
  });
}

bool Plan::takes_in_matmul(const ir::Node& node) const {
  return !node.inputs.empty() && roundings_[node.inputs[0]] == Rounding::InSum;
}

mx::array Plan::result_of(ir::ValueId id, const Arrays& operands, const Arrays& values) const {
  const ir::Node& node = graph_[id];
  if (touches_float64(graph_, node)) {
    return compute_in_float64(node, operands);
  }
  const mx::Dtype dtype = to_mlx(node.type.dtype);
  if (takes_in_matmul(node)) {
    const std::vector<ir::ValueId>& factors = graph_[node.inputs[0]].inputs;
    return mx::astype(matmul_and_add({values[factors[0]], values[factors[1]], operands[1]}), dtype);
  }
  const mx::array result = compute(node, operands);
  return roundings_[id] == Rounding::Later ? result : mx::astype(result, dtype);
}

Arrays Plan::build(const Arrays& sources, const std::vector<bool>& wanted, Profile* profile) const {
  const mx::array placeholder(false);
  Arrays values;
  values.reserve(graph_.size());
  auto source = sources.begin();
  for (const ir::Node& node : graph_) {
    Arrays operands;
    for (ir::ValueId input : node.inputs) {
      const bool is_mask = node.is<ir::Attention>() && operands.size() == kLastOfAttention;
      if (is_mask && graph_[input].is<ir::Broadcast>()) {
        input = graph_[input].inputs[0];
      }
      operands.push_back(values[input]);
    }
    if (node.is<ir::QuantizedMatmul>()) {
      operands.insert(operands.end(), source, source + 2);
      source += 2;
    } else if (node.is<ir::CachedAttention>()) {
      operands.push_back(sources.back());
    }
    if (node.is<ir::Input, ir::Constant, ir::Literal>()) {
      values.push_back(*source++);
    } else if (node.is<ir::Check>()) {
      values.push_back(operands[0]);
    } else if (const ir::ValueId id = values.size();
               !wanted[id] || roundings_[id] == Rounding::InSum) {
      values.push_back(placeholder);
    } else {
      values.push_back(result_of(id, operands, values));
      if (profile != nullptr) {
        const auto start = KernelEvent::Clock::now();
        mx::eval(values.back());
        const auto end = KernelEvent::Clock::now();
        profile->push_back({name_of(node), start, end});
      }
    }
  }
  return values;
}

mx::array Plan::measure_reach(const Arrays& sources) const {
  // Until it is known, any attention that positions depend on takes all of its keys.
  Arrays all_sources = sources;
  all_sources.push_back(mx::zeros({kLongestReach}, mx::bool_));
  const Arrays values = build(all_sources, feeds_positions_);
  std::map<ir::ValueId, mx::array> positions;
  for (const ir::Node& node : graph_) {
    if (node.is<ir::CachedAttention>()) {
      positions.try_emplace(node.inputs[kLastOfAttention], values[node.inputs[kLastOfAttention]]);
    }
  }
  std::int64_t last = 0;
  for (const auto& [id, value] : positions) {
    last = std::max(last, mx::max(value, mx::Device::cpu).item<std::int64_t>());
  }
  const std::int64_t steps = std::min<std::int64_t>(last, kLongestReach) / kReachStep + 1;
  return mx::zeros({to_int(std::min<std::int64_t>(steps * kReachStep, kLongestReach))}, mx::bool_);
}

Arrays Plan::trace(const Arrays& sources, Profile* profile) const {
  const Arrays values = build(sources, std::vector<bool>(graph_.size(), true), profile);
  Arrays results;
  for (const ir::ValueId output : graph_.outputs()) {
    const ir::Type& type = graph_[output].type;
    require_fits({.type = type});
    results.push_back(type.count() == 0 ? mx::zeros({0}) : as_output(values[output]));
  }
  for (const ir::Node& node : graph_) {
    if (node.is<ir::Check>()) {
      results.push_back(mx::all(values[node.inputs[1]]));
    }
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

std::vector<runtime::BufferPtr> Plan::run_on_worker(std::span<const runtime::BufferPtr> inputs,
                                                    Profile* profile) {
  Arrays sources;
  std::vector<ArrayBuffer*> donated;
  std::unordered_set<const void*> memory_in_use;
  for (ir::ValueId id = 0; id < graph_.input_count(); ++id) {
    const ir::Type& type = graph_[id].type;
    sources.push_back(type.count() == 0 ? mx::array(false) : array_of(*inputs[id], type));
    if (auto* ours = dynamic_cast<ArrayBuffer*>(inputs[id].get()); ours && is_donated_[id]) {
      donated.push_back(ours);
    } else if (ours != nullptr) {
      memory_in_use.insert(sources.back().buffer().ptr());
    }
  }
  for (const mx::array& constant : constants_) {
    sources.push_back(constant);
    memory_in_use.insert(constant.buffer().ptr());
  }

  if (!feeds_positions_.empty()) {
    sources.push_back(measure_reach(sources));
  }
  Arrays outputs = profile == nullptr ? function_(sources) : trace(sources, profile);
  sources.clear();
  // The checks go first, so that a call that fails one leaves the state as it was.
  const auto first_check = outputs.begin() + std::ssize(graph_.outputs());
  require_checks_pass({first_check, outputs.end()});
  outputs.erase(first_check, outputs.end());
  for (ArrayBuffer* buffer : donated) {
    buffer->donate();
  }
  mx::eval(outputs);
  return to_own_buffers(outputs, std::move(memory_in_use));
}

std::vector<runtime::BufferPtr> Plan::run(std::span<const runtime::BufferPtr> inputs,
                                          runtime::Stream /*stream*/) {
  std::vector<runtime::BufferPtr> outputs;
  worker_->run([&] { outputs = run_on_worker(inputs, nullptr); });
  return outputs;
}

std::vector<runtime::BufferPtr> Plan::run_timed(std::span<const runtime::BufferPtr> inputs,
                                                runtime::Stream /*stream*/, Profile& profile) {
  std::vector<runtime::BufferPtr> outputs;
  worker_->run([&] { outputs = run_on_worker(inputs, &profile); });
  return outputs;
}

std::size_t Plan::held_bytes() const {
  // Weights are shared, and MLX frees intermediates after each call.
  return graph_.size() * sizeof(ir::Node);
}

std::string Plan::name_of(const ir::Node& node) const {
  const bool is_on_gpu = on_gpu_ && (!touches_float64(graph_, node) || only_moves_bits(node));
  return ir::text(is_on_gpu ? "mlx gpu: " : "mlx cpu: ", takes_in_matmul(node) ? "matmul + " : "",
                  ir::to_string(node.op), " -> ", node.type);
}

std::string Plan::describe() const {
  std::string lines;
  for (ir::ValueId id = 0; id < graph_.size(); ++id) {
    const ir::Node& node = graph_[id];
    if (!node.is<ir::Input, ir::Constant, ir::Literal>() && roundings_[id] != Rounding::InSum) {
      lines += name_of(node) + "\n";
    }
  }
  return lines;
}

}  // namespace envoi::mlx_device
