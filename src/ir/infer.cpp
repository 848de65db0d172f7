#include "ir/infer.h"

#include <algorithm>
#include <functional>
#include <limits>

#include "ir/value.h"

namespace envoi::ir {
namespace {

// These leave devices room to count bytes, padded extents and work in 64 bits, unchecked.
constexpr double kMaxElements = 0x1p48;
constexpr double kMaxOperations = 0x1p56;
/// For the attributes of windows. MLX and cuDNN take them in 32 bits.
constexpr std::int64_t kMaxStep = std::numeric_limits<std::int32_t>::max();

/// Empty axes are left out, since the others still make strides. So are symbolic ones.
double count_known(const Shape& shape) {
  double count = 1;
  for (const Size& size : shape) {
    count *= size.is_literal() ? std::max(static_cast<double>(size.value()), 1.0) : 1;
  }
  return count;
}

Shape slice_of(const Shape& shape, std::size_t begin, std::size_t end) {
  return {shape.begin() + static_cast<std::ptrdiff_t>(begin),
          shape.begin() + static_cast<std::ptrdiff_t>(end)};
}

void require_same_dtype(const Type& left, const Type& right) {
  require(left.dtype == right.dtype, "the dtypes ", left.dtype, " and ", right.dtype,
          " must be equal");
}

void require_known(const NumberFormat& format) {
  const std::int64_t bits = format.bits;
  if (format.codes == CodeKind::Integer) {
    require(bits == 8 || (bits >= 4 && bits <= 6), "expected 4, 5, 6 or 8 bits, got ", bits);
  } else {
    require(bits == (format.is_listed() ? 4 : 8) && format.shift == Shift::None,
            "codes that are no integers have bits of their own, and no zeros or offsets");
  }
  require(format.scales == ScaleKind::Number || !format.has_offsets(),
          "offsets need scales that are plain numbers");
}

void require_axis(std::int64_t axis, const Type& type) {
  require(axis >= 0 && axis < std::ssize(type.shape), "axis ", axis, " is not one of ", type);
}

void require_float(const Type& type) {
  require(is_float(type.dtype), "expected a real floating-point operand, got ", type);
}

void require_narrow_float(DType dtype) {
  require(compute_type(dtype) == DType::Float32, "expected float32 or a half type, got ", dtype);
}

void require_wide_float(const Type& type) {
  require(is_float(type.dtype) && !is_half(type.dtype), "expected float32 or float64, got ", type);
}

void require_positive(const Dims& values, std::size_t count) {
  require(values.size() == count, "expected ", count, " values, got ", to_shape(values));
  require(std::ranges::all_of(values, [](std::int64_t value) { return value > 0; }),
          "expected positive values, got ", to_shape(values));
  require(std::ranges::all_of(values, [](std::int64_t value) { return value <= kMaxStep; }),
          to_shape(values), " is above the limit of ", kMaxStep);
}

void require_reducible(Reduction kind, DType dtype) {
  if (kind == Reduction::Sum || kind == Reduction::Product) {
    require(dtype != DType::Bool, "bool cannot be added or multiplied");
  } else {
    require(!is_complex(dtype), "complex numbers have no order");
  }
}

/// Empty axes are left out, as in `count_known`.
Size count_all(Shape shape) {
  std::erase(shape, Size(0));
  return product(shape);
}

void assume_valid(const Shape& shape, Conditions& conditions) {
  for (const Size& size : shape) {
    if (!size.is_literal() && !conditions.assume_at_most(1, size)) {
      throw NotLiteral(size);
    }
  }
  conditions.assume_at_most(count_all(shape), static_cast<std::int64_t>(kMaxElements));
}

/// The multiply-adds of a product or attention, or the like, as a sum of products of sizes.
std::vector<Shape> operation_counts(const Graph& graph, const Node& node, const Shape& result) {
  const auto shape = [&](std::size_t position) -> const Shape& {
    return graph[node.inputs[position]].type.shape;
  };
  std::vector<Shape> counts = {result};
  Shape each;
  if (node.is<Matmul, QuantizedMatmul, GatherMatmul, Distance, Recurrence, PagedRecurrence>()) {
    each = {shape(0).back()};
  } else if (node.is<Eliminate>()) {
    each = {result.end()[-2]};
  } else if (node.is<Convolution>()) {
    each = slice_of(shape(1), 1, shape(1).size());
  } else if (const auto* pool = node.as<Pool>()) {
    each = to_shape(pool->window);
  } else if (node.is<Attention, CachedAttention>()) {
    counts.push_back(shape(0));
    each = {shape(1)[1]};
  }
  for (Shape& count : counts) {
    count.insert(count.end(), each.begin(), each.end());
  }
  return counts;
}

/// One rule for each operator. What its sizes leave open passes, and joins `conditions` if there
/// are any. No symbolic axis is empty then.
class Rules {
 public:
  Rules(const Graph& graph, const Node& node, Conditions* conditions = nullptr)
      : graph_(graph), inputs_(node.inputs), conditions_(conditions) {}

  Type operator()(const Input& op) const { return source(op.dtype, op.shape); }

  Type operator()(const Constant& op) const {
    require(op.weight != nullptr && is_literal(op.weight->type.shape), "expected a weight");
    return source(op.weight->type.dtype, op.weight->type.shape);
  }

  Type operator()(const Literal& op) const {
    require(!is_complex(op.dtype), "a literal is real");
    const std::size_t width = op.dtype == DType::Bool ? 1 : 8 * dtype_size(op.dtype);
    require(width == 64 || op.bits >> width == 0, "the bits do not fit ", op.dtype);
    return source(op.dtype, {});
  }

  Type operator()(const SizeValue& /*op*/) const { return source(DType::Int64, {}); }
  Type operator()(const Iota& op) const { return source(DType::Int64, {op.length}); }

  Type operator()(const Elementwise& op) const {
    const ElementOpInfo& row = info(op.op);
    expect(row.arity);
    const std::size_t first = row.rule == TypeRule::Select ? 1 : 0;
    const DType dtype = in(first).dtype;
    require(accepts(op.op, dtype), "not defined for ", dtype);
    require(first == 0 || in(0).dtype == DType::Bool, "the condition must be bool");
    const DType others = row.rule == TypeRule::ScaleShift ? compute_type(dtype) : dtype;
    Shape shape = in(0).shape;
    for (std::size_t position = 1; position < inputs_.size(); ++position) {
      require(in(position).dtype == others, "expected ", others, ", got ", in(position));
      shape = unify(shape, in(position).shape);
    }
    switch (row.rule) {
      case TypeRule::Predicate:
        return {DType::Bool, shape};
      case TypeRule::ToReal:
        return {real_type(dtype), shape};
      case TypeRule::ToComplex:
        require(!is_half(dtype), "there is no complex type of ", dtype);
        return {dtype == DType::Float32 ? DType::Complex64 : DType::Complex128, shape};
      case TypeRule::ToCode:
        require(dtype == DType::Float32, "expected float32, got ", dtype);
        return {DType::UInt8, shape};
      case TypeRule::FromCode:
        require(dtype == DType::UInt8, "expected uint8, got ", dtype);
        return {DType::Float32, shape};
      default:
        return {dtype, shape};
    }
  }

  Type operator()(const Cast& op) const { return {op.dtype, only().shape}; }

  Type operator()(const Bitcast& op) const {
    const auto has_bits = [](DType dtype) { return is_integer(dtype) || is_float(dtype); };
    const DType from = only().dtype;
    require(has_bits(from) && has_bits(op.dtype) && dtype_size(from) == dtype_size(op.dtype), from,
            " cannot be read as ", op.dtype);
    return {op.dtype, only().shape};
  }

  Type operator()(const Check& /*op*/) const {
    expect(2);
    require(in(1).dtype == DType::Bool, "the condition must be bool");
    return {in(0).dtype, unify(in(0).shape, in(1).shape)};
  }

  Type operator()(const Reshape& op) const {
    const Type& x = only();
    const bool decidable = is_decided(x.shape) && is_decided(op.shape);
    require(!decidable || equal(x.elements(), product(op.shape)), x, " cannot become ", op.shape);
    return {x.dtype, op.shape};
  }

  Type operator()(const Permute& op) const {
    const Type& x = only();
    require(std::ranges::is_permutation(op.axes, identity_axes(x.rank())), to_shape(op.axes),
            " does not list the axes of ", x);
    return {x.dtype, permuted(x.shape, op.axes)};
  }

  Type operator()(const Broadcast& op) const {
    const auto stretches = [&](const Size& from, const Size& to) {
      return (conditions_ == nullptr ? may_equal(from, 1) : from == 1) || equal(from, to);
    };
    require(std::ranges::equal(only().shape, op.shape, stretches), only(), " cannot become ",
            op.shape);
    return {only().dtype, op.shape};
  }

  Type operator()(const Slice& op) const {
    Type result = only();
    require_axis(op.axis, result);
    require(op.step != 0, "the step is 0");
    if (is_decided({op.length}) && may_be_at_most(1, op.length)) {
      const Size last = op.start + (op.length - 1) * op.step;
      require(at_most(0, op.step > 0 ? op.start : last) &&
                  at_most(op.step > 0 ? last : op.start, result.shape[op.axis] - 1),
              "elements ", op.start, " to ", last, " are outside axis ", op.axis, " of ", result);
    }
    result.shape[op.axis] = op.length;
    return result;
  }

  Type operator()(const Strided& op) const {
    const Type& x = only();
    require(op.strides.size() == op.shape.size(), "expected a stride for each axis");
    Size last = op.offset;
    for (std::size_t axis = 0; axis < op.shape.size(); ++axis) {
      require(at_most(0, op.strides[axis]), "a stride is negative");
      last = last + (op.shape[axis] - 1) * op.strides[axis];
    }
    if (is_decided(op.shape) && product(op.shape) != 0) {
      require(at_most(0, op.offset) && at_most(last, product(x.shape) - 1), "elements ", op.offset,
              " to ", last, " are outside ", x);
    }
    return {x.dtype, op.shape};
  }

  Type operator()(const Roll& op) const {
    require_axis(op.axis, only());
    return only();
  }

  Type operator()(const Pad& op) const {
    expect(2);
    Type result = in(0);
    require_same_dtype(result, in(1));
    require(in(1).rank() == 0, "the fill must be 0-d");
    require_padding(op.before, result.rank());
    require_padding(op.after, result.rank());
    for (std::size_t axis = 0; axis < result.rank(); ++axis) {
      result.shape[axis] = result.shape[axis] + op.before[axis] + op.after[axis];
    }
    return result;
  }

  Type operator()(const Concat& op) const {
    expect_at_least(1);
    Type result = in(0);
    for (std::size_t position = 0; position < inputs_.size(); ++position) {
      require_axis(op.axis, in(position));
      require_same_dtype(result, in(position));
      Shape shape = in(position).shape;
      const Size total = shape[op.axis] + (position == 0 ? 0 : result.shape[op.axis]);
      shape[op.axis] = result.shape[op.axis] = total;
      result.shape = unify(result.shape, shape);
    }
    return result;
  }

  Type operator()(const Gather& /*op*/) const {
    const Shape shape = indexed_shape(1);
    return {in(0).dtype, shape};
  }

  Type operator()(const Scatter& op) const {
    const Shape shape = indexed_shape(2);
    unify(shape, in(1).shape);
    require_same_dtype(in(0), in(1));
    if (op.combine != Combine::Replace) {
      const bool orders = op.combine == Combine::Minimum || op.combine == Combine::Maximum;
      require_reducible(orders ? Reduction::Maximum : Reduction::Sum, in(0).dtype);
    }
    return in(0);
  }

  Type operator()(const Reduce& op) const {
    Type result = only();
    require_reducible(op.kind, result.dtype);
    require(std::ranges::adjacent_find(op.axes, std::greater_equal()) == op.axes.end(), "the axes ",
            to_shape(op.axes), " must ascend");
    const bool finds_position = op.kind >= Reduction::ArgMinimum;
    require(!finds_position || op.axes.size() == 1, "expected one axis");
    for (const std::int64_t axis : op.axes) {
      require_axis(axis, result);
      require(!finds_position || result.shape[axis] != 0, "an empty axis has no extreme");
      result.shape[axis] = 1;
    }
    return {finds_position ? DType::Int64 : result.dtype, result.shape};
  }

  Type operator()(const Scan& op) const {
    require_axis(0, only());
    require(op.kind <= Reduction::Maximum, "a scan cannot find positions");
    require_reducible(op.kind, only().dtype);
    return only();
  }

  Type operator()(const ArgSort& /*op*/) const {
    require_axis(0, only());
    require_reducible(Reduction::Maximum, only().dtype);
    return {DType::Int64, only().shape};
  }

  Type operator()(const TopK& op) const {
    Type result = (*this)(ArgSort{});
    Size& length = result.shape.back();
    require(at_most(0, op.start) && at_most(op.start + op.count, length), op.count, " places from ",
            op.start, " on are outside an axis of ", length);
    length = op.count;
    return result;
  }

  Type operator()(const Matmul& /*op*/) const {
    expect(2);
    const Type& left = in(0);
    const Type& right = in(1);
    require_same_dtype(left, right);
    require_reducible(Reduction::Sum, left.dtype);
    const bool ranks_fit = left.rank() >= 2 && (right.rank() == 2 || right.rank() == left.rank());
    require(ranks_fit && equal(left.shape.back(), right.shape[right.rank() - 2]), left,
            " cannot be multiplied by ", right);
    if (right.rank() > 2) {
      unify(slice_of(left.shape, 0, left.rank() - 2), slice_of(right.shape, 0, left.rank() - 2));
    }
    Type result = left;
    result.shape.back() = right.shape.back();
    return result;
  }

  Type operator()(const Convolution& op) const {
    expect(2);
    Type spread = in(0);
    const Type& weight = in(1);
    require_same_dtype(spread, weight);
    require_reducible(Reduction::Sum, spread.dtype);
    require(spread.rank() >= 3 && weight.rank() == spread.rank() && op.groups > 0 &&
                equal(spread.shape.back(), weight.shape.back() * op.groups) &&
                equal(modulo(weight.shape[0], op.groups), 0),
            spread, " does not fit the weight ", weight, " in ", op.groups, " groups");
    require_positive(op.input_dilations, spread.rank() - 2);
    for (std::size_t axis = 1; axis + 1 < spread.rank(); ++axis) {
      require(at_most(1, weight.shape[axis]), "the window is empty");
      const std::int64_t dilation = op.input_dilations[axis - 1];
      if (dilation > 1) {
        spread.shape[axis] = maximum((spread.shape[axis] - 1) * dilation + 1, 0);
      }
    }
    Type result = slide(spread, slice_of(weight.shape, 1, weight.rank() - 1), op);
    result.shape.back() = weight.shape[0];
    return result;
  }

  Type operator()(const Pool& op) const {
    const Type& x = only();
    require(op.kind == Reduction::Sum || op.kind == Reduction::Maximum, "expected sum or maximum");
    require_reducible(op.kind, x.dtype);
    require(x.rank() >= 3, x, " has no spatial axis");
    require_positive(op.window, x.rank() - 2);
    return slide(x, to_shape(op.window), op);
  }

  Type operator()(const Softmax& /*op*/) const { return normalized(1); }
  Type operator()(const LayerNorm& /*op*/) const { return normalized(3); }
  Type operator()(const RmsNorm& /*op*/) const { return normalized(2); }

  Type operator()(const Attention& /*op*/) const {
    require(inputs_.size() == 3 || inputs_.size() == 4, "expected 3 or 4 operands");
    Type result = attended();
    if (inputs_.size() == 4) {
      if (in(3).dtype != DType::Bool) {
        require_same_dtype(result, in(3));
      }
      const Shape& query = in(0).shape;
      unify(in(3).shape, {query[0], query[2], query[1], in(1).shape[1]});
    }
    return result;
  }

  Type operator()(const CachedAttention& op) const {
    expect(4);
    Type result = attended();
    require(op.window >= 0, "the window is negative");
    require(at_most(1, in(0).shape[3]), "the queries have no features");
    require(in(3).dtype == DType::Int64, "the positions must be int64");
    unify(in(3).shape, slice_of(result.shape, 0, 2));
    return result;
  }

  Type operator()(const PagedAttention& op) const {
    expect_at_least(op.kTable + 1);
    const bool is_quantized = in(op.kKeys).dtype == DType::Int8;
    const std::size_t pools_end = (is_quantized ? op.kValueScales : op.kTable) + 1;
    expect(pools_end + (op.has_sinks ? 1 : 0));
    const Shape& query = in(op.kQueries).shape;
    const Shape& value = in(op.kValues).shape;
    const Shape& table = in(op.kTable).shape;
    require(query.size() == 3 && value.size() == 4 && table.size() == 2, "a rank is wrong");
    require_narrow_float(in(op.kQueries).dtype);
    require_same_dtype(in(op.kKeys), in(op.kValues));
    unify(in(op.kKeys).shape, {value[0], value[1], value[2], query[2]});
    unify(in(op.kSpans).shape, {table[0], 3});
    require(in(op.kSpans).dtype == DType::Int64 && in(op.kTable).dtype == DType::Int64,
            "the spans and the table must be int64");
    require(equal(modulo(query[1], value[1]), 0), query[1], " heads do not divide into ", value[1],
            " groups");
    require(op.window >= 0 && op.soft_cap >= 0, "the window or the cap is negative");
    if (!is_quantized) {
      require_narrow_float(in(op.kKeys).dtype);
    }
    for (std::size_t scales = op.kKeyScales; scales < pools_end; ++scales) {
      require(in(scales).dtype == DType::Float32, "the scales must be float32");
      unify(in(scales).shape, slice_of(value, 0, 3));
    }
    if (op.has_sinks) {
      require(op.soft_cap == 0, "sinks cannot go with a cap");
      require(in(pools_end).dtype == DType::Float32, "the sinks must be float32");
      unify(in(pools_end).shape, {query[1]});
    }
    return {in(op.kQueries).dtype, {query[0], query[1], value[3]}};
  }

  Type operator()(const Recurrence& op) const {
    expect(op.kStates + 1);
    Type result = recurrence(1);
    require(in(op.kStates).shape[0] == 1, "expected one state, got ", in(op.kStates));
    return result;
  }

  Type operator()(const PagedRecurrence& /*op*/) const {
    const bool has_norms = inputs_.size() == Recurrence::kSlots + 2;
    expect(Recurrence::kSlots + 1 + std::size_t{has_norms});
    require(!has_norms || in(Recurrence::kSlots + 1) == Type{DType::Float32, {4}},
            "expected a scale and an epsilon for each norm");
    const Type& slots = in(Recurrence::kSlots);
    require(slots.rank() == 1 && slots.dtype == DType::Int64 &&
                in(Recurrence::kSpans).dtype == DType::Int64,
            "the spans and a vector of slots must be int64");
    unify(in(Recurrence::kSpans).shape, {slots.shape[0], 3});
    return recurrence(slots.shape[0]);
  }

  Type operator()(const Distance& /*op*/) const {
    Type result = (*this)(Matmul{});
    require_wide_float(result);
    return result;
  }

  Type operator()(const Eliminate& /*op*/) const {
    const Type& x = only();
    require_wide_float(x);
    require(x.rank() >= 2 && at_most(x.shape.end()[-2], x.shape.back()),
            "expected matrices with no more rows than columns, got ", x);
    return x;
  }

  Type operator()(const Fft& op) const {
    const Type& x = only();
    require_wide_float(x);
    const auto is_positive = [&](const Size& length) { return at_most(1, length); };
    require(!op.lengths.empty() && op.lengths.size() <= Fft::kMaxAxes &&
                std::ranges::all_of(op.lengths, is_positive),
            "expected one to three positive lengths, got ", op.lengths);
    const std::size_t own_axes = op.lengths.size() + (op.takes_pairs() ? 1 : 0);
    require(x.rank() >= own_axes, x, " has too few axes");

    Shape signal = slice_of(x.shape, 0, x.rank() - own_axes);
    signal.insert(signal.end(), op.lengths.begin(), op.lengths.end());
    Shape spectrum = signal;
    if (op.takes_pairs() && op.gives_pairs()) {
      signal.emplace_back(2);
    } else {
      spectrum.back() = floor_divide(spectrum.back(), 2) + 1;
    }
    spectrum.emplace_back(2);
    unify(x.shape, op.is_forward() ? signal : spectrum);
    return {x.dtype, op.is_forward() ? spectrum : signal};
  }

  Type operator()(const Dequantize& op) const {
    require_narrow_float(op.dtype);
    return {op.dtype, quantized_shape(0, inputs_.size(), op.format)};
  }

  Type operator()(const QuantizedMatmul& op) const {
    const Shape weights = quantized_shape(1, inputs_.size(), op.format);
    Type result = in(0);
    require_narrow_float(result.dtype);
    require(weights.size() == 2 && result.rank() >= 1 && equal(result.shape.back(), weights[1]),
            result, " cannot be multiplied by the weights ", weights);
    result.shape.back() = weights[0];
    return result;
  }

  Type operator()(const GatherMatmul& op) const {
    expect_at_least(3);
    const Type& x = in(0);
    const Type& experts = in(inputs_.size() - 1);
    require_narrow_float(x.dtype);
    if (op.format.is_plain()) {
      expect(3);
      require_same_dtype(x, in(1));
    }
    const Shape weights =
        op.format.is_plain() ? in(1).shape : quantized_shape(1, inputs_.size() - 1, op.format);
    require(weights.size() == 3 && is_literal(weights) && product(weights) != 0 && x.rank() >= 1 &&
                equal(x.shape.back(), weights[2]),
            x, " cannot be multiplied by the experts ", weights);
    require(experts.dtype == DType::Int64 && experts.rank() == x.rank() &&
                experts.shape.back().is_literal(),
            "expected a fixed number of int64 experts for each row of ", x, ", got ", experts);
    Shape shape =
        unify(slice_of(x.shape, 0, x.rank() - 1), slice_of(experts.shape, 0, x.rank() - 1));
    shape.insert(shape.end(), {experts.shape.back(), weights[1]});
    return {x.dtype, shape};
  }

  Type operator()(const ReadSize& op) const {
    require(op.symbol >= 0, "the symbol is negative");
    require(only() == Type{DType::Int64, {}}, "expected a 0-d int64, got ", only());
    return only();
  }

  Type operator()(const Branch& op) const {
    expect_at_least(1);
    require(in(0) == Type{DType::Bool, {}}, "expected a 0-d bool, got ", in(0));
    require_callable(op.if_true, 1);
    require_callable(op.if_false, 1);
    const Graph& first = *op.if_true;
    const Graph& second = *op.if_false;
    require(first.outputs().size() == second.outputs().size(), "the arms' outputs differ");
    for (std::size_t index = 0; index < first.outputs().size(); ++index) {
      require_same_dtype(first[first.outputs()[index]].type, second[second.outputs()[index]].type);
    }
    return {DType::Bool, {}};
  }

  Type operator()(const Loop& op) const {
    require_callable(op.condition, 0);
    require_callable(op.body, 0);
    const Graph& condition = *op.condition;
    const Graph& body = *op.body;
    require(condition.outputs().size() == 1 &&
                condition[condition.outputs()[0]].type == Type{DType::Bool, {}},
            "the condition must give one 0-d bool");
    require(body.outputs().size() <= inputs_.size(), "the body has more outputs than inputs");
    for (std::size_t index = 0; index < body.outputs().size(); ++index) {
      require_same_dtype(body[body.outputs()[index]].type, in(index));
    }
    return {DType::Bool, {}};
  }

  Type operator()(const Result& op) const {
    expect(1);
    const Node& owner = graph_[inputs_[0]];
    require(owner.is<Branch, Loop>(), "the operand must be a branch or loop");
    const Graph& inner = owner.is<Loop>() ? *owner.as<Loop>()->body : *owner.as<Branch>()->if_true;
    require(op.index >= 0 && op.index < std::ssize(inner.outputs()), "no output ", op.index);
    return {inner[inner.outputs()[op.index]].type.dtype, op.shape};
  }

 private:
  [[nodiscard]] bool equal(const Size& left, const Size& right) const {
    return conditions_ == nullptr ? may_equal(left, right) : conditions_->assume_equal(left, right);
  }

  [[nodiscard]] bool at_most(const Size& left, const Size& right) const {
    return conditions_ == nullptr ? may_be_at_most(left, right)
                                  : conditions_->assume_at_most(left, right);
  }

  /// Whether it is known which of the axes are empty.
  [[nodiscard]] bool is_decided(const Shape& shape) const {
    return conditions_ != nullptr || is_literal(shape);
  }

  /// The shape that both must be, with as many literals as they have between them.
  Shape unify(const Shape& left, const Shape& right) const {  // NOLINT(modernize-use-nodiscard)
    const auto are_equal = [&](const Size& a, const Size& b) { return equal(a, b); };
    require(std::ranges::equal(left, right, are_equal), "the shapes ", left, " and ", right,
            " must be equal");
    Shape result = left;
    for (std::size_t axis = 0; axis < right.size(); ++axis) {
      if (right[axis].is_literal()) {
        result[axis] = right[axis];
      }
    }
    return result;
  }

  void require_padding(const Shape& amounts, std::size_t count) const {
    require(amounts.size() == count, "expected ", count, " paddings, got ", amounts);
    require(std::ranges::all_of(amounts, [&](const Size& size) { return at_most(0, size); }),
            "the padding ", amounts, " is negative");
  }

  void expect(std::size_t count) const {
    require(inputs_.size() == count, "expected ", count, " operands, got ", inputs_.size());
  }

  void expect_at_least(std::size_t count) const {
    require(inputs_.size() >= count, "expected ", count, " or more operands, got ", inputs_.size());
  }

  [[nodiscard]] const Type& in(std::size_t position) const {
    const Node& operand = graph_[inputs_[position]];
    require(!operand.is<Branch, Loop>(), "a branch or loop is used only through its results");
    return operand.type;
  }

  [[nodiscard]] const Type& only() const {
    expect(1);
    return in(0);
  }

  [[nodiscard]] Type source(DType dtype, const Shape& shape) const {
    expect(0);
    return {dtype, shape};
  }

  /// The shape that the indices from operand `first` on select from operand 0.
  [[nodiscard]] Shape indexed_shape(std::size_t first) const {
    expect_at_least(first + 1);
    const Type& data = in(0);
    const std::size_t count = inputs_.size() - first;
    require(count <= data.rank(), count, " indices are too many for ", data);
    Shape shape = in(first).shape;
    for (std::size_t axis = 0; axis < count; ++axis) {
      require(in(first + axis).dtype == DType::Int64, "an index must be int64");
      shape = unify(shape, in(first + axis).shape);
    }
    shape.insert(shape.end(), data.shape.begin() + static_cast<std::ptrdiff_t>(count),
                 data.shape.end());
    const bool has_elements = is_literal(shape) && product(shape) != 0;
    require(!has_elements || product(data.shape) != 0, "an index is out of range for ", data);
    return shape;
  }

  /// What the queries, keys and values give, which are the first three operands.
  [[nodiscard]] Type attended() const {
    for (std::size_t position = 0; position < 3; ++position) {
      require(in(position).rank() == 4, "expected rank 4, got ", in(position));
      require_same_dtype(in(0), in(position));
    }
    require_float(in(0));
    const Shape& query = in(0).shape;
    const Shape& key = in(1).shape;
    const Shape& value = in(2).shape;
    unify(key, {query[0], value[1], value[2], query[3]});
    unify({value[0]}, {query[0]});
    require(query[2] == 0 || equal(modulo(query[2], key[2]), 0), query[2],
            " heads do not divide into ", key[2], " groups");
    return {in(0).dtype, {query[0], query[1], query[2], value[3]}};
  }

  /// The shape of the quantized values that the operands from `first` on stand for.
  [[nodiscard]] Shape quantized_shape(std::size_t first, std::size_t end,
                                      const NumberFormat& format) const {
    require_known(format);
    require(end == first + format.parts(), "expected ", format.parts(),
            " parts of quantized values");
    const Type& codes = in(first + NumberFormat::kCodes);
    require(codes.dtype == DType::UInt8 && codes.rank() >= 1, "expected uint8 codes, got ", codes);
    const std::size_t last = codes.rank() - 1;
    Shape shape = slice_of(codes.shape, 0, last);
    // How many numbers a part has in a row. Each serves as many of `served`.
    const auto count = [&](std::size_t position, std::int64_t served) {
      const Type& part = in(first + position);
      require(part.rank() == codes.rank(), part, " does not have the rank of the codes ", codes);
      shape = unify(shape, slice_of(part.shape, 0, last));
      const std::int64_t own = part.shape[last].value();
      require(own > 0 && served % own == 0, served, " values do not divide into ", own, " groups");
      return own;
    };
    const auto require_alike = [&](std::size_t position, DType dtype, const Type& model) {
      require(in(first + position).dtype == dtype, "expected ", dtype, ", got ",
              in(first + position));
      unify(in(first + position).shape, model.shape);
    };

    const std::int64_t stream = codes.shape[last].value() * 8;
    require(stream % format.bits == 0, codes, " does not hold whole codes of ", format.bits,
            " bits");
    const std::int64_t groups = count(NumberFormat::kScales, stream / format.bits);
    const Type& scales = in(first + NumberFormat::kScales);
    if (format.scales != ScaleKind::Number) {
      require(scales.dtype == DType::UInt8, "expected uint8 scales, got ", scales);
    } else if (!format.has_blocks ||
               (scales.dtype != DType::UInt8 && scales.dtype != DType::Int8)) {
      require_narrow_float(scales.dtype);
    }
    if (format.shift != Shift::None) {
      require_alike(NumberFormat::kShifts, format.has_zeros() ? DType::UInt8 : scales.dtype,
                    scales);
    }
    if (format.has_blocks) {
      const Type& blocks = in(first + format.block_scales());
      require_narrow_float(blocks.dtype);
      count(format.block_scales(), groups);
      require_alike(format.parts() - 1, blocks.dtype, blocks);
    }
    shape.emplace_back(stream / format.bits);
    return shape;
  }

  [[nodiscard]] Type recurrence(const Size& spans) const {
    using Op = Recurrence;
    const bool is_paged = inputs_.size() > Op::kSlots;
    for (std::size_t operand = 0; operand <= Op::kStates; ++operand) {
      const bool is_narrow = is_paged && operand <= Op::kValues && is_half(in(operand).dtype);
      require(is_narrow || in(operand).dtype == DType::Float32, "expected float32, got ",
              in(operand));
    }
    require_same_dtype(in(Op::kQueries), in(Op::kKeys));
    const Shape& query = in(Op::kQueries).shape;
    const Shape& decay = in(Op::kDecay).shape;
    const Shape& states = in(Op::kStates).shape;
    require(query.size() == 3 && decay.size() == 4 && states.size() == 4, "a rank is wrong");
    const Size& tokens = query[0];
    const Shape sizes = {query[1], states[1], states[2], states[3]};
    require(at_most(1, tokens) && is_literal(sizes) && product(sizes) != 0,
            "expected tokens, and fixed sizes that are not 0");
    require(states[1].value() <= Op::kMaxStateSize, "keys of ", states[1],
            " are above the limit of ", Op::kMaxStateSize);
    require(states[2].value() % query[1].value() == 0, states[2], " heads do not divide into ",
            query[1], " groups");
    unify(query, {tokens, query[1], states[1]});
    unify(in(Op::kKeys).shape, query);
    unify(in(Op::kValues).shape, {tokens, states[2], states[3]});
    unify(in(Op::kBeta).shape, {tokens, states[2]});
    unify(decay, {tokens, decay[1] == 1 ? 1 : states[1], states[2], decay[3] == 1 ? 1 : states[3]});
    return {DType::Float32, {tokens + spans * states[1], states[2], states[3]}};
  }

  template <class Windowed>
  [[nodiscard]] Type slide(Type x, const Shape& window, const Windowed& op) const {
    require_positive(op.strides, window.size());
    require_positive(op.dilations, window.size());
    require_padding(op.before, window.size());
    require_padding(op.after, window.size());
    for (std::size_t axis = 0; axis < window.size(); ++axis) {
      x.shape[axis + 1] = x.shape[axis + 1] + op.before[axis] + op.after[axis];
    }
    require_valid(x.shape);
    if (conditions_ != nullptr) {
      assume_valid(x.shape, *conditions_);
    }
    for (std::size_t axis = 0; axis < window.size(); ++axis) {
      const Size count =
          window_count(x.shape[axis + 1], window[axis], op.strides[axis], op.dilations[axis]);
      require(at_most(1, count), "the window ", window, " is larger than the padded input");
      x.shape[axis + 1] = count;
    }
    return x;
  }

  [[nodiscard]] Type normalized(std::size_t count) const {
    expect(count);
    require_float(in(0));
    require_axis(0, in(0));
    for (std::size_t position = 1; position < count; ++position) {
      require_same_dtype(in(0), in(position));
      unify({in(0).shape.back()}, in(position).shape);
    }
    return in(0);
  }

  void require_callable(const GraphPtr& callee, std::size_t first) const {
    require(callee != nullptr && callee->input_count() == inputs_.size() - first,
            "expected a graph of ", inputs_.size() - first, " inputs");
    for (ValueId input = 0; input < callee->input_count(); ++input) {
      require_same_dtype((*callee)[input].type, in(first + input));
      unify((*callee)[input].type.shape, in(first + input).shape);
    }
  }

  const Graph& graph_;
  const std::vector<ValueId>& inputs_;
  Conditions* conditions_;
};

}  // namespace

Size window_count(const Size& size, const Size& window, std::int64_t stride,
                  std::int64_t dilation) {
  return floor_divide(size - ((window - 1) * dilation + 1), stride) + 1;
}

void require_valid(const Shape& shape) {
  require(shape.size() <= kMaxRank, "rank ", shape.size(), " is above the limit of ", kMaxRank);
  require(std::ranges::all_of(shape, [](const Size& size) { return may_be_at_most(0, size); }),
          "the shape ", shape, " has a negative size");
  require(count_known(shape) <= kMaxElements, "the shape ", shape,
          " is too large: the limit is 2^48 elements");
}

double count_operations(const Graph& graph, const Node& node, const Shape& result) {
  if (!node.traits().is_anchor()) {
    return count_known(result);
  }
  double total = 0;
  for (const Shape& count : operation_counts(graph, node, result)) {
    total += count_known(count);
  }
  return total;
}

void assume_rule_holds(const Graph& graph, const Node& node, Conditions& conditions) {
  assume_valid(node.type.shape, conditions);
  std::visit(Rules(graph, node, &conditions), node.op);
  if (node.traits().is_anchor()) {
    Size total = 0;
    for (const Shape& count : operation_counts(graph, node, node.type.shape)) {
      total = total + count_all(count);
    }
    conditions.assume_at_most(total, static_cast<std::int64_t>(kMaxOperations));
  }
}

Type infer_type(const Graph& graph, const Node& node) {
  try {
    Type type = std::visit(Rules(graph, node), node.op);
    require_valid(type.shape);
    require(count_operations(graph, node, type.shape) <= kMaxOperations, "giving ", type,
            " is too much work: the limit is 2^56 operations");
    return type;
  } catch (const SizeOverflow& error) {
    throw SizeOverflow(text(op_name(node.op), ": ", error.what()));
  } catch (const GraphError& error) {
    throw GraphError(text(op_name(node.op), ": ", error.what()));
  }
}

}  // namespace envoi::ir
