#include "devices/cuda/tuner.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <limits>

#include "devices/cuda/system/compiler.h"

namespace envoi::cuda {
namespace {

std::optional<std::size_t> parse_number(const std::string& text) {
  std::size_t number = 0;
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, number);
  return error == std::errc() && end == last ? std::optional(number) : std::nullopt;
}

}  // namespace

Effort tuning_effort() {
  const char* setting = std::getenv("ENVOI_CUDA_CHOICES");
  if (setting == nullptr) {
    // NVRTC starts one program at a time, so more than 8 cores add nothing.
    return {.choices = 4, .kernels = 11 * std::min<std::size_t>(usable_cores(), 8)};
  }
  const std::size_t count = parse_number(setting).value_or(0);
  if (count == 0) {
    throw DeviceError(
        ir::text("ENVOI_CUDA_CHOICES must be a positive number, not '", setting, "'"));
  }
  return {.choices = count};
}

Tuner::Tuner(Session& session, const Blueprint& blueprint)
    : session_(session), signature_(compiler_signature(session.gpu)) {
  std::erase_if(session.modules, [](const auto& entry) { return entry.second.expired(); });
  std::vector<std::string_view> sources;
  for (const Task& task : blueprint.tasks) {
    std::span<const Launch> wanted = task.choices;
    if (const auto verdict = recall(task.choices)) {
      wanted = wanted.subspan(*verdict, 1);
    }
    needs_trials_ = needs_trials_ || wanted.size() > 1;
    for (const Launch& launch : wanted) {
      if (!session.modules.contains(launch.source) &&
          binary_positions_.emplace(launch.source, sources.size()).second) {
        sources.emplace_back(launch.source);
      }
    }
  }
  binaries_ = std::async(std::launch::async, [&session, sources = std::move(sources)] {
    return compile(sources, session.gpu, session.cache);
  });
}

std::string Tuner::key_of(const Choices& choices) const {
  std::string key = ir::text("fastest on ", session_.gpu.name, " with ", signature_, " of");
  for (const Launch& launch : choices) {
    key += " " + digest(launch.source);
  }
  return key;
}

std::optional<std::size_t> Tuner::recall(const Choices& choices) {
  if (choices.size() <= 1) {
    return choices.empty() ? std::nullopt : std::optional<std::size_t>(0);
  }
  const std::string key = key_of(choices);
  if (!verdicts_.contains(key)) {
    const auto verdict = parse_number(session_.cache.find(key).value_or(""));
    if (!verdict || *verdict >= choices.size()) {
      return std::nullopt;
    }
    verdicts_[key] = *verdict;
  }
  return verdicts_[key];
}

const Launch& Tuner::choose(const Choices& choices, const AddressBook& book) {
  if (const auto verdict = recall(choices)) {
    return choices[*verdict];
  }
  std::vector<float> times;
  for (const Launch& launch : choices) {
    times.push_back(time_trial(launch, book));
  }
  const std::size_t fastest = std::ranges::min_element(times) - times.begin();
  verdicts_[key_of(choices)] = fastest;
  session_.cache.store(key_of(choices), std::to_string(fastest));
  return choices[fastest];
}

KernelCall Tuner::load(const Launch& launch) {
  std::weak_ptr<const Module>& known = session_.modules[launch.source];
  ModulePtr module = known.lock();
  if (module == nullptr) {
    module = std::make_shared<Module>(binaries_.get()[binary_positions_.at(launch.source)], launch);
    known = module;
  }
  return {module, launch};
}

float Tuner::time_trial(const Launch& launch, const AddressBook& book) {
  // Launches in a row, so that each overlaps its neighbours as it will in the plan.
  constexpr int kLaunches = 8;
  constexpr int kRounds = 3;
  CUstream stream = session_.own_stream.get();
  KernelCall call = load(launch);
  call.bind(book);
  const Recording recording(stream, [&] {
    for (int i = 0; i < kLaunches; ++i) {
      call.enqueue(stream, i > 0 && session_.gpu.overlaps_launches());
    }
  });

  const OwnedEvent start = make_event(CU_EVENT_DEFAULT);
  const OwnedEvent stop = make_event(CU_EVENT_DEFAULT);
  float best = std::numeric_limits<float>::infinity();
  for (int round = 0; round < kRounds; ++round) {
    // The first replay keeps the GPU busy until the rest is queued.
    recording.replay(stream);
    check(driver().cuEventRecord(start.get(), stream), "time a kernel");
    recording.replay(stream);
    check(driver().cuEventRecord(stop.get(), stream), "time a kernel");
    synchronize(stream);
    float milliseconds = 0;
    check(driver().cuEventElapsedTime(&milliseconds, start.get(), stop.get()), "time a kernel");
    best = std::min(best, milliseconds);
    if (milliseconds > 0.2F) {
      break;
    }
  }
  return best;
}

}  // namespace envoi::cuda
