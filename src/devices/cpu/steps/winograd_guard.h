#pragma once

#include "devices/cpu/step.h"

/// Decides where Winograd's method is accurate enough.
///
/// The method mixes all 36 pixels of a tile into each of its 16 results, and all 9 taps of a filter
/// too. With w the weights and x the inputs, its rounding error therefore goes with the root of
///
///     mixed = the sum over channels of (sum of w^2 over the taps) * (sum of x^2 over the tile),
///
/// where that of a direct sum goes with the root of the squares of its own terms. For each of the
/// 16 results, those add up to at least
///
///     read = the sum over channels of (least w^2 of a tap) * (least sum of x^2 over a window).
///
/// A filter's margin on a tile is `read - mixed / limit^2`, which is one more product of depth
/// 2 * channels beside the method's 36 of depth `channels`. A window of zeros, a large value next
/// to small ones, an infinity and a NaN all make the margin negative or not finite.
namespace envoi::cpu {

struct WinogradGuard {
  /// The filters' side of that product, as panels of [2 * channels, panel width].
  const float* panels;
  /// Whether enough filters have a margin on ordinary inputs for the method to pay.
  bool pays;
};

/// For constant filters [outputs, 3, 3, channels].
WinogradGuard winograd_guard(const bound::View& filters, const Planner& planner);

}  // namespace envoi::cpu
