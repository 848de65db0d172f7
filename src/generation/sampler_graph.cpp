#include "generation/sampler_graph.h"

#include "generation/batch.h"
#include "recipes/formula.h"

namespace envoi::generation {
namespace {

using namespace recipes;  // NOLINT(google-build-using-namespace): the shorthand of formulas.
using namespace sampler;  // NOLINT(google-build-using-namespace)
using ir::Reduction;
using ir::Shape;
using ir::Size;

Value shift_right(Value x, Value count) {
  return apply(ElementOp::RawShiftRight, {x, count});
}

/// A bijection of 32 bits in which each input bit changes each output bit half of the time. The
/// constants are those of Chris Wellons' lowbias32.
Value mix(Value x) {
  x = x ^ shift_right(x, full_like(x, 16));
  x = 0x7feb352d * x;
  x = x ^ shift_right(x, full_like(x, 15));
  x = 0x846ca68b * x;
  return x ^ shift_right(x, full_like(x, 16));
}

/// The entries of each row at that row's `columns`.
Value pick(Value rows, Value columns) {
  return emit(ir::Gather{}, {rows, coordinates(rows.graph(), columns.shape(), 0), columns});
}

Value column(Value table, std::int64_t position, const Shape& shape) {
  return broadcast(slice(table, 1, position, 1), shape);
}

Value likeliest(Value scores, std::int64_t count) {
  const bool is_all = count == scores.shape()[1];
  return emit(is_all ? ir::Op(ir::ArgSort{true}) : ir::TopK{true, 0, count}, {scores});
}

class Builder {
 public:
  Builder(const SamplerFeatures& features, std::int64_t vocabulary, ir::Graph& graph)
      : features_(features),
        graph_(graph),
        shape_({Size::symbol(kRows), vocabulary}),
        scores_(input(DType::Float32, shape_)),
        report_(input(DType::Int64, {shape_[0], features.report_width()})),
        reals_(input(DType::Float32, {shape_[0], kReals})),
        integers_(input(DType::UInt32, {shape_[0], kIntegers})) {}

  void build() {
    adjust_scores();
    Value token = scores_;
    Value best = scores_;
    if (features_.is_random) {
      best = reduce(Reduction::Maximum, scores_, {1});
      token = draw(best);
    } else {
      token = reduce(Reduction::ArgMaximum, scores_, {1});
      best = pick(scores_, token);
    }
    graph_.add_output(reshape(token, {shape_[0]}).id());
    const Value checked = select(is_finite(best), token, full_like(token, kNoToken));
    graph_.add_output((features_.logprobs ? with_logprobs(checked, best) : checked).id());
  }

 private:
  Value input(DType dtype, const Shape& shape) { return emit(graph_, ir::Input{dtype, shape}); }
  [[nodiscard]] Value real(Real name) const { return column(reals_, name, shape_); }
  [[nodiscard]] Value tokens() const { return coordinates(graph_, shape_, 1); }

  void adjust_scores() {
    ir::Values history;
    ir::Values biases;
    if (features_.penalties) {
      for (const DType dtype : {DType::Int64, DType::Int32, DType::Int32}) {
        history.push_back(input(dtype, {Size::symbol(kHistory)}));
      }
    }
    if (features_.biases) {
      for (const DType dtype : {DType::Int64, DType::Float32}) {
        biases.push_back(input(dtype, {Size::symbol(kBiases)}));
      }
    }
    const Size words = floor_divide(shape_[1] + kMaskBits - 1, kMaskBits);
    const Value mask = features_.masks ? input(DType::UInt32, {shape_[0], words}) : scores_;

    if (features_.penalties) {
      penalize(history[0], cast(history[1], DType::Int64), history[2]);
    }
    if (features_.biases) {
      const Value flat = reshape(scores_, {shape_[0] * shape_[1]});
      scores_ = reshape(emit(ir::Scatter{ir::Combine::Add}, {flat, biases[1], biases[0]}), shape_);
    }
    if (features_.masks) {
      hide(mask);
    }
  }

  void penalize(Value history, Value rows, Value kinds) {
    const auto tally = [&](ir::Combine combine, Value amounts) {
      const Value zeros = full(graph_, {DType::Int32, 0}, shape_);
      return emit(ir::Scatter{combine}, {zeros, amounts, rows, history});
    };
    const Value in_reply = tally(ir::Combine::Add, cast(is(kinds, kInReply), DType::Int32));
    const Value is_seen = tally(ir::Combine::Maximum, kinds) > 0;
    const Value factor = real(kRepetitionPenalty);
    scores_ = select(is_seen, select(scores_ < 0, scores_ * factor, scores_ / factor), scores_);
    const Value count = cast(in_reply, DType::Float32);
    scores_ = scores_ - count * real(kFrequencyPenalty) -
              cast(count > 0, DType::Float32) * real(kPresencePenalty);
  }

  void hide(Value mask) {
    const Shape bits = {shape_[0], mask.shape()[1], kMaskBits};
    const Value words = broadcast(reshape(mask, {bits[0], bits[1], 1}), bits);
    const Value bit = shift_right(words, cast(coordinates(graph_, bits, 2), DType::UInt32));
    const Value is_hidden = is(bit & full_like(bit, 1), 0);
    const Value by_token = reshape(is_hidden, {bits[0], bits[1] * kMaskBits});
    scores_ = select(slice(by_token, 1, 0, shape_[1]), -kInfinity, scores_);
  }

  /// Whether top-k and top-p keep a token. Of equals, they keep the first.
  [[nodiscard]] Value is_among_likeliest(Value best) const {
    const Value order = likeliest(scores_, features_.candidates);
    const Shape ranks = {scores_.shape()[0], features_.candidates};
    const Value top_k = cast(slice(integers_, 1, kTopK, 1), DType::Int64);
    const Value in_top_k = coordinates(graph_, ranks, 1) < broadcast(top_k, ranks);
    const Value exponents =
        (pick(scores_, order) - broadcast(best, ranks)) / column(reals_, kTemperature, ranks);
    const Value weights = select(~in_top_k, 0, exp(exponents));
    const Value reached = emit(ir::Scan{Reduction::Sum}, {weights});
    const Value wanted =
        column(reached, features_.candidates - 1, ranks) * column(reals_, kTopP, ranks);
    // The token that reaches top-p is the last.
    const Value before_last = reduce(Reduction::Sum, cast(reached < wanted, DType::Int64), {1});
    const Value last = pick(order, smaller(before_last, top_k - 1));
    const Value least = broadcast(pick(scores_, last), shape_);
    const Value is_unlimited = top_k > static_cast<double>(features_.candidates);
    return broadcast(is_unlimited, shape_) | (least < scores_) |
           (equal(least, scores_) & (tokens() <= broadcast(last, shape_)));
  }

  /// Gumbel noise, which depends only on a row's keys and the token.
  [[nodiscard]] Value noise() const {
    const Value first = mix(cast(tokens(), DType::UInt32) + column(integers_, kFirstKey, shape_));
    const Value bits = mix(first ^ column(integers_, kSecondKey, shape_));
    // Floats are finest near 0, which log1p makes the end at which an unlikely token wins.
    const Value uniform = 0x1p-32 * (cast(bits, DType::Float32) + 0.5);
    return -log(-log1p(-smaller(uniform, full_like(uniform, 1 - 0x1p-24))));
  }

  /// The Gumbel-max trick: the largest of the noisy scores is a sample of their softmax.
  [[nodiscard]] Value draw(Value best) const {
    const Value exponents = (scores_ - broadcast(best, shape_)) / real(kTemperature);
    Value is_kept = real(kLogMinP) <= exponents;
    if (features_.candidates > 0) {
      is_kept = is_kept & is_among_likeliest(best);
    }
    const Value noisy = select(~is_kept, -kInfinity, exponents + real(kNoise) * noise());
    return reduce(Reduction::ArgMaximum, noisy, {1});
  }

  [[nodiscard]] Value with_logprobs(Value token, Value best) const {
    if (features_.top_logprobs > 0) {
      token = ir::concat({token, likeliest(scores_, features_.top_logprobs)}, 1);
    }
    const Value total = reduce(Reduction::Sum, exp(scores_ - broadcast(best, shape_)), {1});
    const Value logprobs = pick(scores_, token) - broadcast(best, token.shape()) -
                           broadcast(log(total), token.shape());
    return ir::concat({token, cast(bitcast(logprobs, DType::Int32), DType::Int64)}, 1);
  }

  const SamplerFeatures& features_;
  ir::Graph& graph_;
  Shape shape_;
  // The graph's first inputs, in order.
  Value scores_;
  Value report_;
  Value reals_;
  Value integers_;
};

}  // namespace

ir::Graph sampler_graph(const SamplerFeatures& features, std::int64_t vocabulary) {
  ir::Graph graph;
  Builder(features, vocabulary, graph).build();
  return graph;
}

}  // namespace envoi::generation
