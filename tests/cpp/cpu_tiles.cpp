// The tile interpreter, and the steps that are built on it, against plain loops.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <random>

#include "cpu_support.h"

namespace envoi::cpu_test {
namespace {

using std::int64_t;

ENVOI_CPU_SUITE(Tiles);

/// A value in a graph, beside what it should hold.
struct Tracked {
  ir::Value value;
  Numbers numbers;

  [[nodiscard]] ir::Dims dims() const { return ir::to_dims(value.shape()); }

  /// `move` turns coordinates of `view` into those of this value. Outside it, the number is 0.
  [[nodiscard]] Tracked viewed(ir::Value view, const std::function<void(ir::Dims&)>& move) const {
    const ir::Dims from = dims();
    const ir::Dims to = ir::to_dims(view.shape());
    Numbers result(ir::product(to));
    ir::Dims at(to.size());
    for (int64_t i = 0; i < std::ssize(result); ++i) {
      for (int64_t axis = std::ssize(to) - 1, rest = i; axis >= 0; rest /= to[axis--]) {
        at[axis] = rest % to[axis];
      }
      move(at);
      int64_t source = 0;
      for (std::size_t axis = 0; axis < from.size() && source >= 0; ++axis) {
        source = at[axis] >= 0 && at[axis] < from[axis] ? source * from[axis] + at[axis] : -1;
      }
      result[i] = source >= 0 ? numbers[source] : 0;
    }
    return {view, result};
  }
};

Tracked random_view(const Tracked& x, std::minstd_rand& random) {
  ir::Dims dims = x.dims();
  const auto axis = static_cast<int64_t>(random() % 3);
  const int64_t size = dims[axis];
  const auto amount = static_cast<int64_t>(random() % size);
  switch (random() % 6) {
    case 0: {
      ir::Dims axes = {0, 1, 2};
      std::shuffle(axes.begin(), axes.end(), random);
      return x.viewed(ir::permute(x.value, axes), [back = ir::inverse_axes(axes)](ir::Dims& at) {
        at = ir::permuted(at, back);
      });
    }
    case 1:
      std::shuffle(dims.begin(), dims.end(), random);
      return {ir::reshape(x.value, ir::to_shape(dims)), x.numbers};
    case 2:
      return x.viewed(ir::emit(ir::Roll{axis, -amount}, {x.value}),
                      [&](ir::Dims& at) { at[axis] = (at[axis] + amount) % size; });
    case 3:
      return x.viewed(ir::slice(x.value, axis, size - 1, size, -1),
                      [&](ir::Dims& at) { at[axis] = size - 1 - at[axis]; });
    case 4:
      return x.viewed(ir::slice(x.value, axis, 0, (size + 1) / 2, 2),
                      [&](ir::Dims& at) { at[axis] *= 2; });
    default: {
      ir::Shape before(3, 0);
      before[axis] = amount % 4;
      return x.viewed(ir::pad(x.value, before, before, {x.value.dtype(), 0}),
                      [&](ir::Dims& at) { at[axis] -= amount % 4; });
    }
  }
}

TEST_P(Tiles, RandomChainsOfViews) {
  std::minstd_rand random(5);
  const ir::Dims shapes[] = {{3, 4, 5}, {2, 33, 40}, {1, 2, 1100}, {70, 9, 3}, {6, 10, 32}};
  const DType dtypes[] = {DType::Float32, DType::Int8, DType::Float16, DType::Int64};
  for (int trial = 0; trial < 120; ++trial) {
    const ir::Dims& dims = shapes[trial % 5];
    Numbers numbers = random_numbers(ir::product(dims));
    for (double& number : numbers) {
      number *= 64;
    }
    clear();
    Tracked x{input(numbers, dims, dtypes[trial % 4]), numbers};
    for (int step = 0; step <= trial % 7; ++step) {
      x = random_view(x, random);
    }
    ASSERT_TRUE(are_close(run(x.value), x.numbers)) << "trial " << trial;
  }
}

TEST_P(Tiles, ShiftedWindowsOfWholeRows) {
  const int64_t width = 20;
  const Numbers x = random_numbers(12 * 12 * width);
  Numbers expected;
  for (int64_t row = 0; row < 12 * 12; ++row) {
    const int64_t y = (row / 48 * 4 + row / 4 % 4 + 2) % 12;
    const int64_t column = (row / 16 % 3 * 4 + row % 4 + 1) % 12;
    const auto first = x.begin() + (y * 12 + column) * width;
    expected.insert(expected.end(), first, first + width);
  }
  const ir::Value rolled =
      ir::emit(ir::Roll{1, -1}, {ir::emit(ir::Roll{0, -2}, {input(x, {12, 12, width})})});
  const ir::Value windows = ir::permute(ir::reshape(rolled, {3, 4, 3, 4, width}), {0, 2, 1, 3, 4});
  EXPECT_TRUE(are_close(run(windows), expected));
}

TEST_P(Tiles, ValuesOfEachLevelMeet) {
  for (const auto& [rows, columns] : {std::pair(700, 3), {40, 96}, {3, 2500}}) {
    const Numbers matrix = random_numbers(rows * columns);
    const Numbers by_row = random_numbers(rows);
    const Numbers by_column = random_numbers(columns);
    Numbers expected;
    for (int i = 0; i < rows * columns; ++i) {
      expected.push_back(matrix[i] * by_row[i / columns] + (by_column[i % columns] - 0.5));
    }
    clear();
    const ir::Values x = {input(matrix, {rows, columns}), input(by_row, {rows, 1}),
                          input(by_column, {columns}), input({0.5}, {})};
    const auto all = [&](int i) { return ir::broadcast(x[i], x[0].shape()); };
    EXPECT_TRUE(are_close(run(x[0] * all(1) + (all(2) - all(3))), expected));
  }
}

TEST_P(Tiles, GatherAndScatterClampTheirIndices) {
  const int64_t slots = 9;
  const int64_t count = 600;
  Numbers indices(count);
  for (int64_t i = 0; i < count; ++i) {
    indices[i] = static_cast<double>(i * 7 % (slots + 2) - 1);
  }
  for (const int64_t width : {1, 5, 70}) {
    const Numbers table = random_numbers(slots * width);
    const Numbers updates = random_numbers(count * width);
    Numbers gathered(count * width);
    Numbers sums = table;
    for (int64_t i = 0; i < count * width; ++i) {
      const int64_t at = std::clamp<int64_t>(indices[i / width], 0, slots - 1) * width + i % width;
      gathered[i] = table[at];
      sums[at] += updates[i];
    }
    for (const DType dtype : {DType::Float32, DType::Float16}) {
      clear();
      const ir::Values x = {input(table, {slots, width}, dtype),
                            input(updates, {count, width}, dtype),
                            input(indices, {count}, DType::Int64)};
      EXPECT_TRUE(are_close(run(ir::emit(ir::Gather{}, {x[0], x[2]})), gathered));
      EXPECT_TRUE(are_close(run(ir::emit(ir::Scatter{ir::Combine::Add}, x)), sums));
    }
  }
}

TEST_P(Tiles, AFailedCheckIsAnError) {
  Numbers numbers(50001, 1);
  const auto checked = [&] {
    clear();
    const ir::Value x = input(numbers, {std::ssize(numbers)});
    return run(ir::emit(ir::Check{"not positive"}, {x, ir::full_like(x, 0) < x}));
  };
  EXPECT_TRUE(are_close(checked(), numbers));
  numbers.back() = -1;
  EXPECT_THROW(checked(), InputError);
}

TEST_P(Tiles, ReductionsOfEachShape) {
  const int64_t shapes[][3] = {{1, 70001, 1}, {500, 7, 1},  {3, 1500, 1},
                               {2, 9000, 3},  {2, 5, 1300}, {4, 1, 2}};
  for (const auto [outer, length, inner] : shapes) {
    Numbers x = random_numbers(outer * length * inner);
    for (double& number : x) {
      number *= 64;
    }
    Numbers sums(outer * inner);
    Numbers minima(outer * inner, 100);
    Numbers places(outer * inner);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const int64_t result = i / (length * inner) * inner + i % inner;
      sums[result] += x[i];
      if (x[i] < minima[result]) {
        minima[result] = x[i];
        places[result] = static_cast<double>(i / inner % length);
      }
    }
    for (const DType dtype : {DType::Float32, DType::Int32, DType::Float64}) {
      SCOPED_TRACE(ir::text(outer, "x", length, "x", inner, " ", dtype));
      clear();
      const ir::Value value = input(x, {outer, length, inner}, dtype);
      const auto reduced = [&](ir::Reduction kind) {
        return ir::emit(ir::Reduce{kind, {1}}, {value});
      };
      EXPECT_TRUE(are_close(run(reduced(ir::Reduction::Sum)), sums));
      EXPECT_TRUE(are_close(run(reduced(ir::Reduction::Minimum)), minima));
      EXPECT_TRUE(are_close(run(reduced(ir::Reduction::ArgMinimum)), places));
    }
  }
}

TEST_P(Tiles, LongSumsKeepTheirDigits) {
  const int64_t count = 1 << 22;
  const ir::Value tenths = ir::broadcast(input({0.1F}, {}), {count});
  EXPECT_TRUE(are_close(run(ir::reduce(ir::Reduction::Sum, tenths, {0})), {0.1F * count}));
}

TEST_P(Tiles, SoftmaxAndNormsOfEachLength) {
  for (const int64_t length : {1, 7, 96, 2500}) {
    const int64_t rows = 13;
    Numbers x = random_numbers(rows * length);
    const Numbers weight = random_numbers(length);
    Numbers softmax;
    Numbers layer;
    Numbers rms;
    for (int64_t row = 0; row < rows; ++row) {
      const std::span<double> line(&x[row * length], length);
      double total = 0;
      double mean = 0;
      double square = 0;
      for (double& number : line) {
        number += 30;
        total += std::exp(number);
        mean += number / length;
        square += number * number / length;
      }
      for (int64_t i = 0; i < length; ++i) {
        softmax.push_back(std::exp(line[i]) / total);
        layer.push_back(((line[i] - mean) / std::sqrt(square - mean * mean + 0.01) + 1) *
                        weight[i]);
        rms.push_back(line[i] / std::sqrt(square + 0.01) * weight[i]);
      }
    }
    clear();
    const ir::Value value = input(x, {rows, length});
    const ir::Value scale = constant(weight, {length});
    EXPECT_TRUE(are_close(run(ir::emit(ir::Softmax{}, {value})), softmax, 1e-6));
    EXPECT_TRUE(are_close(run(ir::emit(ir::LayerNorm{0.01}, {value, scale, scale})), layer, 5e-6));
    EXPECT_TRUE(are_close(run(ir::emit(ir::RmsNorm{0.01}, {value, scale})), rms, 1e-6));
  }
}

TEST_P(Tiles, ScanAndStableSort) {
  Numbers x = random_numbers(1500);
  Numbers sums(x.size());
  std::partial_sum(x.begin(), x.end(), sums.begin());
  EXPECT_TRUE(are_close(run(ir::emit(ir::Scan{ir::Reduction::Sum}, {input(x, {1500})})), sums));

  x[3] = x[900] = std::nan("");
  x[5] = -0.0;
  Numbers order(x.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](double i) {
    const double value = x[static_cast<std::size_t>(i)];
    return std::isnan(value) ? 2 : value;
  });
  clear();
  EXPECT_TRUE(are_close(run(ir::emit(ir::ArgSort{true}, {input(x, {1500})})), order));
}

}  // namespace
}  // namespace envoi::cpu_test
