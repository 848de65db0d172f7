#include <gtest/gtest.h>

#include <set>

#include "devices/cuda/blueprint.h"
#include "devices/cuda/system/compiler.h"
#include "ir/literal.h"
#include "ir/value.h"

// Compiles generated kernels with NVRTC, which needs no GPU. The Python tests run them.
namespace envoi::cuda {
namespace {

using ir::ElementOp;
using ir::Reduction;
using ir::Value;

class CompileTest : public testing::TestWithParam<int> {
 protected:
  Value input(DType dtype, const ir::Shape& shape) {
    return ir::emit(graph_, ir::Input{dtype, shape});
  }

  void output(Value value) { graph_.add_output(value.id()); }

  /// Planning reads no weight.
  Value weight(DType dtype, const ir::Shape& shape) {
    return ir::emit(graph_, ir::Constant{std::make_shared<ir::Weight>(ir::Weight{{dtype, shape}})});
  }

  /// Gives the number of kernels and library calls.
  std::size_t expect_compiles(const std::vector<Route>& routes) {
    const Gpu gpu{.capability = GetParam()};
    PackedWeights weights;
    const Blueprint blueprint = make_blueprint(graph_, reuses_, gpu, {}, weights);
    std::set<Route> taken;
    std::set<std::string_view> distinct;
    for (const Task& task : blueprint.tasks) {
      taken.insert(task.route);
      for (const Launch& launch : task.choices) {
        distinct.insert(launch.source);
        EXPECT_LE(launch.shared_bytes, gpu.shared_bytes_each(1));
      }
    }
    EXPECT_EQ(taken, std::set(routes.begin(), routes.end()));
    const std::vector sources(distinct.begin(), distinct.end());
    for (const std::string& binary : compile(sources, gpu, DiskCache({}))) {
      EXPECT_TRUE(binary.starts_with("\177ELF"));
    }
    return blueprint.tasks.size();
  }

  ir::Graph graph_;
  std::vector<fusion::Reuse> reuses_;
};

INSTANTIATE_TEST_SUITE_P(Capability, CompileTest, testing::Values(80, 90));

bool is_primitive(ElementOp op, DType dtype) {
  const bool is_integer_recipe = op == ElementOp::Pow || op == ElementOp::Fmod;
  return ir::accepts(op, dtype) && op != ElementOp::ScaleShift &&
         (ir::is_float(dtype) || !is_integer_recipe);
}

TEST_P(CompileTest, EveryPrimitiveInEveryDtype) {
  ir::Values inputs;
  for (auto dtype = 0; dtype <= static_cast<int>(DType::Float64); ++dtype) {
    inputs.push_back(input(static_cast<DType>(dtype), {7}));
  }
  for (const Value x : inputs) {
    Value y = x;
    for (auto number = 0; number <= static_cast<int>(ElementOp::RawShiftRight); ++number) {
      const auto op = static_cast<ElementOp>(number);
      if (is_primitive(op, x.dtype())) {
        ir::Values operands(ir::info(op).arity, x);
        operands[0] = op == ElementOp::Select ? ir::cast(y, DType::Bool) : y;
        y = ir::cast(ir::apply(op, operands), x.dtype());
      }
    }
    output(x.dtype() == DType::Bool ? y : ir::bitcast(y, ir::unsigned_type(x.dtype())));
  }
  expect_compiles({Route::Pointwise});
}

TEST_P(CompileTest, AChainOfSquares) {
  Value product = input(DType::Int64, {8});
  Value power = ir::full_like(product, 3);
  for (int bit = 0; bit < 63; ++bit) {
    power = power * power;
    product = ir::select(power < product, product * power, product);
  }
  output(product);
  expect_compiles({Route::Pointwise});
}

TEST_P(CompileTest, ViewsAndIndexing) {
  const Value x = input(DType::BFloat16, {6, 16});
  const Value index = input(DType::Int64, {6});
  const Value huge = input(DType::Int8, {1 << 16, 1 << 16});
  const Value rolled = ir::emit(ir::Roll{1, 3}, {x}) + ir::slice(x, 1, 15, 16, -1);
  output(ir::pad(rolled, {1, 2}, {0, 1}, ir::make_literal(x.dtype(), 1)));
  const Value checked = ir::emit(ir::Check{"too large"}, {index, index < ir::full_like(index, 6)});
  output(ir::emit(ir::Gather{}, {x, checked}));
  output(ir::emit(ir::Scatter{ir::Combine::Maximum}, {x, -x, index}));
  output(-huge);
  expect_compiles({Route::Pointwise});
}

TEST(KernelSource, HoldsNoTextOfTheModel) {
  // Of a program's strings, only a check's message reaches a device.
  const auto sources_with = [](const std::string& message) {
    ir::Graph graph;
    const Value x = ir::emit(graph, ir::Input{DType::Int64, {6}});
    graph.add_output(ir::emit(ir::Check{message}, {x, x < ir::full_like(x, 6)}).id());
    PackedWeights weights;
    const Blueprint blueprint = make_blueprint(graph, {}, Gpu{.capability = 90}, {}, weights);
    std::string sources;
    for (const Task& task : blueprint.tasks) {
      sources += task.choices.at(0).source;
    }
    return sources;
  };
  EXPECT_NE(sources_with("too large"), "");
  EXPECT_EQ(sources_with("*/\"\n#error injected\n"), sources_with("too large"));
}

TEST_P(CompileTest, AlongAxes) {
  const Value x = input(DType::Float16, {3, 96});
  const Value weight = input(DType::Float16, {96});
  const Value wide = input(DType::Float64, {2, 30000});
  output(-ir::emit(ir::LayerNorm{1e-5}, {x * x, weight, weight}));
  output(ir::emit(ir::Softmax{}, {wide}));
  output(ir::reduce(Reduction::Sum, x, {0}));
  output(ir::reduce(Reduction::ArgMaximum, wide, {1}));
  output(ir::emit(ir::Scan{Reduction::Sum}, {x}));
  output(ir::emit(ir::ArgSort{true}, {ir::slice(wide, 1, 0, 3000)}));
  expect_compiles({Route::Normalize, Route::Reduce, Route::Scan, Route::Sort});
}

TEST_P(CompileTest, LinearAlgebraAndTransforms) {
  const Value small = input(DType::Float64, {5, 3, 6});
  const Value large = input(DType::Float32, {2, 200, 400});
  output(ir::emit(ir::Eliminate{ir::EliminationKind::Triangular}, {small}));
  output(ir::emit(ir::Eliminate{ir::EliminationKind::Pivoted}, {large}));
  output(ir::emit(ir::Distance{true}, {large, ir::permute(large, {0, 2, 1})}));
  output(ir::emit(ir::TopK{true, 2, 5}, {ir::reshape(large, {40, 4000})}));
  output(ir::emit(ir::Fft{ir::FftKind::RealInverse, {3, 4}}, {ir::reshape(small, {5, 3, 3, 2})}));
  expect_compiles({Route::Eliminate, Route::Distance, Route::Sort, Route::Cufft, Route::Pointwise});
}

/// The kernels of what the Array API does eagerly to a matrix.
std::vector<std::string> eager_sources(const Gpu& gpu, std::int64_t rows, std::int64_t columns) {
  ir::Graph graph;
  const Value x = ir::emit(graph, ir::Input{DType::Float32, {rows, columns}});
  const Value order = ir::emit(ir::ArgSort{}, {x});
  const Value padded = ir::pad(x, {1, 0}, {0, 0}, ir::Literal{DType::Float32, 0});
  for (const Value result :
       {-x, -ir::permute(x, {1, 0}), ir::emit(ir::Roll{1, 2}, {padded}), order,
        ir::reduce(Reduction::Sum, x, {0}), ir::reduce(Reduction::ArgMaximum, x, {1}),
        ir::emit(ir::Scan{Reduction::Sum}, {x}), ir::emit(ir::Gather{}, {x, order, order})}) {
    graph.add_output(result.id());
  }
  PackedWeights weights;
  std::vector<std::string> sources;
  for (const Task& task : make_blueprint(graph, {}, gpu, {}, weights).tasks) {
    sources.push_back(task.choices.at(0).source);
  }
  return sources;
}

TEST(AnySize, KernelsHoldNoSizes) {
  const Gpu gpu{.any_size = true};
  const std::vector<std::string> sources = eager_sources(gpu, 19, 37);
  EXPECT_EQ(sources, eager_sources(gpu, 27, 51));
  const std::vector<std::string_view> views(sources.begin(), sources.end());
  EXPECT_EQ(compile(views, gpu, DiskCache({})).size(), 8);
}

TEST_P(CompileTest, ProductsAndWindows) {
  const Value image = input(DType::BFloat16, {1, 14, 14, 3});
  const Value filters = input(DType::BFloat16, {32, 3, 3, 3});
  const Value depthwise = input(DType::BFloat16, {32, 3, 3, 1});
  const Value x = input(DType::Float16, {50, 2048});
  const Value weights = input(DType::Float16, {100, 2048});
  ir::Convolution convolution{{1, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}};
  Value y = ir::apply(ElementOp::Gelu, {ir::emit(convolution, {image, filters})});
  convolution.groups = 32;
  y = ir::emit(convolution, {y, depthwise});
  output(ir::emit(ir::Pool{Reduction::Maximum, {2, 2}, {2, 2}, {0, 0}, {0, 0}, {1, 1}}, {y}));
  output(ir::emit(ir::Matmul{}, {x, ir::permute(weights, {1, 0})}));
  expect_compiles({Route::Product, Route::Window});
}

TEST_P(CompileTest, GroupedConvolutions) {
  const Value image = input(DType::BFloat16, {2, 9, 9, 48});
  const ir::Values filters = {input(DType::BFloat16, {24, 3, 3, 4}),
                              input(DType::BFloat16, {20, 3, 3, 24})};
  for (const Value filter : filters) {
    const std::int64_t groups = 48 / filter.shape().back().value();
    output(
        ir::emit(ir::Convolution{{1, 1}, {1, 0}, {1, 1}, {1, 1}, {1, 1}, groups}, {image, filter}));
  }
  expect_compiles({Route::NarrowGroups, Route::Product});
}

TEST_P(CompileTest, LargeProducts) {
  const Value image = input(DType::BFloat16, {64, 28, 28, 128});
  const Value filters = input(DType::BFloat16, {128, 3, 3, 128});
  const ir::Convolution convolution{{1, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}};
  output(ir::emit(convolution, {image, filters}) + image);
  expect_compiles({Route::Product});
}

TEST_P(CompileTest, Attention) {
  const Value half = input(DType::BFloat16, {2, 50, 4, 40});
  const Value single = input(DType::Float32, {2, 50, 4, 40});
  const Value mask = input(DType::Bool, {2, 4, 50, 50});
  output(ir::emit(ir::Attention{.scale = 0.1}, {half, half, half, mask}));
  output(ir::emit(ir::Attention{.scale = 0.1, .wide_weights = true}, {half, half, half}));
  output(ir::emit(ir::Attention{.scale = 0.1, .causal = true}, {single, single, single}));
  expect_compiles({Route::HalfAttention, Route::FloatAttention});
}

TEST_P(CompileTest, CachedAttention) {
  const Value half = input(DType::BFloat16, {1, 100, 2, 32});
  const Value single = input(DType::Float32, {1, 100, 2, 32});
  const Value positions = input(DType::Int64, {1, 100});
  for (const Value cache : {half, single}) {
    for (const std::int64_t queries : {1, 20}) {
      const ir::Values operands = {ir::slice(cache, 1, 0, queries), cache, cache,
                                   ir::slice(positions, 1, 0, queries)};
      output(ir::emit(ir::CachedAttention{0.1, 70}, operands));
    }
  }
  expect_compiles({Route::QueryAttention, Route::HalfAttention, Route::FloatAttention});
}

TEST_P(CompileTest, QuantizedProducts) {
  const Value half = input(DType::BFloat16, {20, 8192});
  const Value single = input(DType::Float32, {20, 8192});
  const Value scales = weight(DType::Float16, {2048, 256});
  const Value zeros = weight(DType::UInt8, {2048, 256});
  const Value nibbles = weight(DType::UInt8, {2048, 4096});
  const Value bytes = weight(DType::UInt8, {2048, 8192});
  for (const std::int64_t rows : {1, 20}) {
    output(ir::emit(ir::QuantizedMatmul{4}, {ir::slice(half, 0, 0, rows), nibbles, scales}));
    output(ir::emit(ir::QuantizedMatmul{8}, {ir::slice(single, 0, 0, rows), bytes, scales, zeros}));
  }
  expect_compiles({Route::Matvec, Route::Product, Route::FloatProduct});
}

TEST_P(CompileTest, AMatvecTakesInItsNormAndAGate) {
  const Value x = input(DType::BFloat16, {1, 576});
  const Value normed = ir::emit(ir::RmsNorm{1e-5}, {x, weight(x.dtype(), {576})});
  const Value both = ir::emit(ir::Matmul{}, {normed, weight(x.dtype(), {576, 3072})});
  output(ir::apply(ElementOp::Silu, {ir::slice(both, 1, 0, 1536)}) *
         ir::slice(both, 1, 1536, 1536));
  EXPECT_EQ(expect_compiles({Route::Matvec}), 1);
}

TEST_P(CompileTest, AMatvecLeavesWhatNeedsOtherBlocks) {
  const Value x = input(DType::Float32, {1, 256});
  const Value product = ir::emit(ir::Matmul{}, {x, weight(x.dtype(), {256, 256})});
  output(product + ir::emit(ir::Roll{1, 1}, {product}));
  EXPECT_EQ(expect_compiles({Route::Matvec, Route::Pointwise}), 2);
}

TEST_P(CompileTest, AMatvecDoesNotOverwriteItsOwnVector) {
  const Value state = input(DType::Float32, {1, 256});
  const Value both = ir::emit(ir::Matmul{}, {state, weight(state.dtype(), {256, 512})});
  output(ir::slice(both, 1, 0, 256) * ir::slice(both, 1, 256, 256));
  reuses_ = {{0, 0}};
  EXPECT_EQ(expect_compiles({Route::Matvec, Route::Pointwise}), 2);
}

TEST_P(CompileTest, LibraryWorksOnCopiesOfThePorts) {
  const Value x = input(DType::Float32, {8, 8});
  output(-ir::emit(ir::Matmul{}, {x, x}));
  expect_compiles({Route::Pointwise, Route::Cublas});
}

}  // namespace
}  // namespace envoi::cuda
