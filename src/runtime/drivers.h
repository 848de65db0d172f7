#pragma once

#include <memory>
#include <string>

#include "runtime/device.h"

/// Finds and loads the devices' libraries.
namespace envoi::runtime {

/// The device that `requested` stands for, which is never "auto".
std::string resolve_device(const std::string& requested);

/// Throws DeviceError, with the reason, if the device is unknown or cannot work here.
std::unique_ptr<Device> open_device(const std::string& name, const DeviceOptions& options);

}  // namespace envoi::runtime
