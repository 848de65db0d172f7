#pragma once

#include <memory>
#include <optional>
#include <string>

#include "runtime/device.h"

/// Finds and loads the devices' libraries.
namespace envoi::runtime {

/// Why "auto" leaves this machine's GPU unused, if it does. Only the first caller in the process to
/// get an answer is told.
std::optional<std::string> take_unused_gpu_warning();

/// The device that `requested` stands for, which is never "auto". It prints that warning on stderr,
/// unless the language that embeds Envoi has taken it.
std::string resolve_device(const std::string& requested);

/// Throws DeviceError, with the reason, if the device is unknown or cannot work here.
std::unique_ptr<Device> open_device(const std::string& name, const DeviceOptions& options);

}  // namespace envoi::runtime
