#pragma once

/// A valid program may loop forever or fill the machine's memory. The fuzzer therefore gives the
/// core a cpu device that plans every graph, however large, but throws DeviceError instead of
/// running one beyond a budget, and a heap that refuses large blocks.
namespace envoi::fuzz {

void renew_budget();

}  // namespace envoi::fuzz
