#include "recipes/split_complex.h"

#include <algorithm>
#include <map>
#include <memory>

#include "ir/literal.h"
#include "ir/rewrite.h"
#include "recipes/complex.h"
#include "recipes/formula.h"
#include "recipes/real.h"

namespace envoi::recipes {
namespace {

using complex::Complex;
using ir::Values;

/// Products along an axis of symbolic size take as many doubling steps as this length needs.
constexpr std::int64_t kLongestSymbolicAxis = std::int64_t{1} << 36;

const std::map<ElementOp, Complex (*)(Complex)> kUnary = {
    {ElementOp::Negate, complex::negate}, {ElementOp::Conj, complex::conj},
    {ElementOp::Sqrt, complex::sqrt},     {ElementOp::Rsqrt, complex::rsqrt},
    {ElementOp::Exp, complex::exp},       {ElementOp::Expm1, complex::expm1},
    {ElementOp::Log, complex::log},       {ElementOp::Log1p, complex::log1p},
    {ElementOp::Log2, complex::log2},     {ElementOp::Log10, complex::log10},
    {ElementOp::Sin, complex::sin},       {ElementOp::Cos, complex::cos},
    {ElementOp::Tan, complex::tan},       {ElementOp::Sinh, complex::sinh},
    {ElementOp::Cosh, complex::cosh},     {ElementOp::Tanh, complex::tanh},
    {ElementOp::Asin, complex::asin},     {ElementOp::Acos, complex::acos},
    {ElementOp::Atan, complex::atan},     {ElementOp::Asinh, complex::asinh},
    {ElementOp::Acosh, complex::acosh},   {ElementOp::Atanh, complex::atanh},
};

const std::map<ElementOp, Complex (*)(Complex, Complex)> kBinary = {
    {ElementOp::Add, complex::add},           {ElementOp::Subtract, complex::subtract},
    {ElementOp::Multiply, complex::multiply}, {ElementOp::Divide, complex::divide},
    {ElementOp::Pow, complex::pow},
};

ir::Type interleaved(ir::Type type) {
  if (ir::is_complex(type.dtype)) {
    type.shape.emplace_back(2);
  }
  return {ir::real_type(type.dtype), type.shape};
}

Complex separate(Value pairs) {
  const ir::Shape shape(pairs.shape().begin(), pairs.shape().end() - 1);
  const auto part = [&](int index) {
    return reshape(slice(pairs, pairs.rank() - 1, index, 1), shape);
  };
  return {part(0), part(1)};
}

Value interleave(Complex z) {
  ir::Shape shape = z.re.shape();
  shape.emplace_back(1);
  return emit(ir::Concat{z.re.rank()}, {reshape(z.re, shape), reshape(z.im, shape)});
}

/// The running product along the last axis, in steps that double what each element covers.
Complex running_product(Complex z) {
  const std::int64_t axis = z.re.rank() - 1;
  const ir::Size length = z.re.shape().back();
  const Value position = coordinates(z.re.graph(), z.re.shape(), axis);
  const std::int64_t longest = length.is_literal() ? length.value() : kLongestSymbolicAxis;
  for (std::int64_t reach = 1; reach < longest; reach *= 2) {
    const ir::Roll roll{axis, reach};
    const Complex product = multiply({emit(roll, {z.re}), emit(roll, {z.im})}, z);
    z = complex::select(position < static_cast<double>(reach), z, product);
  }
  return z;
}

Complex product(Complex z, const ir::Dims& axes, const ir::Shape& shape) {
  ir::Dims order = ir::identity_axes(shape.size());
  std::ranges::stable_partition(
      order, [&](std::int64_t axis) { return !std::ranges::binary_search(axes, axis); });
  const ir::Size length = ir::product(ir::permuted(z.re.shape(), axes));
  // A leading 1 makes an empty product right.
  const auto as_rows = [&](Value part, double first) {
    const Value rows = reshape(permute(part, order), {ir::product(shape), length});
    return pad(rows, {0, 1}, {0, 0}, ir::make_literal(part.dtype(), first));
  };
  const Complex running = running_product({as_rows(z.re, 1), as_rows(z.im, 0)});
  return {reshape(slice(running.re, 1, length, 1), shape),
          reshape(slice(running.im, 1, length, 1), shape)};
}

/// Holds a real value as a Complex whose parts are both that value.
class Splitter {
 public:
  explicit Splitter(const ir::Graph& source) : source_(source) {}

  ir::Graph run() {
    for (ir::ValueId input = 0; input < source_.input_count(); ++input) {
      const ir::Type type = interleaved(source_[input].type);
      graph_.add(ir::Input{type.dtype, type.shape});
    }
    for (ir::ValueId id = 0; id < source_.size(); ++id) {
      const ir::ValueId first = graph_.size();
      parts_.push_back(split(id));
      for (ir::ValueId added = first; added < graph_.size(); ++added) {
        graph_.add_origins(added, source_[id].origins);
      }
    }
    for (const ir::ValueId output : source_.outputs()) {
      graph_.add_output((is_complex(output) ? interleave(parts_[output]) : parts_[output].re).id());
    }
    return remove_dead_nodes(std::move(graph_));
  }

 private:
  [[nodiscard]] bool is_complex(ir::ValueId id) const {
    return ir::is_complex(source_[id].type.dtype);
  }

  static Complex real(Value x) { return {x, x}; }

  /// The node on one part of each of its operands.
  Value on_parts(const ir::Node& node, Value Complex::* part) {
    Values inputs;
    for (const ir::ValueId input : node.inputs) {
      inputs.push_back(parts_[input].*part);
    }
    return emit(graph_, node.op, inputs);
  }

  Complex split(ir::ValueId id) {
    const ir::Node& node = source_[id];
    if (node.is<ir::Input>()) {
      return is_complex(id) ? separate({graph_, id}) : real({graph_, id});
    }
    const auto has_parts = [&](ir::ValueId input) { return is_complex(input); };
    if (!is_complex(id) && std::ranges::none_of(node.inputs, has_parts)) {
      return real(on_parts(node, &Complex::re));
    }
    if (const auto* constant = node.as<ir::Constant>()) {
      const ir::Weight pairs{interleaved(node.type), constant->weight->read};
      return separate(emit(graph_, ir::Constant{std::make_shared<ir::Weight>(pairs)}));
    }
    const Complex z = parts_[node.inputs[0]];
    if (const auto* elementwise = node.as<ir::Elementwise>()) {
      return split_elementwise(elementwise->op, node);
    }
    if (node.is<ir::Cast>()) {
      return split_cast(z, is_complex(node.inputs[0]), node.type.dtype);
    }
    if (node.is<ir::Matmul, ir::Convolution>()) {
      const Complex w = parts_[node.inputs[1]];
      const auto times = [&](Value left, Value right) { return emit(node.op, {left, right}); };
      return {times(z.re, w.re) - times(z.im, w.im), times(z.re, w.im) + times(z.im, w.re)};
    }
    if (const auto* op = node.as<ir::Reduce>(); op && op->kind == ir::Reduction::Product) {
      return product(z, op->axes, node.type.shape);
    }
    if (const auto* op = node.as<ir::Scan>(); op && op->kind == ir::Reduction::Product) {
      return running_product(z);
    }
    if (const auto* op = node.as<ir::Scatter>(); op && op->combine == ir::Combine::Multiply) {
      throw UnsupportedError("scatter: complex numbers cannot be combined by multiplying");
    }
    // All else moves or adds elements, and so treats the parts alike.
    return {on_parts(node, &Complex::re), on_parts(node, &Complex::im)};
  }

  static Complex split_cast(Complex z, bool from_complex, DType dtype) {
    if (dtype == DType::Bool) {
      return real(cast(z.re, dtype) | cast(z.im, dtype));
    }
    const Value re = cast(z.re, ir::real_type(dtype));
    if (!ir::is_complex(dtype)) {
      return real(re);
    }
    return {re, from_complex ? cast(z.im, re.dtype()) : full_like(re, 0)};
  }

  Complex split_elementwise(ElementOp op, const ir::Node& node) {
    const Complex z = parts_[node.inputs.front()];
    const Complex w = parts_[node.inputs.back()];
    switch (op) {
      case ElementOp::Real:
        return real(z.re);
      case ElementOp::Imag:
        return real(z.im);
      case ElementOp::Complex:
        return {z.re, w.re};
      case ElementOp::Abs:
        return real(real::hypot(z.re, z.im));
      case ElementOp::Equal:
        return real(equal(z.re, w.re) & equal(z.im, w.im));
      case ElementOp::NotEqual:
        return real(not_equal(z.re, w.re) | not_equal(z.im, w.im));
      case ElementOp::Select:
        return complex::select(z.re, parts_[node.inputs[1]], w);
      default:
        return node.inputs.size() == 1 ? kUnary.at(op)(z) : kBinary.at(op)(z, w);
    }
  }

  const ir::Graph& source_;
  ir::Graph graph_;
  std::vector<Complex> parts_;
};

}  // namespace

ir::Graph split_complex(const ir::Graph& graph) {
  const auto is_complex = [](const ir::Node& node) { return ir::is_complex(node.type.dtype); };
  return std::any_of(graph.begin(), graph.end(), is_complex) ? Splitter(graph).run() : graph;
}

}  // namespace envoi::recipes
