#include "budget.h"

#include <cstdlib>
#include <new>
#include <utility>

#include "ir/infer.h"
#include "runtime/drivers.h"

namespace envoi::fuzz {
namespace {

constexpr std::size_t kLargestBlock = std::size_t{64} << 20U;
/// In the units of ir::count_operations.
constexpr double kBudget = 1 << 23;
/// What a run costs however small it is. It ends a loop after some dozens of turns.
constexpr double kCostOfRun = kBudget / 128;

double budget = kBudget;

void spend(double cost) {
  if (cost > budget) {
    throw DeviceError("the fuzzer's budget is spent");
  }
  budget -= cost;
}

class MeteredPlan : public runtime::Plan {
 public:
  MeteredPlan(std::unique_ptr<Plan> plan, double cost) : plan_(std::move(plan)), cost_(cost) {}

  std::vector<runtime::BufferPtr> run(std::span<const runtime::BufferPtr> inputs,
                                      runtime::Stream stream) override {
    spend(cost_);
    return plan_->run(inputs, stream);
  }

  std::vector<runtime::BufferPtr> run_timed(std::span<const runtime::BufferPtr> inputs,
                                            runtime::Stream stream, Profile& profile) override {
    spend(cost_);
    return plan_->run_timed(inputs, stream, profile);
  }

  [[nodiscard]] std::size_t held_bytes() const override { return plan_->held_bytes(); }
  [[nodiscard]] std::string describe() const override { return plan_->describe(); }

 private:
  std::unique_ptr<Plan> plan_;
  double cost_;
};

class MeteredDevice : public runtime::Device {
 public:
  explicit MeteredDevice(std::unique_ptr<Device> device) : device_(std::move(device)) {}

  [[nodiscard]] Space space() const override { return device_->space(); }

  ir::Graph optimize(ir::Graph graph, const passes::Evaluator& evaluate) override {
    return device_->optimize(std::move(graph), evaluate);
  }

  std::unique_ptr<runtime::Plan> plan(const ir::Graph& graph,
                                      std::span<const runtime::Donation> donations) override {
    double cost = kCostOfRun;
    for (const ir::Node& node : graph) {
      const double operations = count_operations(graph, node, node.type.shape);
      cost += operations;
      // Planning packs the weights.
      spend(node.is<ir::Constant>() ? operations : 0);
    }
    spend(kCostOfRun);
    return std::make_unique<MeteredPlan>(device_->plan(graph, donations), cost);
  }

  void sweep() override { device_->sweep(); }

  runtime::BufferPtr allocate(std::size_t bytes, runtime::Stream stream) override {
    spend(static_cast<double>(bytes));
    return device_->allocate(bytes, stream);
  }

  void copy(runtime::Buffer& target, const runtime::Buffer& source,
            runtime::Stream stream) override {
    device_->copy(target, source, stream);
  }

 private:
  std::unique_ptr<Device> device_;
};

}  // namespace

void renew_budget() {
  budget = kBudget;
}

}  // namespace envoi::fuzz

/// The dynamic linker prefers this to the core's own.
std::unique_ptr<envoi::runtime::Device> envoi::runtime::open_device(const std::string& /*name*/,
                                                                    const DeviceOptions& options) {
  return std::make_unique<fuzz::MeteredDevice>(envoi_driver()->open(options));
}

// AddressSanitizer's own operator new ends the process where the real one throws.
void* operator new(std::size_t bytes) {
  void* memory = bytes <= envoi::fuzz::kLargestBlock ? std::malloc(bytes) : nullptr;
  if (memory == nullptr) {
    throw std::bad_alloc();
  }
  return memory;
}

void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return bytes <= envoi::fuzz::kLargestBlock ? std::malloc(bytes) : nullptr;
}

void operator delete(void* memory) noexcept {
  std::free(memory);
}

void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}
