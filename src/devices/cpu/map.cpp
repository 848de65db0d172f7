#include "devices/cpu/map.h"

#include <utility>
#include <vector>

#include "devices/cpu/steps/grid.h"
#include "devices/cpu/target.h"
#include "devices/cpu/thread_pool.h"
#include "devices/cpu/tile/runner.h"

namespace envoi::cpu {
namespace {

/// A program that is built for so many elements takes no shortcut that fewer would allow.
constexpr std::int64_t kLongest = std::int64_t{1} << 40;

class CpuMap : public runtime::Map {
 public:
  CpuMap(fusion::Schedule schedule, Resources& resources)
      : resources_(resources),
        schedule_(std::move(schedule)),
        longest_(bound::bind(schedule_, length_)),
        addresses_(schedule_.buffers.size()),
        planner_{longest_, resources.kernels, resources.weights, resources.threads, addresses_},
        program_(longest_.steps[0].body, planner_) {
    for (Operation& operation : program_.operations) {
      if (operation.kind == Operation::Kind::Load) {
        loads_.push_back(&operation);
      }
    }
  }

  runtime::BufferPtr run(std::span<const void* const> inputs, std::int64_t length) override {
    length_[0] = length;
    for (std::size_t input = 0; input < inputs.size(); ++input) {
      addresses_[input] = static_cast<std::byte*>(const_cast<void*>(inputs[input]));
    }
    // A load reads whole blocks in place only where its buffer is long enough.
    for (Operation* load : loads_) {
      load->extent = schedule_.buffers[load->address.buffer].count.evaluate(length_);
    }
    const fusion::Buffer& target = schedule_.buffers[schedule_.outputs[0]];
    runtime::BufferPtr result =
        resources_.buffers->allocate(target.count.evaluate(length_) * dtype_size(target.dtype));
    addresses_[schedule_.outputs[0]] = static_cast<std::byte*>(result->data());

    const fusion::Kernel& kernel = schedule_.steps[0].body;
    compute({0, 0, kernel.rows.evaluate(length_), kernel.columns.evaluate(length_)});
    return result;
  }

 private:
  void compute(const Box& area) {
    program_.expect_elements(area.count());
    const std::size_t thread_bytes = planner_.each_thread.bytes();
    Call call{addresses_.data(), nullptr,
              resources_.reserve_arena(thread_bytes * resources_.threads), thread_bytes};
    if (area.count() <= program_.capacity) {
      TileRunner(program_, call, 0).store(area);
      return;
    }
    const Grid tiles(area.rows, area.columns, program_.tile_for(area.columns));
    const double cycles = program_.cycles_per_element * static_cast<double>(area.count());
    parallel(planner_.threads_for(cycles), tiles.size(), [&](Tasks& tasks) {
      TileRunner runner(program_, call, tasks.thread());
      while (const auto task = tasks.next()) {
        runner.store(tiles[*task]);
      }
    });
  }

  Resources& resources_;
  ir::Bindings length_ = {kLongest};
  fusion::Schedule schedule_;
  bound::Schedule longest_;
  std::vector<std::byte*> addresses_;
  Planner planner_;
  TileProgram program_;
  std::vector<Operation*> loads_;
};

}  // namespace

std::unique_ptr<runtime::Map> make_map(const ir::Graph& graph, Resources& resources) {
  fusion::Schedule schedule = make_schedule(graph, {}, Steps::Fewest);
  if (schedule.steps.size() != 1 || schedule.steps[0].anchor) {
    return nullptr;
  }
  return std::make_unique<CpuMap>(std::move(schedule), resources);
}

}  // namespace envoi::cpu
