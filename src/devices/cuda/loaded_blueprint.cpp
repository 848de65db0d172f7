#include "devices/cuda/loaded_blueprint.h"

#include <algorithm>
#include <set>
#include <utility>

#include "devices/cuda/tuner.h"

namespace envoi::cuda {
namespace {

bool awaits_verdict(const Task& task) {
  return task.choices.size() > 1 && !task.choices[0].cost;
}

bool can_fail(const Task& task) {
  return !task.choices.empty() &&
         std::ranges::count(task.choices[0].arguments, Address::Kind::Faults, &Address::kind) > 0;
}

}  // namespace

LoadedBlueprint::LoadedBlueprint(Session& owner, Blueprint made, const ir::Bindings& example)
    : session(owner),
      blueprint(std::move(made)),
      memory(blueprint.schedule, kAlignment),
      faults(blueprint.schedule.messages) {
  const std::vector<Task>& tasks = blueprint.tasks;
  checking_tasks = tasks.rend() - std::find_if(tasks.rbegin(), tasks.rend(), can_fail);
  load_kernels(example);
}

LoadedBlueprint::~LoadedBlueprint() {
  const auto turn = session.take_turn();
  session.await_work();
}

AddressBook LoadedBlueprint::start_book() const {
  AddressBook book{
      .counters = session.counters(), .faults = faults.address(), .failed = session.failed()};
  book.buffers.reserve(constants_.size());
  for (const UploadedWeight& constant : constants_) {
    book.buffers.push_back(address_of(constant.get()));
  }
  return book;
}

bool LoadedBlueprint::is_port(fusion::BufferId id) const {
  const auto kind = id < 0 ? fusion::BufferKind::Temporary : blueprint.schedule.buffers[id].kind;
  return kind == fusion::BufferKind::Input || kind == fusion::BufferKind::Output;
}

void LoadedBlueprint::load_kernels(const ir::Bindings& example) {
  Tuner tuner(session);
  std::vector<const Launch*> launches;
  for (Task& task : blueprint.tasks) {
    if (const auto verdict = awaits_verdict(task) ? tuner.recall(task.choices) : std::nullopt) {
      task.choices = {task.choices[*verdict]};
    }
    for (const Launch& launch : task.choices) {
      launches.push_back(&launch);
    }
  }
  Loader loader(session, launches);
  constants_ = session.upload_constants(blueprint.schedule);
  if (std::ranges::any_of(blueprint.tasks, awaits_verdict)) {
    run_trials(tuner, loader, example);
  }
  for (const Task& task : blueprint.tasks) {
    modules.emplace_back();
    for (const Launch& launch : task.choices) {
      modules.back().push_back(loader.load(launch));
    }
  }
}

/// Trials have memory of their own, since the model may be running meanwhile. It holds the operands
/// of one task at a time, so that it takes little from the model's calls.
void LoadedBlueprint::run_trials(Tuner& tuner, Loader& loader, const ir::Bindings& example) {
  AddressBook book = start_book();
  // Gives the task's operands addresses from `start` on, and tells the bytes that they take.
  const auto place = [&](const Task& task, CUdeviceptr start) {
    std::set<fusion::BufferId> operands;
    std::int64_t workspace_bytes = 0;
    for (const Launch& launch : task.choices) {
      workspace_bytes = std::max(workspace_bytes, launch.workspace_bytes.evaluate(example));
      for (const Address& argument : launch.arguments) {
        if (argument.kind == Address::Kind::Buffer && constants_[argument.buffer] == nullptr) {
          operands.insert(argument.buffer);
        }
      }
    }
    std::size_t bytes = 0;
    const auto reserve = [&](std::size_t more) {
      return start + std::exchange(bytes, bytes + aligned(more));
    };
    for (const fusion::BufferId id : operands) {
      book.buffers[id] = reserve(blueprint.schedule.buffers[id].bytes().evaluate(example));
    }
    book.workspace = reserve(workspace_bytes);
    book.failed = reserve(sizeof(int));
    return bytes;
  };

  std::size_t most_bytes = 0;
  for (const Task& task : blueprint.tasks) {
    most_bytes = std::max(most_bytes, awaits_verdict(task) ? place(task, 0) : 0);
  }
  const Memory scratch = session.allocator->allocate(most_bytes);
  const OwnedStream stream = make_stream();
  for (Task& task : blueprint.tasks) {
    if (awaits_verdict(task)) {
      clear(scratch, place(task, address_of(scratch.get())), stream.get());
      task.choices = {task.choices[tuner.choose(task.choices, loader, book, example)]};
    }
  }
  faults.clear();
}

}  // namespace envoi::cuda
