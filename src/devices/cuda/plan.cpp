#include "devices/cuda/plan.h"

#include <algorithm>
#include <optional>
#include <sstream>

#include "devices/cuda/loaded_blueprint.h"
#include "devices/cuda/sequence.h"

namespace envoi::cuda {
namespace {

using fusion::BufferId;
using fusion::BufferKind;
using runtime::BufferPtr;

/// Recording costs about as much as launching one by one for so many calls does.
constexpr int kRunsToRecord = 8;

struct Library {
  std::string_view name;
  std::unique_ptr<LibraryCall> (*make_call)(const bound::Step& step);
};

Library library_of(Route route) {
  if (route == Route::Cufft) {
    return {"cuFFT", make_cufft_call};
  }
  return route == Route::Cublas ? Library{"cuBLASLt", make_cublas_call}
                                : Library{"cuDNN", make_cudnn_call};
}

KernelEvent::Clock::duration time_between(const OwnedEvent& start, const OwnedEvent& end) {
  float milliseconds = 0;
  check(driver().cuEventElapsedTime(&milliseconds, start.get(), end.get()), "time a kernel");
  return std::chrono::round<KernelEvent::Clock::duration>(
      std::chrono::duration<double, std::milli>(milliseconds));
}

std::size_t cheapest(const Choices& choices, const ir::Bindings& bindings) {
  if (choices.size() == 1) {
    return 0;
  }
  const auto cost = [&](const Launch& launch) { return launch.cost(bindings); };
  return std::ranges::min_element(choices, {}, cost) - choices.begin();
}

/// The layers of a model repeat, and choosing a library's algorithm takes longer than its launch.
class LibraryCalls {
 public:
  std::shared_ptr<const LibraryCall> make(Route route, bound::Step step) {
    const auto is_alike = [&](const Made& made) {
      return route == Route::Cublas && route_of(made.step) == route &&
             made.step.result == step.result &&
             std::ranges::equal(made.step.operands, step.operands, has_same_layout);
    };
    if (const auto known = std::ranges::find_if(made_, is_alike); known != made_.end()) {
      return known->call;
    }
    std::shared_ptr<const LibraryCall> call = library_of(route).make_call(step);
    made_.push_back({std::move(step), call});
    return call;
  }

 private:
  struct Made {
    bound::Step step;
    std::shared_ptr<const LibraryCall> call;
  };

  static bool has_same_layout(const bound::View& left, const bound::View& right) {
    return left.dtype == right.dtype && left.offset == right.offset && left.dims == right.dims &&
           left.strides == right.strides;
  }

  std::vector<Made> made_;
};

/// A buffer whose address changes from call to call.
struct Port {
  BufferId buffer;
  std::size_t bytes;
};

class CudaPlan final : public runtime::Plan {
 public:
  /// There are no bindings if the blueprint's sizes are literals.
  CudaPlan(std::shared_ptr<LoadedBlueprint> loaded, ir::Bindings bindings)
      : loaded_(std::move(loaded)),
        session_(loaded_->session),
        schedule_(loaded_->blueprint.schedule),
        bindings_(std::move(bindings)),
        arena_(loaded_->memory.place(bindings_)),
        book_(loaded_->start_book()),
        checking_(session_.gpu.overlaps_launches()),
        rest_(session_.gpu.overlaps_launches()),
        runs_until_recorded_(bindings_.empty() ? 0 : kRunsToRecord) {
    find_ports();
    LibraryCalls library_calls;
    for (std::size_t position = 0; position < loaded_->blueprint.tasks.size(); ++position) {
      Sequence& sequence = position < loaded_->checking_tasks ? checking_ : rest_;
      const Task& task = loaded_->blueprint.tasks[position];
      if (task.choices.empty()) {
        add_library_call(task, library_calls, sequence);
      } else {
        add_kernel(task, loaded_->modules[position], sequence);
      }
    }
  }

  CudaPlan(const CudaPlan&) = delete;
  CudaPlan& operator=(const CudaPlan&) = delete;

  ~CudaPlan() override {
    // cuFFT frees its tables on the current GPU.
    const ContextScope scope(session_.context);
    checking_ = Sequence(false);
    rest_ = Sequence(false);
  }

  std::vector<BufferPtr> run(std::span<const BufferPtr> inputs, runtime::Stream on) override {
    auto* const stream = static_cast<CUstream>(on);
    return run_sequences(inputs, stream,
                         [&](Sequence& sequence) { sequence.launch(book_, stream); });
  }

  std::vector<BufferPtr> run_timed(std::span<const BufferPtr> inputs, runtime::Stream on,
                                   Profile& profile) override {
    const ContextScope scope(session_.context);
    auto* const stream = static_cast<CUstream>(on);
    KernelEvent::Clock::time_point origin;
    std::vector<OwnedEvent> marks;
    std::vector<BufferPtr> outputs = run_sequences(inputs, stream, [&](Sequence& sequence) {
      if (marks.empty()) {
        // An idle stream reaches the mark at once, which ties the GPU's clock to the host's.
        synchronize(stream);
        origin = KernelEvent::Clock::now();
        add_mark(stream, marks);
      }
      sequence.launch_marked(book_, stream, marks);
    });
    synchronize(stream);
    std::istringstream names(describe());
    KernelEvent event{.end = origin};
    for (std::size_t mark = 1; mark < marks.size(); ++mark) {
      std::getline(names, event.name);
      event.debug_handles = loaded_->blueprint.origins(*launched_[mark - 1].first);
      event.start = event.end;
      event.end = origin + time_between(marks.front(), marks[mark]);
      profile.push_back(event);
    }
    return outputs;
  }

  /// An estimate for the graph and the libraries' tables. The arena and the weights are the
  /// session's.
  [[nodiscard]] std::size_t held_bytes() const override {
    constexpr std::size_t kKernelBytes = 2 << 10;
    constexpr std::size_t kTransformBytes = 4 << 20;
    return launched_.size() * kKernelBytes + transforms_ * kTransformBytes;
  }

  [[nodiscard]] std::string describe() const override {
    const Blueprint& blueprint = loaded_->blueprint;
    std::string lines;
    for (const auto& [task, launch] : launched_) {
      const std::string_view method =
          launch != nullptr ? launch->variant : library_of(blueprint.route(*task)).name;
      lines += ir::text(blueprint.summary(*task, bindings_),
                        method.empty() ? "" : ir::text(" (", method, ")"),
                        bindings_.empty() ? "" : runtime::RangePlan::kRangeNote, "\n");
    }
    return lines;
  }

 private:
  void find_ports() {
    for (BufferId id = 0; id < std::ssize(schedule_.buffers); ++id) {
      if (loaded_->is_port(id)) {
        const std::size_t bytes = schedule_.buffers[id].bytes().evaluate(bindings_);
        ports_.push_back({id, bytes});
      }
    }
    for (const BufferId id : schedule_.outputs) {
      output_ports_.push_back(std::ranges::find(ports_, id, &Port::buffer) - ports_.begin());
    }
  }

  void add_kernel(const Task& task, const std::vector<ModulePtr>& modules, Sequence& sequence) {
    const std::size_t choice = cheapest(task.choices, bindings_);
    const Launch& launch = task.choices[choice];
    if (launch.blocks.evaluate(bindings_) == 0) {
      return;
    }
    const auto is_port = [&](const Address& address) { return loaded_->is_port(address.buffer); };
    sequence.add(KernelCall(*modules[choice], launch, bindings_),
                 std::ranges::any_of(launch.arguments, is_port));
    workspace_bytes_ =
        std::max<std::size_t>(workspace_bytes_, launch.workspace_bytes.evaluate(bindings_));
    launched_.emplace_back(&task, &launch);
  }

  void add_library_call(const Task& task, LibraryCalls& library_calls, Sequence& sequence) {
    const bound::Step step = bound::bind(schedule_.steps[task.step], bindings_);
    const auto place_of = [](const bound::View& view) {
      return PlacedLibraryCall::Place{view.buffer, view.offset * dtype_size(view.dtype)};
    };
    const PlacedLibraryCall placed{.call = library_calls.make(route_of(step), step),
                                   .left = place_of(step.operands.front()),
                                   .right = place_of(step.operands.back()),
                                   .result = {step.target(), 0}};
    sequence.add(placed, loaded_->is_port(placed.left.buffer) ||
                             loaded_->is_port(placed.right.buffer) ||
                             loaded_->is_port(step.target()));
    workspace_bytes_ = std::max(workspace_bytes_, placed.call->workspace_bytes());
    transforms_ += route_of(step) == Route::Cufft ? 1 : 0;
    launched_.emplace_back(&task, nullptr);
  }

  template <class LaunchSequence>
  std::vector<BufferPtr> run_sequences(std::span<const BufferPtr> inputs, CUstream stream,
                                       const LaunchSequence& launch) {
    const ContextScope scope(session_.context);
    const auto turn = session_.take_turn();
    session_.begin_work(stream);
    std::vector<BufferPtr> buffers;
    buffers.reserve(ports_.size());
    for (const Port& port : ports_) {
      const fusion::Buffer& buffer = schedule_.buffers[port.buffer];
      buffers.push_back(buffer.kind == BufferKind::Input
                            ? aligned_input(inputs[buffer.input], stream)
                            : session_.allocator->allocate_buffer(port.bytes, stream));
      book_.buffers[port.buffer] = address_of(buffers.back()->data());
    }
    place_and_record();

    Faults& faults = loaded_->faults;
    if (!checking_.empty()) {
      launch(checking_);
      faults.mark(stream);
    }
    launch(rest_);
    session_.end_work(stream);
    if (const std::string* message = faults.await()) {
      faults.clear();
      check(driver().cuMemsetD8Async(book_.failed, 0, sizeof(int), stream), "clear memory");
      session_.end_work(stream);
      throw InputError(*message);
    }

    std::vector<BufferPtr> outputs;
    outputs.reserve(output_ports_.size());
    for (const std::size_t port : output_ports_) {
      outputs.push_back(buffers[port]);
    }
    return outputs;
  }

  void place_and_record() {
    const std::size_t bytes = aligned(arena_.bytes) + workspace_bytes_;
    const CUdeviceptr start = bytes == 0 ? 0 : session_.reserve_arena(bytes);
    if (start != arena_start_) {
      for (std::size_t id = 0; id < book_.buffers.size(); ++id) {
        if (schedule_.buffers[id].kind == BufferKind::Temporary) {
          book_.buffers[id] = start + arena_.offsets[id];
        }
      }
      book_.workspace = start + aligned(arena_.bytes);
      checking_.place(book_);
      rest_.place(book_);
      arena_start_ = start;
      is_recorded_ = false;
    }
    if (runs_until_recorded_ > 0) {
      --runs_until_recorded_;
    } else if (!is_recorded_) {
      checking_.record(book_, session_.idle_stream());
      rest_.record(book_, session_.idle_stream());
      is_recorded_ = true;
    }
  }

  BufferPtr aligned_input(const BufferPtr& input, CUstream stream) {
    if (address_of(input->data()) % kOperandAlignment == 0 || input->bytes() == 0) {
      return input;
    }
    BufferPtr copy = session_.allocator->allocate_buffer(input->bytes(), stream);
    check(driver().cuMemcpyDtoDAsync(address_of(copy->data()), address_of(input->data()),
                                     input->bytes(), stream),
          "copy an input");
    return copy;
  }

  std::shared_ptr<LoadedBlueprint> loaded_;
  Session& session_;
  const fusion::Schedule& schedule_;
  ir::Bindings bindings_;
  fusion::Arena arena_;
  std::size_t workspace_bytes_ = 0;
  std::optional<CUdeviceptr> arena_start_;
  AddressBook book_;
  std::vector<Port> ports_;
  std::vector<std::size_t> output_ports_;
  /// A call waits for the first of these, and returns while the second runs.
  Sequence checking_;
  Sequence rest_;
  int runs_until_recorded_;
  bool is_recorded_ = false;
  /// Each task that these sizes need, and its kernel unless a library runs it.
  std::vector<std::pair<const Task*, const Launch*>> launched_;
  std::size_t transforms_ = 0;
};

class CudaRangePlan final : public runtime::RangePlan {
 public:
  explicit CudaRangePlan(std::shared_ptr<LoadedBlueprint> loaded) : loaded_(std::move(loaded)) {}

  std::unique_ptr<runtime::Plan> bind(const ir::Bindings& bindings) override {
    const ContextScope scope(loaded_->session.context);
    return std::make_unique<CudaPlan>(loaded_, bindings);
  }

 private:
  std::shared_ptr<LoadedBlueprint> loaded_;
};

}  // namespace

std::unique_ptr<runtime::Plan> make_plan(Session& session, Blueprint blueprint) {
  return std::make_unique<CudaPlan>(
      std::make_shared<LoadedBlueprint>(session, std::move(blueprint), ir::Bindings()),
      ir::Bindings());
}

std::unique_ptr<runtime::RangePlan> make_range_plan(Session& session, Blueprint blueprint,
                                                    const ir::Bindings& example) {
  return std::make_unique<CudaRangePlan>(
      std::make_shared<LoadedBlueprint>(session, std::move(blueprint), example));
}

}  // namespace envoi::cuda
