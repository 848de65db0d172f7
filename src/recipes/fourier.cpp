#include "recipes/fourier.h"

#include "ir/rewrite.h"
#include "recipes/formula.h"

namespace envoi::recipes {
namespace {

using ir::FftKind;
using ir::Shape;

/// The complex conjugates at the opposite frequencies of all the transformed axes but the last.
Value mirrored(const ir::Fft& op, Value pairs) {
  const std::int64_t parts = pairs.rank() - 1;
  for (std::int64_t axis = parts - std::ssize(op.lengths); axis + 1 < parts; ++axis) {
    pairs = emit(ir::Roll{axis, 1}, {flip(pairs, axis)});
  }
  return select(is(coordinates(pairs.graph(), pairs.shape(), parts), 0), pairs, -pairs);
}

Value real_forward(const ir::Fft& op, Value x) {
  Shape single = x.shape();
  single.emplace_back(1);
  const Shape none(single.size(), 0);
  Shape imaginary = none;
  imaginary.back() = 1;
  const Value pairs = pad(reshape(x, single), none, imaginary, ir::Literal{x.dtype(), 0});
  const Value spectrum = emit(ir::Fft{FftKind::Forward, op.lengths}, {pairs});
  return slice(spectrum, x.rank() - 1, 0, floor_divide(op.lengths.back(), 2) + 1);
}

Value real_inverse(const ir::Fft& op, Value spectrum) {
  const std::int64_t last = spectrum.rank() - 2;
  if (const ir::Size missing = floor_divide(op.lengths.back() - 1, 2); missing != 0) {
    const Value others = flip(slice(spectrum, last, 1, missing), last);
    spectrum = ir::concat({spectrum, mirrored(op, others)}, last);
  }
  const Value pairs = emit(ir::Fft{FftKind::Inverse, op.lengths}, {spectrum});
  return reshape(slice(pairs, last + 1, 0, 1), {pairs.shape().begin(), pairs.shape().end() - 1});
}

Value symmetrized(const ir::Fft& op, Value spectrum) {
  const Value frequency = coordinates(spectrum.graph(), spectrum.shape(), spectrum.rank() - 2);
  const Value length = full_of_size(frequency, op.lengths.back());
  const Value is_own_opposite = is(frequency, 0) | equal(2 * frequency, length);
  return select(is_own_opposite, 0.5 * spectrum + 0.5 * mirrored(op, spectrum), spectrum);
}

bool is_real_inverse(const ir::Node& node) {
  return node.is<ir::Fft>() && node.as<ir::Fft>()->kind == FftKind::RealInverse;
}

}  // namespace

Value real_fft(const ir::Fft& op, Value x) {
  if (op.takes_pairs() && op.gives_pairs()) {
    throw UnsupportedError(ir::text("this device has no Fourier transform of ", x.node().type));
  }
  return op.is_forward() ? real_forward(op, x) : real_inverse(op, x);
}

ir::Graph symmetrize_spectra(const ir::Graph& graph) {
  const auto symmetrize = [](const ir::Node& node, const ir::Values& inputs) {
    return emit(node.op, {symmetrized(*node.as<ir::Fft>(), inputs[0])});
  };
  return rewrite_matching(graph, is_real_inverse, symmetrize);
}

}  // namespace envoi::recipes
