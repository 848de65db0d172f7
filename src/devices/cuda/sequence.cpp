#include "devices/cuda/sequence.h"

#include <utility>

#include "devices/cuda/system/memory.h"

namespace envoi::cuda {
namespace {

/// Launching a graph costs about as much as launching so many kernels.
constexpr std::size_t kMaxDirectLaunches = 2;

}  // namespace

void Sequence::Command::enqueue(const AddressBook& book, CUstream stream, bool overlap) {
  if (auto* kernel = std::get_if<KernelCall>(&work)) {
    kernel->enqueue(stream, overlap);
    return;
  }
  const auto find = [&](const PlacedLibraryCall::Place& place) {
    return pointer_to(book.buffers[place.buffer] + place.offset);
  };
  const auto& [call, left, right, result] = std::get<PlacedLibraryCall>(work);
  call->enqueue({find(left), find(right), find(result), pointer_to(book.workspace)}, stream);
}

void Sequence::add(std::variant<KernelCall, PlacedLibraryCall> work, bool moves) {
  commands_.push_back({std::move(work), moves});
  if (moves && commands_.back().is_kernel()) {
    moving_kernels_.push_back(commands_.size() - 1);
  }
}

void Sequence::place(const AddressBook& book) {
  graphs_.clear();
  for (Command& command : commands_) {
    command.recording = nullptr;
    if (auto* kernel = std::get_if<KernelCall>(&command.work)) {
      kernel->bind(book);
    }
  }
}

void Sequence::record(const AddressBook& book, CUstream stream) {
  place(book);
  std::size_t first = 0;
  for (std::size_t end = 0; end <= commands_.size(); ++end) {
    if (end == commands_.size() || (commands_[end].moves && !commands_[end].is_kernel())) {
      record_run(first, end, book, stream);
      first = end + 1;
    }
  }
}

void Sequence::record_run(std::size_t first, std::size_t end, const AddressBook& book,
                          CUstream stream) {
  if (end - first <= kMaxDirectLaunches) {
    return;
  }
  auto recording = std::make_unique<Recording>(overlap_);
  for (std::size_t position = first; position < end; ++position) {
    Command& command = commands_[position];
    if (auto* kernel = std::get_if<KernelCall>(&command.work)) {
      command.node = recording->add(*kernel);
    } else {
      recording->capture(stream, [&] { command.enqueue(book, stream, false); });
    }
  }
  recording->finish();
  for (std::size_t position = first; position < end; ++position) {
    commands_[position].recording = recording.get();
  }
  graphs_.push_back({first, end, std::move(recording)});
}

void Sequence::rebind(const AddressBook& book) {
  for (const std::size_t position : moving_kernels_) {
    Command& command = commands_[position];
    auto& kernel = std::get<KernelCall>(command.work);
    if (kernel.bind(book) && command.recording != nullptr) {
      command.recording->patch(command.node, kernel);
    }
  }
}

void Sequence::enqueue_run(std::size_t first, std::size_t end, const AddressBook& book,
                           CUstream stream) {
  for (std::size_t position = first; position < end; ++position) {
    const bool follows_kernel = position > first && commands_[position - 1].is_kernel();
    commands_[position].enqueue(book, stream, overlap_ && follows_kernel);
  }
}

void Sequence::launch(const AddressBook& book, CUstream stream) {
  rebind(book);
  std::size_t next = 0;
  for (const Graph& graph : graphs_) {
    enqueue_run(next, graph.first, book, stream);
    graph.recording->replay(stream);
    next = graph.end;
  }
  enqueue_run(next, commands_.size(), book, stream);
}

void Sequence::launch_marked(const AddressBook& book, CUstream stream,
                             std::vector<OwnedEvent>& marks) {
  rebind(book);
  for (Command& command : commands_) {
    command.enqueue(book, stream, false);
    add_mark(stream, marks);
  }
}

void add_mark(CUstream stream, std::vector<OwnedEvent>& marks) {
  marks.push_back(make_event(CU_EVENT_DEFAULT));
  check(driver().cuEventRecord(marks.back().get(), stream), "time a kernel");
}

}  // namespace envoi::cuda
