#include "devices/mlx/operators.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "devices/mlx/attention.h"

namespace envoi::mlx_device {
namespace {

using ir::Combine;
using ir::Reduction;

std::vector<int> leading_axes(std::size_t count) {
  std::vector<int> axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

/// Metal lacks some kernels for bool.
mx::array to_number(const mx::array& x) {
  return x.dtype() == mx::bool_ ? mx::astype(x, mx::uint8) : x;
}

mx::array nan_flags(const mx::array& x) {
  return to_number(mx::isnan(x));
}

mx::array with_nan_at(const mx::array& flags, const mx::array& x) {
  return mx::where(flags, number(std::numeric_limits<double>::quiet_NaN(), x), x);
}

mx::array slice(const ir::Slice& op, const mx::array& x) {
  const int size = x.shape(to_int(op.axis));
  const std::int64_t length = op.length.value();
  const std::int64_t step = length > 1 ? op.step : 1;
  const std::int64_t last = op.start.value() + (length - 1) * step;
  mx::Shape start(x.ndim(), 0);
  mx::Shape stop = x.shape();
  mx::Shape steps(x.ndim(), 1);
  start[op.axis] = to_int(op.start.value());
  steps[op.axis] = to_int(step);
  if (step > 0) {
    stop[op.axis] = to_int(last + 1);
    return mx::slice(x, start, stop, steps);
  }
  // A negative stop counts from the end, as in Python.
  stop[op.axis] = to_int(last - 1 - size);
  // Several MLX kernels have mistaken a reversed view for dense memory.
  return mx::contiguous(mx::slice(x, start, stop, steps));
}

mx::array strided(const ir::Strided& op, const mx::array& x) {
  const ir::Dims strides = ir::to_dims(op.strides);
  const mx::array view = mx::as_strided(mx::contiguous(x), to_mlx(op.shape),
                                        {strides.begin(), strides.end()}, op.offset.value());
  // MLX may flag overlapping windows as dense, and then reduce over the wrong elements.
  return mx::contiguous(view);
}

mx::array roll(const ir::Roll& op, const mx::array& x) {
  const int axis = to_int(op.axis);
  const int shift = to_int(op.shift.value() % x.shape(axis));
  return shift == 0 ? x : mx::roll(x, shift, axis);
}

/// The operands from `first` on, as indices into the leading axes of operand 0.
Arrays clamped_indices(const Arrays& operands, std::size_t first) {
  Arrays indices;
  for (std::size_t position = first; position < operands.size(); ++position) {
    const mx::array& index = operands[position];
    // MLX would print a lone number into the kernel's source, and compile that for each new size.
    const mx::array ends({0, operands[0].shape()[position - first] - 1});
    const mx::array last = mx::squeeze(mx::slice(ends, {1}, {2}));
    indices.push_back(mx::astype(mx::clip(index, number(0, index), last), mx::int32));
  }
  return indices;
}

/// The shape of what `count` indices select from `data`, with the indexed axes kept.
mx::Shape block_shape(const mx::array& data, std::size_t count) {
  mx::Shape shape = data.shape();
  std::fill_n(shape.begin(), count, 1);
  return shape;
}

mx::array gather(const Arrays& operands, const mx::Shape& shape) {
  const Arrays indices = clamped_indices(operands, 1);
  const mx::array& data = operands[0];
  const mx::Shape block = block_shape(data, indices.size());
  return mx::reshape(mx::gather(data, indices, leading_axes(indices.size()), block), shape);
}

/// MLX skips NaN, where the IR points at the first one.
mx::array position_of_extreme(Reduction kind, const mx::array& x, int axis) {
  mx::array position = kind == Reduction::ArgMinimum ? mx::argmin(to_number(x), axis, true)
                                                     : mx::argmax(to_number(x), axis, true);
  if (!is_float(x)) {
    return position;
  }
  const mx::array flags = nan_flags(x);
  return mx::where(mx::any(flags, axis, true), mx::argmax(flags, axis, true), position);
}

mx::array reduce(const ir::Reduce& op, const mx::array& x) {
  const std::vector<int> axes = to_ints(op.axes);
  constexpr bool kKeepAxes = true;
  switch (op.kind) {
    case Reduction::Sum:
      return mx::sum(to_accurate_type(x), axes, kKeepAxes);
    case Reduction::Product:
      return mx::prod(to_compute_type(x), axes, kKeepAxes);
    case Reduction::Minimum:
      return mx::min(to_number(x), axes, kKeepAxes);
    case Reduction::Maximum:
      return mx::max(to_number(x), axes, kKeepAxes);
    default:
      return position_of_extreme(op.kind, x, axes[0]);
  }
}

mx::array scan(Reduction kind, const mx::array& x) {
  constexpr int kLastAxis = -1;
  if (kind == Reduction::Sum) {
    return mx::cumsum(to_accurate_type(x), kLastAxis);
  }
  if (kind == Reduction::Product) {
    return mx::cumprod(to_accurate_type(x), kLastAxis);
  }
  const mx::array extremes = kind == Reduction::Minimum ? mx::cummin(to_number(x), kLastAxis)
                                                        : mx::cummax(to_number(x), kLastAxis);
  return is_float(x) ? with_nan_at(mx::cummax(nan_flags(x), kLastAxis), extremes) : extremes;
}

/// Integers in the order of the values, with every NaN equal and largest, and -0 equal to 0.
mx::array sort_keys(const mx::array& x) {
  if (!is_float(x)) {
    return to_number(x);
  }
  const mx::array bits = mx::view(to_compute_type(x), mx::int32);
  const mx::array magnitude = bits & mx::array(0x7fffffff);
  const mx::array infinity(0x7f800000);
  const mx::array ordered = mx::where(bits < mx::array(0), -magnitude, magnitude);
  return mx::where(magnitude > infinity, mx::array(0x7f800001), ordered);
}

mx::array argsort(const ir::ArgSort& op, const mx::array& x) {
  // Inverting the keys reverses the order of all but equal values.
  const mx::array keys = op.descending ? mx::bitwise_invert(sort_keys(x)) : sort_keys(x);
  return mx::argsort(mx::contiguous(keys), -1);
}

mx::array dispatch(const ir::Node& node, const Arrays& in) {
  const mx::Shape shape = to_mlx(node.type.shape);
  const auto cases = ir::Overloaded{
      [&](const ir::Iota&) { return mx::arange(shape[0]); },
      [&](const ir::Elementwise& op) { return elementwise(op.op, in, mx::default_device()); },
      [&](const ir::Cast& op) { return cast(in[0], to_mlx(op.dtype)); },
      [&](const ir::Bitcast& op) { return mx::view(in[0], to_mlx(op.dtype)); },
      [&](const ir::Reshape&) { return mx::reshape(in[0], shape); },
      [&](const ir::Permute& op) { return mx::transpose(in[0], to_ints(op.axes)); },
      [&](const ir::Broadcast&) { return mx::broadcast_to(in[0], shape); },
      [&](const ir::Slice& op) { return slice(op, in[0]); },
      [&](const ir::Strided& op) { return strided(op, in[0]); },
      [&](const ir::Roll& op) { return roll(op, in[0]); },
      [&](const ir::Pad& op) {
        return mx::pad(in[0], leading_axes(shape.size()), to_mlx(op.before), to_mlx(op.after),
                       in[1]);
      },
      [&](const ir::Concat& op) { return mx::concatenate(in, to_int(op.axis)); },
      [&](const ir::Gather&) { return gather(in, shape); },
      [&](const ir::Scatter& op) { return scatter(op.combine, in); },
      [&](const ir::Reduce& op) { return reduce(op, in[0]); },
      [&](const ir::Scan& op) { return scan(op.kind, in[0]); },
      [&](const ir::ArgSort& op) { return argsort(op, in[0]); },
      [&](const ir::Matmul&) { return matmul(in); },
      [&](const ir::Convolution& op) { return convolution(op, in); },
      [&](const ir::Softmax&) { return row_softmax(in[0]); },
      [&](const ir::LayerNorm& op) { return layer_norm(op, in); },
      [&](const ir::RmsNorm& op) { return rms_norm(op, in); },
      [&](const ir::Attention& op) { return attention(op, in); },
      [&](const ir::QuantizedMatmul& op) { return quantized_matmul(op, in); },
      [&](const ir::GatherMatmul& op) { return gather_matmul(op, in); },
      [&](const ir::Fft& op) { return fft(op, in[0]); },
      // `has_kernel` has left the other composites to their recipes.
      [&](const auto&) -> mx::array {
        throw UnsupportedError(ir::text("the mlx device has no ", ir::op_name(node.op)));
      }};
  return std::visit(cases, node.op);
}

}  // namespace

mx::array scatter(Combine combine, const Arrays& operands) {
  const Arrays indices = clamped_indices(operands, 2);
  const std::vector<int> axes = leading_axes(indices.size());
  const mx::array& data = operands[0];
  mx::Shape shape = indices[0].shape();
  for (const int size : block_shape(data, indices.size())) {
    shape.push_back(size);
  }
  // Metal cannot scatter 64-bit values. MLX's CPU can, in the same memory.
  const mx::Device device = data.itemsize() == 8 ? mx::Device::cpu : mx::default_device();
  const mx::array updates = mx::reshape(operands[1], shape, device);
  if (combine == Combine::Replace) {
    return mx::scatter(data, indices, updates, axes, device);
  }

  const mx::array target = to_number(to_compute_type(data));
  const mx::array values = to_number(to_compute_type(updates));
  if (combine == Combine::Add) {
    return mx::scatter_add(target, indices, values, axes, device);
  }
  if (combine == Combine::Multiply) {
    return mx::scatter_prod(target, indices, values, axes, device);
  }
  mx::array extremes = combine == Combine::Minimum
                           ? mx::scatter_min(target, indices, values, axes, device)
                           : mx::scatter_max(target, indices, values, axes, device);
  if (!is_float(data)) {
    return extremes;
  }
  return with_nan_at(mx::scatter_max(nan_flags(target), indices, nan_flags(values), axes),
                     extremes);
}

mx::array compute(const ir::Node& node, const Arrays& operands) {
  const mx::array result = dispatch(node, operands);
  if (result.shape() != to_mlx(node.type.shape)) {
    throw DeviceError(
        ir::text("mlx: ", ir::op_name(node.op), " gave another shape than ", node.type));
  }
  return result.dtype() == mx::float64 ? mx::astype(result, mx::float32) : result;
}

}  // namespace envoi::mlx_device
