#include "passes/integer_products.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "ir/bounds.h"
#include "ir/literal.h"
#include "ir/rewrite.h"
#include "passes/affine.h"
#include "passes/constness.h"
#include "passes/matching.h"

namespace envoi::passes {
namespace {

using ir::ElementOp;
using ir::Shape;
using ir::Value;

constexpr int kLargestCode = 255;
/// What flipping the top bit adds to an int8.
constexpr int kSignOffset = 128;
/// So many products of 255 and -128 still fit an int32.
constexpr std::int64_t kDeepestSum = 65536;

std::optional<double> number_of(Value parameter) {
  if (ir::is_float(parameter.dtype())) {
    return number_in(parameter);
  }
  const auto* literal = beneath<ir::Broadcast, ir::Reshape>(parameter).node().as<ir::Literal>();
  return literal != nullptr ? std::optional<double>(to_integer(*literal)) : std::nullopt;
}

/// The zero point of the codes once they are unsigned, if that is one known code.
std::optional<int> unsigned_zero(const Affine& affine) {
  const std::optional<double> number = affine.zero ? number_of(*affine.zero) : 0.0;
  if (!number) {
    return std::nullopt;
  }
  const double zero = *number + (affine.codes.dtype() == DType::Int8 ? kSignOffset : 0);
  const bool is_code = zero >= 0 && zero <= kLargestCode && zero == std::floor(zero);
  return is_code ? std::optional(static_cast<int>(zero)) : std::nullopt;
}

/// The same order of codes in the other type of byte, or in their own.
Value as_bytes(Value codes, DType dtype) {
  if (codes.dtype() == dtype) {
    return codes;
  }
  const Value bits = bitcast(codes, DType::UInt8);
  return bitcast(bits ^ full_like(bits, kSignOffset), dtype);
}

bool is_unpadded(const ir::Convolution& op) {
  const auto is_zero = [](const ir::Size& size) { return size == 0; };
  return std::ranges::all_of(op.before, is_zero) && std::ranges::all_of(op.after, is_zero) &&
         ir::product(op.input_dilations) == 1;
}

/// Clears a convolution's padding, and gives it for every axis of the input.
Shape take_padding(Shape& spatial) {
  Shape all = std::exchange(spatial, Shape(spatial.size(), 0));
  all.insert(all.begin(), 0);
  all.emplace_back(0);
  return all;
}

/// One Matmul or Convolution, whose operands are both Affine.
class Product {
 public:
  /// With `shifts_afterwards`, the integer product gets no zero point.
  Product(const ir::Node& node, const Affine& x, const Affine& weights, bool shifts_afterwards)
      : node_(node),
        convolution_(node.as<ir::Convolution>()),
        x_(x),
        weights_(weights),
        shifts_afterwards_(shifts_afterwards) {}

  [[nodiscard]] bool can_sum_codes() const {
    const std::int64_t rank = x_.codes.rank();
    const std::int64_t first = convolution_ != nullptr ? 1 : rank - 1;
    const bool rows_fit =
        repeats_along(x_.zero, first, rank) && repeats_along(x_.scale, first, rank);
    // A zero point that is known only later is taken off afterwards, which padding would upset.
    const bool can_correct = node_.type.dtype == DType::Float32 &&
                             (convolution_ == nullptr || is_unpadded(*convolution_));
    const bool zero_fits = unsigned_zero(x_) || can_correct;
    const bool is_symmetric = unsigned_zero(weights_) == kSignOffset;
    // Any other zero point of theirs is taken off with the sums of the rows.
    const bool can_shift = convolution_ == nullptr && unsigned_zero(weights_) && unsigned_zero(x_);
    if (!rows_fit || !zero_fits || !(is_symmetric || can_shift)) {
      return false;
    }
    const ir::Dims axes = summed_axes();
    const ir::Size depth = ir::product(ir::permuted(weights_.codes.shape(), axes));
    const bool fits = surely_at_most(depth, is_symmetric ? kDeepestSum : kDeepestSum / 2);
    return (fits || node_.type.dtype == DType::Int32) &&
           repeats_along(weights_.scale, axes.front(), axes.back() + 1);
  }

  [[nodiscard]] Value result(Constness& constness) const {
    const std::optional<int> zero = unsigned_zero(x_);
    const Value weights = cast(as_bytes(weights_.codes, DType::Int8), DType::Int32);
    // Kernels are quickest on codes that lie around the zero point that they are given.
    Value sums = sum_steps(zero.value_or(kSignOffset), weights);
    const Shape shape = sums.shape();
    if (const int shift = unsigned_zero(weights_).value_or(kSignOffset) - kSignOffset; shift != 0) {
      const Value totals = totals_of_rows();
      sums = sums - broadcast(totals * full_like(totals, shift), shape);
    }
    Value result = cast(sums, node_.type.dtype);
    if (!zero && x_.zero) {
      const double offset = x_.codes.dtype() == DType::Int8 ? 0 : kSignOffset;
      const Value zeros = *x_.zero - full_like(*x_.zero, offset);
      const Value totals = cast(reduce(ir::Reduction::Sum, weights, summed_axes()), DType::Float32);
      result = result - broadcast(zeros, shape) * broadcast(by_column(totals), shape);
    }
    std::optional<Value> scale = x_.scale;
    if (scale && !constness.holds(scale->id())) {
      result = result * broadcast(*scale, shape);
      scale.reset();
    }
    if (weights_.scale) {
      const Value columns = by_column(*weights_.scale);
      scale = scale ? multiply_parameters(*scale, columns) : columns;
    }
    return scale ? result * broadcast(*scale, shape) : result;
  }

 private:
  /// The integer product of the codes, less `zero`.
  [[nodiscard]] Value sum_steps(int zero, Value weights) const {
    const auto less = [](Value codes, int number) {
      const Value wide = cast(codes, DType::Int32);
      return wide - full_like(wide, number);
    };
    Value codes = as_bytes(x_.codes, DType::UInt8);
    if (!shifts_afterwards_ || zero == 0) {
      return emit(node_.op, {less(codes, zero), weights});
    }
    ir::Op op = node_.op;
    if (auto* convolution = std::get_if<ir::Convolution>(&op)) {
      codes = pad(codes, take_padding(convolution->before), take_padding(convolution->after),
                  ir::make_integer_literal(DType::UInt8, zero));
    }
    const Value sums = emit(op, {less(codes, 0), weights});
    const Value totals = by_column(reduce(ir::Reduction::Sum, weights, summed_axes()));
    return sums - broadcast(totals * full_like(totals, zero), sums.shape());
  }

  /// Those of the weights.
  [[nodiscard]] ir::Dims summed_axes() const {
    if (convolution_ == nullptr) {
      return {weights_.codes.rank() - 2};
    }
    ir::Dims axes = ir::identity_axes(weights_.codes.rank());
    axes.erase(axes.begin());
    return axes;
  }

  /// A parameter of the weights, along the result's last axis and those of a batch of matrices.
  [[nodiscard]] Value by_column(Value parameter) const {
    if (convolution_ == nullptr && weights_.codes.rank() > 2) {
      return parameter;
    }
    Shape shape(x_.codes.rank(), 1);
    shape.back() = ir::product(parameter.shape());
    return reshape(parameter, shape);
  }

  /// Of a Matmul's left operand, less its zero point.
  [[nodiscard]] Value totals_of_rows() const {
    const Value codes = cast(as_bytes(x_.codes, DType::UInt8), DType::Int32);
    const Value steps = codes - full_like(codes, unsigned_zero(x_).value_or(0));
    return reduce(ir::Reduction::Sum, steps, {steps.rank() - 1});
  }

  const ir::Node& node_;
  const ir::Convolution* convolution_;
  Affine x_;
  Affine weights_;
  bool shifts_afterwards_;
};

/// The bytes that a node widens, if they have this type.
std::optional<ir::ValueId> widened(const ir::Graph& graph, ir::ValueId id, DType dtype) {
  const ir::Node& node = graph[id];
  const bool widens = node.is<ir::Cast>() && graph[node.inputs[0]].type.dtype == dtype;
  return widens ? std::optional(node.inputs[0]) : std::nullopt;
}

}  // namespace

std::optional<IntegerProduct> as_integer_product(const ir::Graph& graph, const ir::Node& node) {
  if (!node.is<ir::Matmul, ir::Convolution>() || node.type.dtype != DType::Int32) {
    return std::nullopt;
  }
  const ir::Node& left = graph[node.inputs[0]];
  if (!left.is(ElementOp::Subtract)) {
    return std::nullopt;
  }
  ir::ValueId repeated = left.inputs[1];
  while (graph[repeated].is<ir::Broadcast, ir::Reshape>()) {
    repeated = graph[repeated].inputs[0];
  }
  const auto* literal = graph[repeated].as<ir::Literal>();
  const std::int64_t zero = literal != nullptr ? to_integer(*literal) : -1;
  const std::optional<ir::ValueId> codes = widened(graph, left.inputs[0], DType::UInt8);
  const std::optional<ir::ValueId> weights = widened(graph, node.inputs[1], DType::Int8);
  if (!codes || !weights || zero < 0 || zero > kLargestCode) {
    return std::nullopt;
  }
  return IntegerProduct{*codes, *weights, static_cast<int>(zero)};
}

ir::Graph recognize_integer_products(const ir::Graph& graph, Bytes bytes) {
  const auto holds_bytes = [](const ir::Node& node) {
    return node.type.dtype == DType::Int8 || node.type.dtype == DType::UInt8;
  };
  if (std::ranges::none_of(graph, holds_bytes)) {
    return graph;
  }
  Constness constness(graph);
  std::optional<Constness> rewritten;
  const auto rule = [&](ir::Graph& result, ir::ValueId old,
                        const ir::Values& inputs) -> std::optional<Value> {
    const ir::Node& node = graph[old];
    // An integer product is recognized again, since the other passes may have moved its views.
    const bool is_wide = node.type.dtype == DType::Float32 || node.type.dtype == DType::Int32;
    if (!node.is<ir::Matmul, ir::Convolution>() || !is_wide || constness.holds(node.inputs[0]) ||
        (bytes == Bytes::OnTensorCores && !is_one_gemm(graph, node))) {
      return std::nullopt;
    }
    const std::optional<Affine> x = as_affine(inputs[0]);
    const std::optional<Affine> weights = x ? as_affine(inputs[1]) : std::nullopt;
    if (!x || !weights || x->is_float8 || weights->is_float8) {
      return std::nullopt;
    }
    const Product product(node, *x, *weights, bytes == Bytes::OnTensorCores);
    if (!product.can_sum_codes()) {
      return std::nullopt;
    }
    return product.result(rewritten ? *rewritten : rewritten.emplace(result));
  };
  return rewrite(graph, rule);
}

}  // namespace envoi::passes
