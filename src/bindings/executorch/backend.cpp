#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/platform/platform.h>

#include <algorithm>
#include <string_view>

#include "bindings/executorch/arguments.h"
#include "bindings/executorch/reports.h"
#include "envoi/envoi.h"
#include "runtime/contents.h"

namespace envoi::delegate {
namespace {

format::Image find_named_data(const et::NamedDataMap* map, const std::string& key) {
  if (map == nullptr) {
    return {};
  }
  et::Result<et::FreeableBuffer> found = map->get_data(key.c_str());
  if (found.error() == et::Error::NotFound) {
    return {};
  }
  if (!found.ok()) {
    throw FormatError(ir::text("ExecuTorch cannot read the weight '", key, "': its error is ",
                               static_cast<int>(found.error())));
  }
  const auto buffer = std::make_shared<et::FreeableBuffer>(std::move(*found));
  return {ir::Bytes(buffer, static_cast<const std::byte*>(buffer->data())), buffer->size()};
}

/// ExecuTorch keeps the blob until the delegate is destroyed. A misaligned one is copied.
Program read_program(const et::FreeableBuffer& blob, const et::NamedDataMap* map) {
  Program program = Program::Contents::from_bytes(
      {static_cast<const std::byte*>(blob.data()), blob.size()}, nullptr,
      [map](const std::string& key) { return find_named_data(map, key); });
  // A missing weight then fails the load, and not the first call.
  program.contents().require_external_weights();
  return program;
}

LoadOptions read_options(et::ArrayRef<et::CompileSpec> specs) {
  LoadOptions options;
  for (const et::CompileSpec& spec : specs) {
    if (std::string_view(spec.key) == "device") {
      options.device.assign(static_cast<const char*>(spec.value.buffer), spec.value.nbytes);
    }
  }
  return options;
}

/// ExecuTorch has a clock of its own, so each time is counted back from the present.
void log_kernels(const Profile& profile, et::EventTracer& tracer) {
  const et_tick_ratio_t nanoseconds_per_tick = et::pal_ticks_to_ns_multiplier();
  const auto now = KernelEvent::Clock::now();
  const et_timestamp_t ticks_now = et::pal_current_ticks();
  const auto to_ticks = [&](KernelEvent::Clock::time_point time) {
    const auto ago = static_cast<et_timestamp_t>(std::chrono::nanoseconds(now - time).count());
    return ticks_now - ago * nanoseconds_per_tick.denominator / nanoseconds_per_tick.numerator;
  };
  for (std::size_t position = 0; position < profile.size(); ++position) {
    // The Inspector would take kernels of one name for one kernel.
    const std::string name = ir::text(position, ": ", profile[position].name);
    tracer.log_profiling_delegate(name.c_str(), et::kUnsetDelegateDebugIntId,
                                  to_ticks(profile[position].start),
                                  to_ticks(profile[position].end), nullptr, 0);
  }
}

/// One delegated part of a method. Its arguments are the model's inputs and then its results.
class Delegate {
 public:
  Delegate(const Program& program, const LoadOptions& options) : model_(program, options) {
    const ir::Method& method = program.contents().program.methods.at(0);
    for (const TensorInfo& input : program.signature().inputs) {
      input_ranks_.push_back(input.shape.size());
    }
    result_count_ = std::ranges::count(method.output_roles, ir::OutputRole::Kind::Result,
                                       &ir::OutputRole::kind);
  }

  void run(et::Span<et::EValue*> arguments, et::EventTracer* tracer) {
    const std::size_t input_count = input_ranks_.size();
    if (arguments.size() != input_count + result_count_) {
      throw FormatError(ir::text("the delegate has ", input_count, " inputs and ", result_count_,
                                 " results, but was called with ", arguments.size(), " arguments"));
    }
    std::vector<Tensor> inputs;
    inputs.reserve(input_count);
    for (std::size_t index = 0; index < input_count; ++index) {
      inputs.push_back(to_input(*arguments[index], input_ranks_[index]));
    }
    Profile profile;
    const std::vector<Tensor> results =
        model_.run(inputs, {.profile = tracer != nullptr ? &profile : nullptr});
    if (tracer != nullptr) {
      log_kernels(profile, *tracer);
    }
    for (std::size_t index = 0; index < result_count_; ++index) {
      write_output(results[index], *arguments[input_count + index]);
    }
    report_call(model_.device());
  }

 private:
  Model model_;
  std::vector<std::size_t> input_ranks_;
  std::size_t result_count_;
};

class Backend final : public et::BackendInterface {
 public:
  [[nodiscard]] bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context, et::FreeableBuffer* blob,
                                       et::ArrayRef<et::CompileSpec> specs) const override {
    try {
      return new Delegate(read_program(*blob, context.get_named_data_map()), read_options(specs));
    } catch (...) {
      return report_exception();
    }
  }

  et::Error execute(et::BackendExecutionContext& context, et::DelegateHandle* handle,
                    et::Span<et::EValue*> arguments) const override {
    try {
      static_cast<Delegate*>(handle)->run(arguments, context.event_tracer());
      return et::Error::Ok;
    } catch (...) {
      return report_exception();
    }
  }

  void destroy(et::DelegateHandle* handle) const override { delete static_cast<Delegate*>(handle); }
};

// Never destroyed, since a method may still be freed while the process exits.
[[maybe_unused]] const et::Error kRegistration = et::register_backend({kBackendId, new Backend()});

}  // namespace
}  // namespace envoi::delegate
