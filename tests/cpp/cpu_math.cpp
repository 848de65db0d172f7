// The vector functions against the C library in double, and the conversions.

#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numbers>
#include <string>

#include "cpu_support.h"
#include "ir/literal.h"

namespace envoi::cpu_test {
namespace {

using Op = ir::ElementOp;
using Limits = std::numeric_limits<float>;

ENVOI_CPU_SUITE(Math);

Numbers special_values() {
  Numbers numbers = {Limits::quiet_NaN()};
  for (const float x : {0.0F, Limits::denorm_min(), Limits::min(), 0.5F, 0.99999994F, 1.0F,
                        1.0000001F, 1.5F, std::numbers::pi_v<float> / 2, 2.0F, 2.5F, 3.0F, 88.72F,
                        88.73F, 89.4F, 103.9F, 8388609.0F, Limits::max(), Limits::infinity()}) {
    numbers.insert(numbers.end(), {x, -x});
  }
  return numbers;
}

/// Spread evenly over all bit patterns, and again over the range in which functions bend.
/// ENVOI_TEST_SAMPLES asks for a denser sweep.
Numbers sweep() {
  const char* wanted = std::getenv("ENVOI_TEST_SAMPLES");
  const std::int64_t samples = wanted != nullptr ? std::stoll(wanted) : 10007;
  Numbers numbers = special_values();
  for (std::int64_t i = 0; i < samples; ++i) {
    numbers.push_back(std::bit_cast<float>(static_cast<std::uint32_t>((i << 32U) / samples)));
    const double unit = 2 * static_cast<double>(i) / static_cast<double>(samples) - 1;
    numbers.push_back(static_cast<float>(unit * unit * unit * 110));
  }
  return numbers;
}

double ulp_of(double x) {
  return std::ldexp(1.0, std::max(std::ilogb(x), Limits::min_exponent - 1) - 23);
}

/// In ULP of `scale`. A wrong special value or a wrong sign of zero is infinitely far.
double error_of(double actual, double exact, double scale) {
  const auto rounded = static_cast<float>(exact);
  if (std::isnan(exact) || std::isnan(actual)) {
    return std::isnan(exact) && std::isnan(actual) ? 0 : Limits::infinity();
  }
  if (exact == 0 || std::isinf(rounded)) {
    const bool same = actual == rounded && std::signbit(actual) == std::signbit(rounded);
    return same ? 0 : Limits::infinity();
  }
  return std::abs(actual - exact) / ulp_of(scale);
}

double sigmoid(double x) {
  return 1 / (1 + std::exp(-x));
}

struct Function {
  Op op;
  double (*exact)(double);
  double ulps = 2;
  /// The error is measured against the operand, as befits a function that fades it out.
  bool gates = false;
};

const Function kFunctions[] = {
    {Op::Sqrt, std::sqrt, 0.5},
    {Op::Rsqrt, [](double x) { return 1 / std::sqrt(x); }},
    {Op::Exp, std::exp},
    {Op::Expm1, std::expm1},
    {Op::Log, std::log},
    {Op::Log1p, std::log1p},
    {Op::Log2, std::log2},
    {Op::Log10, std::log10},
    {Op::Sin, std::sin},
    {Op::Cos, std::cos},
    {Op::Tan, std::tan},
    {Op::Asin, std::asin},
    {Op::Acos, std::acos},
    {Op::Atan, std::atan},
    {Op::Sinh, std::sinh},
    {Op::Cosh, std::cosh},
    {Op::Tanh, std::tanh},
    {Op::Asinh, std::asinh},
    {Op::Acosh, std::acosh},
    {Op::Atanh, std::atanh},
    {Op::Erf, std::erf},
    {Op::Floor, std::floor, 0},
    {Op::Ceil, std::ceil, 0},
    {Op::Trunc, std::trunc, 0},
    {Op::Rint, std::rint, 0},
    {Op::Sigmoid, sigmoid, 1},
    {Op::Silu, [](double x) { return x * sigmoid(x); }, 2, true},
    {Op::Gelu, [](double x) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; }, 2, true},
    {Op::GeluTanh,
     [](double x) {
       return x * sigmoid(std::sqrt(8 / std::numbers::pi) * (x + 0.044715 * x * x * x));
     },
     2, true},
};

TEST_P(Math, UnaryFunctionsAreAccurateEverywhere) {
  const Numbers x = sweep();
  const ir::Value operand = input(x, {std::ssize(x)});
  for (const Function& function : kFunctions) {
    const Numbers y = run(ir::apply(function.op, {operand}));
    double worst = 0;
    double place = 0;
    for (std::size_t i = 0; i < x.size(); ++i) {
      const double exact = function.exact(x[i]);
      if (const double error = error_of(y[i], exact, function.gates ? x[i] : exact);
          error > worst) {
        worst = error;
        place = x[i];
      }
    }
    RecordProperty(std::string(ir::info(function.op).name), std::to_string(worst));
    EXPECT_LE(worst, function.ulps) << ir::info(function.op).name << " at " << place;
  }
}

TEST_P(Math, BinaryFunctionsAreAccurateEverywhere) {
  Numbers axis = special_values();
  const Numbers all = sweep();
  for (std::size_t i = axis.size(); i < all.size(); i += all.size() / 100 | 1U) {
    axis.push_back(all[i]);
  }
  const std::int64_t count = std::ssize(axis);
  const ir::Value rows = input(axis, {count, 1});
  const ir::Value columns = input(axis, {1, count});
  const ir::Values operands = {ir::broadcast(rows, {count, count}),
                               ir::broadcast(columns, {count, count})};
  using Exact = double (*)(double, double);
  for (const auto& [op, function] : std::initializer_list<std::pair<Op, Exact>>{
           {Op::Pow, std::pow}, {Op::Atan2, std::atan2}, {Op::Fmod, std::fmod}}) {
    const Numbers y = run(ir::apply(op, operands));
    for (std::int64_t i = 0; i < count * count; ++i) {
      const double exact = function(axis[i / count], axis[i % count]);
      ASSERT_LE(error_of(y[i], exact, exact), 1)
          << ir::info(op).name << " of " << axis[i / count] << " and " << axis[i % count];
    }
  }
}

TEST_P(Math, HalvesConvertExactlyAndRoundToEven) {
  for (const DType dtype : {DType::Float16, DType::BFloat16}) {
    Numbers halves;
    Numbers floats = special_values();
    for (std::uint64_t bits = 0; bits < 0xffff; bits += 3) {
      halves.push_back(ir::to_double({dtype, bits}));
      const auto tie = static_cast<float>((halves.back() + ir::to_double({dtype, bits + 1})) / 2);
      floats.insert(floats.end(), {tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
    }
    Numbers rounded;
    for (const double x : floats) {
      rounded.push_back(ir::to_double(ir::make_literal(dtype, x)));
    }
    clear();
    const ir::Value narrow = input(halves, {std::ssize(halves)}, dtype);
    const ir::Value wide = input(floats, {std::ssize(floats)});
    EXPECT_TRUE(are_close(run(ir::cast(narrow, DType::Float32)), halves)) << dtype;
    EXPECT_TRUE(are_close(run(ir::cast(wide, dtype)), rounded)) << dtype;
  }
}

}  // namespace
}  // namespace envoi::cpu_test
