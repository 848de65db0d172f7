#include "devices/cuda/tuner.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "devices/cuda/recording.h"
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
    // A core compiles about three kernels a second, and more than 8 cores add little.
    return {.choices = 4, .kernels = 11 * std::min<std::size_t>(compiling_threads(), 8)};
  }
  const std::size_t count = parse_number(setting).value_or(0);
  if (count == 0) {
    throw DeviceError(
        ir::text("ENVOI_CUDA_CHOICES must be a positive number, not '", setting, "'"));
  }
  return {.choices = count};
}

Tuner::Tuner(Session& session) : session_(session), signature_(compiler_signature(session.gpu)) {}

std::string Tuner::key_of(const Choices& choices) const {
  std::string key = ir::text("fastest on ", session_.gpu.name, " with ", signature_, " of");
  for (const Launch& launch : choices) {
    key += " " + digest(launch.source);
  }
  return key;
}

std::optional<std::size_t> Tuner::recall(const Choices& choices) {
  if (choices.size() <= 1) {
    return 0;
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

std::size_t Tuner::choose(const Choices& choices, Loader& loader, const AddressBook& book,
                          const ir::Bindings& bindings) {
  if (const auto verdict = recall(choices)) {
    return *verdict;
  }
  std::vector<float> times;
  for (const Launch& launch : choices) {
    runtime::Cancellation::of_this_thread().check();
    KernelCall call(*loader.load(launch), launch, bindings);
    call.bind(book);
    times.push_back(time_trial(call));
  }
  // A trial is short and multiplies zeros. Long kernels later run at the GPU's limit of power,
  // which the order of the choices allows for.
  constexpr float kLongKernel = 0.08F;
  constexpr float kPowerMargin = 0.96F;
  times[0] *= times[0] > kLongKernel ? kPowerMargin : 1;
  const std::size_t fastest = std::ranges::min_element(times) - times.begin();
  verdicts_[key_of(choices)] = fastest;
  session_.cache.store(key_of(choices), std::to_string(fastest));
  return fastest;
}

/// In milliseconds for one launch.
float Tuner::time_trial(KernelCall& call) {
  // Launches in a row, so that each overlaps its neighbours as it will in the plan.
  constexpr int kLaunches = 8;
  constexpr int kRounds = 3;
  // A call may be waiting, so a long kernel gets fewer launches, which time it well enough.
  constexpr float kLongLaunch = 0.25F;
  constexpr float kLongRound = 0.2F;

  const auto turn = session_.take_turn();
  session_.await_work();
  CUstream stream = session_.idle_stream();
  const OwnedEvent start = make_event(CU_EVENT_DEFAULT);
  const OwnedEvent stop = make_event(CU_EVENT_DEFAULT);
  const auto time = [&](const auto& enqueue) {
    // The first keeps the GPU busy until the rest is queued.
    enqueue();
    check(driver().cuEventRecord(start.get(), stream), "time a kernel");
    enqueue();
    check(driver().cuEventRecord(stop.get(), stream), "time a kernel");
    synchronize(stream);
    float milliseconds = 0;
    check(driver().cuEventElapsedTime(&milliseconds, start.get(), stop.get()), "time a kernel");
    return milliseconds;
  };
  if (const float alone = time([&] { call.enqueue(stream, false); }); alone > kLongLaunch) {
    return alone;
  }

  Recording recording(session_.gpu.overlaps_launches());
  for (int i = 0; i < kLaunches; ++i) {
    recording.add(call);
  }
  recording.finish();
  float best = std::numeric_limits<float>::infinity();
  for (int round = 0; round < kRounds && (round == 0 || best <= kLongRound); ++round) {
    best = std::min(best, time([&] { recording.replay(stream); }));
  }
  return best / kLaunches;
}

}  // namespace envoi::cuda
