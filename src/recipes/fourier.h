#pragma once

#include "ir/value.h"

namespace envoi::recipes {

/// A real kind of Fft, as a complex one.
ir::Value real_fft(const ir::Fft& op, ir::Value x);

/// Gives each RealInverse an operand of its own, whose first and middle frequencies have exactly
/// the symmetry of a real signal's. cuFFT overwrites the operand, and assumes that symmetry.
ir::Graph symmetrize_spectra(const ir::Graph& graph);

}  // namespace envoi::recipes
