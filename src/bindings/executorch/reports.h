#pragma once

#include <executorch/runtime/core/error.h>

#include <cstddef>
#include <string>

/// What ExecuTorch's interface has no room for. Each thread has its own reports.
namespace envoi::delegate {

inline constexpr const char* kBackendId = "EnvoiBackend";

/// Logs and keeps the exception that is being handled, and gives the nearest error code.
::executorch::runtime::Error report_exception() noexcept;

void report_call(const std::string& device);

}  // namespace envoi::delegate

// Private to envoi.executorch. A result is valid until the thread next calls one of these.
extern "C" {

/// The class of the latest error, a newline and its message, or "". Forgets it.
const char* envoi_take_error() noexcept;

/// A JSON object of how many delegate calls each device has finished. Forgets them.
const char* envoi_take_calls() noexcept;

/// The inputs of one method of a .pte, as a JSON list: a tensor's dim order, and null for anything
/// else. Gives null in place of the list unless the method uses Envoi.
const char* envoi_input_dim_orders(const void* pte, std::size_t size, const char* method) noexcept;
}
