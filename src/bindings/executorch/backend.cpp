#include <executorch/runtime/backend/interface.h>

#include <utility>

#include "bindings/executorch/arguments.h"
#include "bindings/executorch/events.h"
#include "bindings/executorch/loading.h"
#include "bindings/executorch/reports.h"
#include "envoi/envoi.h"
#include "ir/text.h"

namespace envoi::delegate {
namespace {

/// One delegated part of a method. Its arguments are the model's inputs and then its results.
class Delegate {
 public:
  explicit Delegate(LoadedPart part) : part_(std::move(part)) {
    const Signature signature = part_.program.signature(part_.method);
    for (const TensorInfo& input : signature.inputs) {
      input_ranks_.push_back(input.shape.size());
    }
    result_count_ = signature.results.size();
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
    const std::vector<Tensor> results = part_.model.run(
        inputs, {.method = part_.method, .profile = tracer != nullptr ? &profile : nullptr});
    if (tracer != nullptr) {
      log_kernels(profile, *tracer);
    }
    for (std::size_t index = 0; index < result_count_; ++index) {
      write_output(results[index], *arguments[input_count + index]);
    }
    report_call(part_.model.device());
  }

 private:
  LoadedPart part_;
  std::vector<std::size_t> input_ranks_;
  std::size_t result_count_;
};

class Backend final : public et::BackendInterface {
 public:
  [[nodiscard]] bool is_available() const override { return true; }

  et::Result<et::DelegateHandle*> init(et::BackendInitContext& context, et::FreeableBuffer* blob,
                                       et::ArrayRef<et::CompileSpec> specs) const override {
    try {
      return new Delegate(load_part(context, std::move(*blob), specs));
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
