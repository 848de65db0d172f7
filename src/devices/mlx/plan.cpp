#include "devices/mlx/plan.h"

#include <mlx/compile.h>
#include <mlx/memory.h>
#include <mlx/transforms.h>

#include <bit>
#include <unordered_set>

#include "devices/mlx/operators.h"
#include "ir/print.h"
#include "recipes/composites.h"

namespace envoi::mlx_device {
namespace {

constexpr std::size_t kAttentionMask = 3;

static_assert(std::endian::native == std::endian::little, "a Literal's low bytes must come first");

/// MLX's CPU does not notice when it gets no memory for a result.
void require_fits(const ir::Node& node) {
  const bool takes_memory = !node.is<ir::Broadcast, ir::Reshape, ir::Permute, ir::Slice>();
  if (takes_memory && node.type.bytes() > mx::get_memory_limit()) {
    throw DeviceError(ir::text("mlx: out of memory: ", ir::op_name(node.op), " gives ", node.type));
  }
}

mx::array array_of(const runtime::Buffer& buffer, const ir::Type& type) {
  const auto* ours = dynamic_cast<const ArrayBuffer*>(&buffer);
  return ours != nullptr ? ours->view(type)
                         : copy_to_mlx(buffer.data(), to_mlx(type.shape), to_mlx(type.dtype));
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
    graph_ = recipes::expand_composites(graph, has_kernel);
    on_gpu_ = on_gpu();
    function_ = [this](const Arrays& sources) { return trace(sources); };
    // On its CPU, MLX would call a C++ compiler at run time.
    if (on_gpu_) {
      function_ = mx::compile(function_);
    }
  });
  for (const runtime::Donation& donation : donations) {
    is_donated_[donation.input] = true;
  }
  // Not on the worker: reading a folded weight runs another plan.
  for (const ir::Node& node : graph_) {
    require_fits(node);
    if (const auto* constant = node.as<ir::Constant>()) {
      weights_.push_back(weights.get(constant->weight));
      constants_.push_back(weights_.back()->array);
    } else if (const auto* literal = node.as<ir::Literal>()) {
      constants_.push_back(copy_to_mlx(&literal->bits, {}, to_mlx(literal->dtype)));
    } else if (const auto* check = node.as<ir::Check>()) {
      check_messages_.push_back(check->message);
    }
  }
}

Arrays Plan::trace(const Arrays& sources) const {
  Arrays values;
  Arrays passed;
  values.reserve(graph_.size());
  auto source = sources.begin();
  for (const ir::Node& node : graph_) {
    Arrays operands;
    for (ir::ValueId input : node.inputs) {
      const bool is_mask = node.is<ir::Attention>() && operands.size() == kAttentionMask;
      if (is_mask && graph_[input].is<ir::Broadcast>()) {
        input = graph_[input].inputs[0];
      }
      operands.push_back(values[input]);
    }
    if (node.is<ir::Input, ir::Constant, ir::Literal>()) {
      values.push_back(*source++);
    } else if (node.is<ir::Check>()) {
      values.push_back(operands[0]);
      passed.push_back(mx::all(operands[1]));
    } else {
      values.push_back(compute(node, operands));
    }
  }

  Arrays results;
  for (const ir::ValueId output : graph_.outputs()) {
    const ir::Type& type = graph_[output].type;
    require_fits({.type = type});
    results.push_back(type.count() == 0 ? mx::zeros({0}) : mx::contiguous(values[output]));
  }
  results.insert(results.end(), passed.begin(), passed.end());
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

std::vector<runtime::BufferPtr> Plan::run_on_worker(std::span<const runtime::BufferPtr> inputs) {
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

  Arrays outputs = function_(sources);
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
  worker_->run([&] { outputs = run_on_worker(inputs); });
  return outputs;
}

std::size_t Plan::held_bytes() const {
  // Weights are shared, and MLX frees intermediates after each call.
  return graph_.size() * sizeof(ir::Node);
}

std::string Plan::describe() const {
  std::string lines;
  for (const ir::Node& node : graph_) {
    if (!node.is<ir::Input, ir::Constant, ir::Literal>()) {
      lines += ir::text(on_gpu_ ? "mlx gpu: " : "mlx cpu: ", ir::to_string(node.op), " -> ",
                        node.type, "\n");
    }
  }
  return lines;
}

}  // namespace envoi::mlx_device
