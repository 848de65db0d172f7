#include "devices/cpu/steps/winograd_guard.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

namespace envoi::cpu {
namespace {

constexpr std::int64_t kTaps = 9;

/// The most that the root of `mixed / read` may be. It is 50 to 80 for most tiles of a ResNet-50,
/// trained or not, and above this limit for under 1% of the pairs of a tile and a filter.
constexpr double kLimit = 256;

/// The least of 9 normal weights has a 32nd of their mean square, and the limit allows for that. A
/// filter whose taps are all alike gets no more than twice as much, or it would pass larger errors.
constexpr double kMostOfMeanSquare = 1.0 / 16;

/// The filters' bounds are rounded away from here, so that no term of a margin underflows.
constexpr double kLeastBound = std::numeric_limits<float>::min() / WinogradPatch::kLeastEnergy;

/// An input whose square is finite is below 2^64. This leaves the transforms and the sum over
/// channels a factor of 2^32 before they overflow.
constexpr double kLargestWeight = 0x1p32;

/// On normal inputs, a tile has about 10 times the sum of squares of its weakest window.
constexpr double kUsualTileOverWindow = 10;

/// The method takes about 0.4 of the direct time, and a filter that is turned down about 1.5 of its
/// share. That is even when 40% are turned down, and inputs add to what the weights alone cause.
constexpr double kMostTurnedDown = 0.25;

/// Whether float32 holds the sum of any of these weights exactly, as it does for integers. A direct
/// sum then counts the ones of a mask without error, and models compare such counts with ==.
bool adds_exactly(std::span<const float> filter, double magnitude) {
  const double unit =
      std::ldexp(1.0, std::ilogb(magnitude) + 1 - std::numeric_limits<float>::digits);
  return std::ranges::all_of(filter, [&](float w) { return std::trunc(w / unit) == w / unit; });
}

/// Writes one column of a panel, which starts out as zeros. Tells whether the filter has a margin
/// on ordinary inputs.
bool write_bounds(std::span<const float> filter, float* column, std::int64_t width) {
  double magnitude = 0;
  for (const float weight : filter) {
    magnitude += std::abs(weight);
  }
  if (magnitude == 0) {
    return true;
  }
  if (std::isnan(magnitude) || magnitude > kLargestWeight || adds_exactly(filter, magnitude)) {
    column[0] = std::numeric_limits<float>::quiet_NaN();
    return false;
  }

  // Only a margin's sign matters, so every filter is scaled to a mean magnitude of 1.
  const double scale = static_cast<double>(filter.size()) / magnitude;
  const std::int64_t channels = std::ssize(filter) / kTaps;
  double usual_margin = 0;
  for (std::int64_t channel = 0; channel < channels; ++channel) {
    double least = kInfinity;
    double sum = 0;
    for (std::int64_t tap = 0; tap < kTaps; ++tap) {
      const double weight = filter[tap * channels + channel] * scale;
      least = std::min(least, weight * weight);
      sum += weight * weight;
    }
    const double read = std::min(least, sum / kTaps * kMostOfMeanSquare);
    const double mixed = sum == 0 ? 0 : std::max(sum / (kLimit * kLimit), kLeastBound);
    column[channel * width] = read < kLeastBound ? 0 : static_cast<float>(read);
    column[(channels + channel) * width] = static_cast<float>(-mixed);
    usual_margin += read - kUsualTileOverWindow * mixed;
  }
  return usual_margin >= 0;
}

}  // namespace

WinogradGuard winograd_guard(const bound::View& filters, const Planner& planner) {
  const std::int64_t width = planner.kernels.panel_width;
  const std::int64_t outputs = filters.dims.front();
  const std::int64_t channels = filters.dims.back();
  const std::int64_t count = round_up(outputs, width) * 2 * channels;
  // One more number follows the panels: the share of the filters that are turned down.
  const auto fill = [&](std::byte* to, const std::byte* stored) {
    auto* panels = reinterpret_cast<float*>(to);
    std::fill_n(panels, count, 0.0F);
    std::vector<float> filter(kTaps * channels);
    std::int64_t turned_down = 0;
    for (std::int64_t output = 0; output < outputs; ++output) {
      const std::int64_t start = filters.offset + output * std::ssize(filter);
      widen(planner.kernels, filter.data(), stored + start * dtype_size(filters.dtype),
            filters.dtype, std::ssize(filter));
      float* panel = panels + output / width * 2 * channels * width;
      turned_down += write_bounds(filter, panel + output % width, width) ? 0 : 1;
    }
    panels[count] = static_cast<float>(turned_down) / static_cast<float>(outputs);
  };
  const auto* panels = reinterpret_cast<const float*>(planner.weights.derived(
      planner.weight(filters.buffer), WeightForms::Form::WinogradGuard,
      {filters.offset, outputs, channels}, (count + 1) * sizeof(float), fill));
  return {panels, panels[count] <= kMostTurnedDown};
}

}  // namespace envoi::cpu
