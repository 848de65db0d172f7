#include "bindings/executorch/reports.h"

#include <executorch/extension/data_loader/buffer_data_loader.h>
#include <executorch/runtime/executor/program.h>
#include <executorch/runtime/platform/log.h>

#include <map>
#include <new>
#include <string_view>
#include <utility>

#include "ir/text.h"

namespace envoi::delegate {
namespace {

namespace et = ::executorch::runtime;

/// ExecuTorch cuts a line of its log off at 256 characters.
constexpr std::size_t kLogLineLength = 224;

thread_local std::string latest_error;
thread_local std::map<std::string, std::size_t> calls;

const char* answer(std::string text) {
  thread_local std::string held;
  held = std::move(text);
  return held.c_str();
}

et::Error report(std::string_view kind, std::string_view message, et::Error code) try {
  latest_error = ir::text(kind, "\n", message);
  for (std::size_t start = 0; start < message.size(); start += kLogLineLength) {
    const std::string line(message.substr(start, kLogLineLength));
    ET_LOG(Error, "%s: %s", kBackendId, line.c_str());
  }
  return code;
} catch (const std::bad_alloc&) {
  // With no memory even for the message, the code must do.
  return code;
}

std::string dim_order_of(const et::MethodMeta& method, std::size_t input) {
  const auto tag = method.input_tag(input);
  if (!tag.ok() || *tag != et::Tag::Tensor) {
    return "null";
  }
  const auto tensor = method.input_tensor_meta(input);
  if (!tensor.ok()) {
    return "null";
  }
  std::string axes;
  for (const int axis : tensor->dim_order()) {
    axes += ir::text(axes.empty() ? "" : ",", axis);
  }
  return ir::text("[", axes, "]");
}

std::string input_dim_orders(const void* pte, std::size_t size, const char* method_name) {
  ::executorch::extension::BufferDataLoader loader(pte, size);
  const auto program = et::Program::load(&loader);
  if (!program.ok()) {
    return "null";
  }
  const auto method = program->method_meta(method_name);
  if (!method.ok() || !method->uses_backend(kBackendId)) {
    return "null";
  }
  std::string inputs;
  for (std::size_t input = 0; input < method->num_inputs(); ++input) {
    inputs += ir::text(input == 0 ? "" : ",", dim_order_of(*method, input));
  }
  return ir::text("[", inputs, "]");
}

}  // namespace

et::Error report_exception() noexcept {
  try {
    throw;
  } catch (const InputError& error) {
    return report("InputError", error.what(), et::Error::InvalidArgument);
  } catch (const FormatError& error) {
    return report("FormatError", error.what(), et::Error::InvalidProgram);
  } catch (const UnsupportedError& error) {
    return report("UnsupportedError", error.what(), et::Error::NotSupported);
  } catch (const DeviceError& error) {
    return report("DeviceError", error.what(), et::Error::DelegateInvalidCompatibility);
  } catch (const std::bad_alloc&) {
    return report("DeviceError", "out of memory", et::Error::MemoryAllocationFailed);
  } catch (const std::exception& error) {
    return report("Error", error.what(), et::Error::Internal);
  } catch (...) {
    return report("Error", "an exception of an unknown type", et::Error::Internal);
  }
}

void report_call(const std::string& device) {
  ++calls[device];
}

extern "C" const char* envoi_take_error() noexcept {
  return answer(std::exchange(latest_error, {}));
}

extern "C" const char* envoi_take_calls() noexcept {
  std::string members;
  for (const auto& [device, count] : std::exchange(calls, {})) {
    members += ir::text(members.empty() ? "" : ",", '"', device, "\":", count);
  }
  return answer(ir::text("{", members, "}"));
}

extern "C" const char* envoi_input_dim_orders(const void* pte, std::size_t size,
                                              const char* method) noexcept {
  return answer(input_dim_orders(pte, size, method));
}

}  // namespace envoi::delegate
