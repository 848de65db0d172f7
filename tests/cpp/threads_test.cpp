// `make tsan` runs these under ThreadSanitizer.

#include <gtest/gtest.h>

#include <algorithm>
#include <future>
#include <numeric>

#include "envoi/envoi.h"
#include "format/format.h"
#include "ir/value.h"
#include "runtime/engine.h"

namespace envoi {
namespace {

using ir::Value;

constexpr int kThreads = 8;
constexpr int kCalls = 6;
/// Large enough for the device to use its threads and its pool of buffers.
constexpr std::int64_t kWidth = 160;

/// Gives x * ones(kWidth, kWidth) * 2, which is folded, and the number of calls so far.
Program counting_product() {
  static constexpr std::int64_t kZero = 0;
  const auto zero = [] {
    return ir::Bytes(ir::Bytes(), std::as_bytes(std::span(&kZero, 1)).data());
  };
  ir::Method method{.name = "forward", .symbols = {{"rows"}}, .input_names = {"x"}, .states = {0}};
  ir::Graph& graph = method.graph;
  const Value x = emit(graph, ir::Input{DType::Float32, {ir::Size::symbol(0), kWidth}});
  const Value calls = emit(graph, ir::Input{DType::Int64, {}});
  const Value row = coordinates(graph, {kWidth, kWidth}, 0);
  const Value ones = cast(row < row + full_like(row, 1), DType::Float32);
  graph.add_output(emit(ir::Matmul{}, {x, ones + ones}).id());
  const Value next = calls + full_like(calls, 1);
  graph.add_output(next.id());
  graph.add_output(next.id());
  method.output_roles = {{}, {}, {ir::OutputRole::Kind::WriteInput, 1}};
  const auto initial = std::make_shared<ir::Weight>(ir::Weight{{DType::Int64, {}}, zero});
  const format::Image image = format::write({{{"calls", initial}}, {std::move(method)}});
  return Program::from_bytes({image.data.get(), image.size}, image.data);
}

Model load(const Program& program) {
  return Model(program, {.device = "cpu", .threads = 3});
}

/// Calls the model with a new size each time, and gives the count of the last call.
std::int64_t call_repeatedly(Model& model, int thread) {
  std::int64_t count = 0;
  for (int call = 0; call < kCalls; ++call) {
    const std::int64_t rows = kWidth + call;
    std::vector<float> x(rows * kWidth, static_cast<float>(thread));
    const Tensor input{.shape = {rows, kWidth}, .data = x.data()};
    const std::vector<Tensor> results = model.run({&input, 1});
    const std::span product(static_cast<const float*>(results[0].data), x.size());
    EXPECT_EQ(std::ranges::count(product, 2 * kWidth * thread), std::ssize(x));
    count = *static_cast<const std::int64_t*>(results[1].data);
    EXPECT_THROW(model.run({}), InputError);
    EXPECT_NE(model.describe_last_run(), "");
  }
  return count;
}

template <class Work>
std::vector<std::int64_t> on_each_thread(const Work& work) {
  std::vector<std::future<std::int64_t>> running(kThreads);
  for (int thread = 0; thread < kThreads; ++thread) {
    running[thread] = std::async(std::launch::async, work, thread);
  }
  std::vector<std::int64_t> results(kThreads);
  std::ranges::transform(running, results.begin(), &std::future<std::int64_t>::get);
  return results;
}

TEST(Threads, TakeTurnsOnAModelThatAnotherLoaded) {
  Model model = std::async(std::launch::async, load, counting_product()).get();
  const auto counts = on_each_thread([&](int thread) { return call_repeatedly(model, thread); });
  EXPECT_EQ(std::ranges::max(counts), kThreads * kCalls);
}

TEST(Threads, LoadRunAndDropModelsOfOneProgram) {
  const Program program = counting_product();
  const auto counts = on_each_thread([&](int thread) {
    Model model = load(program);
    return call_repeatedly(model, thread);
  });
  EXPECT_EQ(counts, std::vector<std::int64_t>(kThreads, kCalls));
}

TEST(Threads, ForkOneModel) {
  const Model model = load(counting_product());
  const auto counts = on_each_thread([&](int thread) {
    Model fork = model.fork();
    call_repeatedly(fork, thread);
    fork.reset();
    return call_repeatedly(fork, thread);
  });
  EXPECT_EQ(counts, std::vector<std::int64_t>(kThreads, kCalls));
}

TEST(Threads, ShareTheEngineOfArrays) {
  const auto sums = on_each_thread([](int thread) {
    std::vector<std::int64_t> numbers(kWidth * kWidth, thread);
    const Tensor input{DType::Int64, {std::ssize(numbers)}, numbers.data()};
    ir::Graph graph;
    const Value x = emit(graph, ir::Input{input.dtype, ir::to_shape(input.shape)});
    graph.add_output((x + x).id());
    runtime::Function twice(runtime::Engine::of("cpu"), graph);
    const Tensor result = twice.run(std::vector{&input}, {}).at(0);
    const auto* doubled = static_cast<const std::int64_t*>(result.data);
    return std::reduce(doubled, doubled + numbers.size());
  });
  for (int thread = 0; thread < kThreads; ++thread) {
    EXPECT_EQ(sums[thread], 2 * kWidth * kWidth * thread);
  }
}

}  // namespace
}  // namespace envoi
