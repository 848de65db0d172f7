#include "devices/cuda/plan.h"

#include <algorithm>
#include <optional>
#include <sstream>

#include "devices/cuda/sequence.h"
#include "devices/cuda/tuner.h"
#include "fusion/memory.h"

namespace envoi::cuda {
namespace {

using fusion::BufferId;
using runtime::BufferPtr;
using BufferKind = fusion::Buffer::Kind;

/// Kernels read their inputs in packs of this many bytes.
constexpr std::size_t kInputAlignment = 16;

using LibraryCalls = std::vector<std::unique_ptr<LibraryCall>>;

struct Library {
  std::string_view name;
  std::unique_ptr<LibraryCall> (*make_call)(const fusion::Step& step);
};

Library library_of(Route route) {
  if (route == Route::Cufft) {
    return {"cuFFT", make_cufft_call};
  }
  return route == Route::Cublas ? Library{"cuBLASLt", make_cublas_call}
                                : Library{"cuDNN", make_cudnn_call};
}

/// A call for each task, which is null where the task is a kernel.
LibraryCalls make_library_calls(const Blueprint& blueprint) {
  LibraryCalls calls;
  for (const Task& task : blueprint.tasks) {
    const fusion::Step& step = blueprint.schedule.steps[task.step];
    calls.push_back(task.choices.empty() ? library_of(task.route).make_call(step) : nullptr);
  }
  return calls;
}

std::size_t workspace_bytes(const Blueprint& blueprint, const LibraryCalls& library_calls) {
  std::size_t bytes = 0;
  for (std::size_t position = 0; position < blueprint.tasks.size(); ++position) {
    for (const Launch& launch : blueprint.tasks[position].choices) {
      bytes = std::max(bytes, launch.workspace_bytes);
    }
    if (library_calls[position] != nullptr) {
      bytes = std::max(bytes, library_calls[position]->workspace_bytes());
    }
  }
  return bytes;
}

/// How many tasks there are up to the last one that can fail.
std::size_t count_checking_tasks(const Blueprint& blueprint) {
  const auto can_fail = [](const Task& task) {
    return !task.choices.empty() &&
           std::ranges::count(task.choices[0].arguments, Address::Kind::Faults, &Address::kind) > 0;
  };
  return blueprint.tasks.rend() -
         std::find_if(blueprint.tasks.rbegin(), blueprint.tasks.rend(), can_fail);
}

KernelEvent::Clock::duration time_between(const OwnedEvent& start, const OwnedEvent& end) {
  float milliseconds = 0;
  check(driver().cuEventElapsedTime(&milliseconds, start.get(), end.get()), "time a kernel");
  return std::chrono::round<KernelEvent::Clock::duration>(
      std::chrono::duration<double, std::milli>(milliseconds));
}

/// A flag in host memory for each of a schedule's messages, which kernels set.
class Faults {
 public:
  explicit Faults(std::vector<std::string> messages) : messages_(std::move(messages)) {
    if (!messages_.empty()) {
      void* flags = nullptr;
      check(driver().cuMemHostAlloc(&flags, messages_.size() * sizeof(int),
                                    CU_MEMHOSTALLOC_DEVICEMAP),
            "allocate host memory");
      flags_.reset(flags);
      clear();
    }
  }

  [[nodiscard]] CUdeviceptr address() const { return address_of(flags_.get()); }

  /// Marks the point in a stream after which no kernel can fail.
  void mark(CUstream stream) {
    check(driver().cuEventRecord(checked_.get(), stream), "record an event");
  }

  /// Waits for that point, if any kernel can fail, and gives the first failure's message, or null.
  const std::string* await() {
    if (messages_.empty()) {
      return nullptr;
    }
    check(driver().cuEventSynchronize(checked_.get()), "finish its work");
    const std::size_t first = std::ranges::find(flags(), 1) - flags().begin();
    return first < messages_.size() ? &messages_[first] : nullptr;
  }

  void clear() { std::ranges::fill(flags(), 0); }

 private:
  std::span<int> flags() { return {static_cast<int*>(flags_.get()), messages_.size()}; }

  std::vector<std::string> messages_;
  Owned<void*, &DriverApi::cuMemFreeHost> flags_;
  OwnedEvent checked_ = make_event(CU_EVENT_DISABLE_TIMING);
};

/// A buffer whose address changes from call to call.
struct Port {
  BufferId buffer;
  std::size_t bytes;
  /// Which input it is, if it is one.
  std::optional<std::size_t> input;
};

class CudaPlan final : public runtime::Plan {
 public:
  CudaPlan(Session& session, const Blueprint& blueprint)
      : session_(session), faults_(blueprint.schedule.messages) {
    Tuner tuner(session, blueprint);
    find_ports(blueprint.schedule);
    library_calls_ = make_library_calls(blueprint);
    place_memory(blueprint);
    load_commands(blueprint, tuner);
    synchronize(session.own_stream.get());
    forget_faults(session.own_stream.get());
    synchronize(session.own_stream.get());
  }

  ~CudaPlan() override { session_.await_work(); }

  std::vector<BufferPtr> run(std::span<const BufferPtr> inputs, runtime::Stream on) override {
    auto* const stream = static_cast<CUstream>(on);
    return run_sequences(inputs, stream,
                         [&](Sequence& sequence) { sequence.launch(book_, stream); });
  }

  std::vector<BufferPtr> run_timed(std::span<const BufferPtr> inputs, runtime::Stream on,
                                   Profile& profile) override {
    const ContextScope scope;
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
    std::istringstream names(description_);
    KernelEvent event{.end = origin};
    for (std::size_t mark = 1; mark < marks.size(); ++mark) {
      std::getline(names, event.name);
      event.start = event.end;
      event.end = origin + time_between(marks.front(), marks[mark]);
      profile.push_back(event);
    }
    return outputs;
  }

  [[nodiscard]] std::size_t held_bytes() const override { return held_bytes_; }

  [[nodiscard]] std::string describe() const override { return description_; }

 private:
  template <class LaunchSequence>
  std::vector<BufferPtr> run_sequences(std::span<const BufferPtr> inputs, CUstream stream,
                                       const LaunchSequence& launch) {
    const ContextScope scope;
    session_.begin_work(stream);
    std::vector<BufferPtr> buffers;
    buffers.reserve(ports_.size());
    for (const Port& port : ports_) {
      buffers.push_back(port.input ? aligned_input(inputs[*port.input], stream)
                                   : session_.allocator->allocate_buffer(port.bytes, stream));
      book_.buffers[port.buffer] = address_of(buffers.back()->data());
    }
    if (!checking_.empty()) {
      launch(checking_);
      faults_.mark(stream);
    }
    launch(rest_);
    session_.end_work(stream);
    if (const std::string* message = faults_.await()) {
      forget_faults(stream);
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

  /// No check may still be running.
  void forget_faults(CUstream stream) {
    faults_.clear();
    check(driver().cuMemsetD8Async(book_.failed, 0, sizeof(int), stream), "clear memory");
  }

  void find_ports(const fusion::Schedule& schedule) {
    for (BufferId id = 0; id < std::ssize(schedule.buffers); ++id) {
      const fusion::Buffer& buffer = schedule.buffers[id];
      if (buffer.kind == BufferKind::Input) {
        ports_.push_back({id, buffer.bytes(), buffer.input});
      } else if (buffer.kind == BufferKind::Output) {
        ports_.push_back({id, buffer.bytes(), std::nullopt});
      }
    }
    for (const BufferId id : schedule.outputs) {
      output_ports_.push_back(std::ranges::find(ports_, id, &Port::buffer) - ports_.begin());
    }
  }

  void place_memory(const Blueprint& blueprint) {
    const fusion::Schedule& schedule = blueprint.schedule;
    const fusion::Arena arena = fusion::plan_memory(schedule, kAlignment);
    const std::size_t arena_start = kCounterBytes + aligned(sizeof(int));
    held_bytes_ = arena_start + aligned(arena.bytes) + workspace_bytes(blueprint, library_calls_);
    memory_ = session_.allocator->allocate(held_bytes_);
    book_.counters = address_of(memory_.get());
    book_.failed = book_.counters + kCounterBytes;
    book_.workspace = book_.counters + arena_start + aligned(arena.bytes);
    book_.faults = faults_.address();
    for (const std::size_t offset : arena.offsets) {
      book_.buffers.push_back(book_.counters + arena_start + offset);
    }
    fill_with_zeros(memory_, held_bytes_);
    session_.place_constants(schedule, book_);
  }

  void fill_with_zeros(const Memory& memory, std::size_t bytes) {
    check(driver().cuMemsetD8Async(address_of(memory.get()), 0, bytes, session_.own_stream.get()),
          "clear memory");
  }

  /// Gives the ports memory for trials to run on.
  Memory place_stand_ins() {
    std::size_t total = 0;
    for (const Port& port : ports_) {
      total += aligned(port.bytes);
    }
    Memory memory = session_.allocator->allocate(total);
    fill_with_zeros(memory, total);
    CUdeviceptr next = address_of(memory.get());
    for (const Port& port : ports_) {
      book_.buffers[port.buffer] = next;
      next += aligned(port.bytes);
    }
    return memory;
  }

  void load_commands(const Blueprint& blueprint, Tuner& tuner) {
    const Memory stand_ins = tuner.needs_trials() ? place_stand_ins() : nullptr;
    const auto is_port = [&](const Address& address) {
      return std::ranges::find(ports_, address.buffer, &Port::buffer) != ports_.end();
    };
    const std::size_t checking_tasks = count_checking_tasks(blueprint);
    for (std::size_t position = 0; position < blueprint.tasks.size(); ++position) {
      const Task& task = blueprint.tasks[position];
      const fusion::Step& step = blueprint.schedule.steps[task.step];
      Sequence& sequence = position < checking_tasks ? checking_ : rest_;
      description_ += task.summary;
      if (task.choices.empty()) {
        description_ += ir::text(" (", library_of(task.route).name, ")\n");
        sequence.add(*library_calls_[position], pointers_of(step));
        continue;
      }
      const Launch& launch = tuner.choose(task.choices, book_);
      description_ += launch.variant.empty() ? "\n" : " (" + launch.variant + ")\n";
      KernelCall call = tuner.load(launch);
      call.bind(book_);
      sequence.add(std::move(call), std::ranges::any_of(launch.arguments, is_port));
    }
    for (Sequence* sequence : {&checking_, &rest_}) {
      sequence->record(session_.own_stream.get(), session_.gpu.overlaps_launches());
    }
  }

  [[nodiscard]] LibraryCall::Pointers pointers_of(const fusion::Step& step) const {
    const auto start = [&](const fusion::View& view) {
      return pointer_to(book_.buffers[view.buffer]) + view.offset * dtype_size(view.dtype);
    };
    return {.left = start(step.operands.front()),
            .right = start(step.operands.back()),
            .result = pointer_to(book_.buffers[step.target()]),
            .workspace = pointer_to(book_.workspace)};
  }

  BufferPtr aligned_input(const BufferPtr& input, CUstream stream) {
    if (address_of(input->data()) % kInputAlignment == 0 || input->bytes() == 0) {
      return input;
    }
    BufferPtr copy = session_.allocator->allocate_buffer(input->bytes(), stream);
    check(driver().cuMemcpyDtoDAsync(address_of(copy->data()), address_of(input->data()),
                                     input->bytes(), stream),
          "copy an input");
    return copy;
  }

  Session& session_;
  Faults faults_;
  std::vector<Port> ports_;
  std::vector<std::size_t> output_ports_;
  LibraryCalls library_calls_;
  Memory memory_;
  std::size_t held_bytes_ = 0;
  AddressBook book_;
  /// A call waits for the first of these, and returns while the second runs.
  Sequence checking_;
  Sequence rest_;
  std::string description_;
};

}  // namespace

std::unique_ptr<runtime::Plan> make_plan(Session& session, const Blueprint& blueprint) {
  return std::make_unique<CudaPlan>(session, blueprint);
}

}  // namespace envoi::cuda
