// Prints the plans of a model for the cpu and for an H100, with the source of every kernel. It
// needs no GPU. tests/compare_kernels.py compares what two commits print.

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <set>

#include "devices/cuda/blueprint.h"
#include "devices/cuda/system/compiler.h"
#include "devices/cuda/target.h"
#include "envoi/model.h"
#include "runtime/contents.h"
#include "runtime/routine.h"

namespace envoi::cuda {
namespace {

using runtime::BufferPtr;

class Zeros final : public runtime::Buffer {
 public:
  explicit Zeros(std::size_t bytes) : Buffer(std::calloc(bytes + 1, 1), bytes, Space::Host) {}
  ~Zeros() override { std::free(data()); }
};

/// Gives zeros for its outputs.
class IdlePlan final : public runtime::Plan {
 public:
  IdlePlan(const fusion::Schedule& schedule, const ir::Bindings& bindings) {
    for (const fusion::BufferId id : schedule.outputs) {
      outputs_.push_back(std::make_shared<Zeros>(schedule.buffers[id].bytes().evaluate(bindings)));
    }
  }

  std::vector<BufferPtr> run(std::span<const BufferPtr> /*inputs*/,
                             runtime::Stream /*stream*/) override {
    return outputs_;
  }
  std::vector<BufferPtr> run_timed(std::span<const BufferPtr> /*inputs*/,
                                   runtime::Stream /*stream*/, Profile& /*profile*/) override {
    return outputs_;
  }
  [[nodiscard]] std::size_t held_bytes() const override { return 0; }
  [[nodiscard]] std::string describe() const override { return {}; }

 private:
  std::vector<BufferPtr> outputs_;
};

class IdleRangePlan final : public runtime::RangePlan {
 public:
  explicit IdleRangePlan(fusion::Schedule schedule) : schedule_(std::move(schedule)) {}

  std::unique_ptr<runtime::Plan> bind(const ir::Bindings& bindings) override {
    return std::make_unique<IdlePlan>(schedule_, bindings);
  }

 private:
  fusion::Schedule schedule_;
};

/// Prints what the cuda device would compile.
class PrintingDevice final : public runtime::Device {
 public:
  explicit PrintingDevice(bool compiles) : compiles_(compiles) {}

  [[nodiscard]] Space space() const override { return Space::Host; }

  [[nodiscard]] runtime::Planning planning() const override { return runtime::Planning::Compiling; }

  [[nodiscard]] bool multiplies_float8() const override { return gpu_.has_float8(); }

  ir::Graph optimize(ir::Graph graph, const passes::Evaluator& evaluate) override {
    return cuda::optimize(graph, evaluate);
  }

  std::unique_ptr<runtime::Plan> plan(const ir::Graph& graph,
                                      std::span<const runtime::Donation> donations) override {
    ir::Conditions none;
    return plan_range(graph, donations, none)->bind({});
  }

  std::unique_ptr<runtime::RangePlan> plan_range(const ir::Graph& graph,
                                                 std::span<const runtime::Donation> donations,
                                                 ir::Conditions& conditions) override {
    const Blueprint blueprint =
        make_blueprint(graph, donations, gpu_, {4, 88}, weights_, conditions);
    print(blueprint, conditions);
    return std::make_unique<IdleRangePlan>(blueprint.schedule);
  }

  void sweep() override {}

  BufferPtr allocate(std::size_t bytes, runtime::Stream /*stream*/) override {
    return std::make_shared<Zeros>(bytes);
  }

  void copy(runtime::Buffer& /*target*/, const runtime::Buffer& /*source*/,
            runtime::Stream /*stream*/) override {}

 private:
  void print(const Blueprint& blueprint, const ir::Conditions& conditions) const {
    for (const ir::Size& size : conditions.zero()) {
      std::cout << "requires " << size << " == 0\n";
    }
    for (const ir::Size& size : conditions.nonnegative()) {
      std::cout << "requires " << size << " >= 0\n";
    }
    std::set<std::string_view> sources;
    for (const Task& task : blueprint.tasks) {
      std::cout << "task " << blueprint.summary(task, conditions.example()) << '\n';
      for (const Launch& launch : task.choices) {
        std::cout << "  kernel " << launch.name << " (" << launch.variant << "): " << launch.blocks
                  << " blocks of " << launch.threads << ", " << launch.shared_bytes << " bytes\n";
        if (sources.insert(launch.source).second) {
          std::cout << launch.source;
        }
      }
    }
    std::cout << "plan of " << blueprint.tasks.size() << " tasks and " << sources.size()
              << " kernels\n";
    if (compiles_) {
      compile(std::vector(sources.begin(), sources.end()), gpu_, DiskCache::for_user());
    }
  }

  bool compiles_;
  Gpu gpu_{.name = "H100", .capability = 90, .multiprocessors = 132, .shared_bytes = 228 << 10};
  PackedWeights weights_;
};

/// Zeros, with every dynamic size as near to `size` as it may be.
std::vector<Tensor> make_inputs(const ir::Method& method, std::int64_t size) {
  ir::Bindings bindings;
  for (const ir::Symbol& symbol : method.symbols) {
    bindings.emplace_back(std::clamp(size, symbol.min, symbol.max));
  }
  std::vector<Tensor> inputs;
  for (ir::ValueId id = 0; id < method.graph.input_count(); ++id) {
    Tensor input{method.graph[id].type.dtype};
    for (const ir::Size& extent : method.graph[id].type.shape) {
      input.shape.push_back(extent.evaluate(bindings));
    }
    const auto zeros = std::make_shared<Zeros>(ir::product(input.shape) * dtype_size(input.dtype));
    input.data = zeros->data();
    input.owner = zeros;
    inputs.push_back(std::move(input));
  }
  return inputs;
}

void print_plans(const Program& program, std::int64_t size, bool compiles) {
  const ir::Method& method = program.contents().program.methods.front();
  const std::vector<Tensor> inputs = make_inputs(method, size);
  Model model(program, {.device = "cpu", .threads = 2});
  model.run(std::span(inputs).first(method.input_names.size()));
  std::cout << "# cpu\n" << model.describe_last_run() << "# cuda\n";

  std::vector<runtime::Donation> donations;
  for (std::size_t output = 0; output < method.output_roles.size(); ++output) {
    if (method.output_roles[output].kind == ir::OutputRole::Kind::WriteInput) {
      donations.push_back({method.output_roles[output].input, output});
    }
  }
  runtime::Executor executor(std::make_unique<PrintingDevice>(compiles));
  std::vector<runtime::Array> arrays(inputs.size());
  std::ranges::transform(inputs, arrays.begin(), runtime::borrow);
  const runtime::Routine routine(method.graph, executor, donations);
  routine.run(arrays, runtime::Scope(method.symbols), nullptr);
  routine.prepare(arrays, runtime::Scope(method.symbols));
}

}  // namespace
}  // namespace envoi::cuda

int main(int count, char** arguments) try {
  if (count < 3) {
    std::cerr << "usage: envoi_print_kernels FILE DYNAMIC_SIZE [--compile]\n";
    return 2;
  }
  envoi::cuda::print_plans(envoi::Program::open(arguments[1]), std::stoll(arguments[2]), count > 3);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
