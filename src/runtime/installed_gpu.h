#pragma once

#include <string_view>

namespace envoi::runtime {

/// The device that this machine's GPU calls for, whether or not it works. Empty if there is no GPU,
/// or the user has hidden it. No library of a device is needed for the answer.
std::string_view device_for_installed_gpu();

}  // namespace envoi::runtime
