#include <gtest/gtest.h>

#include <set>
#include <span>
#include <vector>

#include "devices/cuda/blueprint.h"
#include "devices/cuda/patches.h"
#include "devices/cuda/system/compiler.h"
#include "fusion/group_norm.h"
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

  /// Planning reads only float32 weights. All of such a one's elements are `value`.
  Value weight(DType dtype, const ir::Shape& shape, float value = 0.1F) {
    const ir::Type type{dtype, shape};
    const auto read = [count = type.count(), value] {
      const auto values = std::make_shared<std::vector<float>>(count, value);
      return ir::Bytes(values, std::as_bytes(std::span(*values)).data());
    };
    return ir::emit(graph_, ir::Constant{std::make_shared<ir::Weight>(ir::Weight{type, read})});
  }

  /// Gives the number of kernels and library calls.
  std::size_t expect_compiles(const std::vector<Route>& routes) {
    const Gpu gpu{.capability = GetParam()};
    PackedWeights weights;
    ir::Conditions conditions({40, 50});
    const Blueprint blueprint = make_blueprint(graph_, reuses_, gpu, effort_, weights, conditions);
    note_weights(blueprint.schedule);
    std::set<Route> taken;
    std::set<std::string_view> distinct;
    for (const Task& task : blueprint.tasks) {
      taken.insert(blueprint.route(task));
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
  Effort effort_;
  /// Of the weights that the GPU would get.
  std::multiset<DType> uploaded_;

 private:
  void note_weights(const fusion::Schedule& schedule) {
    std::set<ir::WeightPtr> seen = {nullptr};
    for (const fusion::Step& step : schedule.steps) {
      for (const fusion::BufferId id : step.sources()) {
        if (const ir::WeightPtr& read = schedule.buffers[id].weight; seen.insert(read).second) {
          uploaded_.insert(read->type.dtype);
        }
      }
    }
  }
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

TEST(KernelSource, CopiesTheRowsOfPatchesInChunks) {
  const auto source_for = [](std::int64_t width) {
    ir::Graph graph;
    const Value x = ir::emit(graph, ir::Input{DType::Float16, {2, 32, width, 3}});
    const Value filters = ir::emit(graph, ir::Input{DType::Float16, {40, 8, 8, 3}});
    const ir::Convolution op{{8, 8}, {0, 0}, {0, 0}, {1, 1}, {1, 1}};
    graph.add_output(ir::emit(op, {x, filters}).id());
    PackedWeights weights;
    ir::Conditions none;
    const Blueprint blueprint = make_blueprint(merge_patch_rows(graph), {}, {}, {}, weights, none);
    return blueprint.tasks.at(0).choices.at(0).source;
  };
  EXPECT_NE(source_for(48).find("kLeftInChunks = true"), std::string::npos);
  EXPECT_NE(source_for(50).find("kLeftInChunks = false"), std::string::npos);
}

TEST(KernelSource, HoldsNoTextOfTheModel) {
  // Of a program's strings, only a check's message reaches a device.
  const auto sources_with = [](const std::string& message) {
    ir::Graph graph;
    const Value x = ir::emit(graph, ir::Input{DType::Int64, {6}});
    graph.add_output(ir::emit(ir::Check{message}, {x, x < ir::full_like(x, 6)}).id());
    PackedWeights weights;
    ir::Conditions none;
    const Blueprint blueprint = make_blueprint(graph, {}, {.capability = 90}, {}, weights, none);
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

TEST_P(CompileTest, GroupNormsAndStrips) {
  const Value small = input(DType::Float32, {2, 49, 7, 3});
  const Value large = input(DType::BFloat16, {8, 4096, 32, 10});
  output(fusion::normalize_groups(small, 1e-5));
  const Value image = ir::reshape(fusion::normalize_groups(large, 1e-5), {8, 64, 64, 320});
  const ir::Convolution depthwise{{1, 1}, {3, 3}, {3, 3}, {1, 1}, {1, 1}, 320};
  output(ir::emit(depthwise, {image, weight(image.dtype(), {320, 7, 7, 1})}));
  expect_compiles({Route::GroupNorm, Route::Window});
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

const ir::Size kRows = ir::Size::bounded_symbol(0, 3, 1 << 20);
const ir::Size kColumns = ir::Size::bounded_symbol(1, 3, 1 << 20);

TEST_P(CompileTest, SymbolicSizesAlongAxes) {
  const Value x = input(DType::Float32, {kRows, kColumns});
  const Value order = ir::emit(ir::ArgSort{}, {x});
  const Value padded = ir::pad(x, {1, 0}, {0, 0}, ir::Literal{DType::Float32, 0});
  for (const Value result :
       {-ir::permute(x, {1, 0}), ir::emit(ir::Roll{1, 2}, {padded}), order,
        ir::reduce(Reduction::Sum, x, {0}), ir::reduce(Reduction::ArgMaximum, x, {1}),
        ir::emit(ir::Scan{Reduction::Sum}, {x}), ir::emit(ir::Softmax{}, {x}),
        ir::emit(ir::Eliminate{}, {x}), ir::emit(ir::Distance{}, {x, ir::permute(x, {1, 0})})}) {
    output(result);
  }
  effort_.choices = 2;
  expect_compiles({Route::Pointwise, Route::Sort, Route::Reduce, Route::Scan, Route::Normalize,
                   Route::Eliminate, Route::Distance});
}

TEST_P(CompileTest, SymbolicSizesOfLayers) {
  const Value image = input(DType::BFloat16, {2, kRows, kColumns, 64});
  const Value single = input(DType::Float32, {2, kRows, 1, 64});
  ir::Convolution convolution{{2, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}};
  output(ir::emit(convolution, {image, weight(image.dtype(), {128, 3, 3, 64})}));
  for (const std::int64_t inputs : {1, 4}) {
    convolution.groups = 64 / inputs;
    output(ir::emit(convolution, {image, weight(image.dtype(), {64, 3, 3, inputs})}));
  }
  output(ir::emit(ir::Attention{}, {image, image, image}));
  output(ir::emit(ir::Attention{}, {single, single, single}));
  const Value narrow = ir::slice(single, 3, 0, 20);
  output(ir::emit(ir::Attention{}, {narrow, narrow, narrow}));
  output(ir::emit(ir::Attention{}, {ir::slice(single, 1, 0, 1), single, single}));
  output(ir::emit(ir::QuantizedMatmul{{8}},
                  {single, weight(DType::UInt8, {32, 64}), weight(DType::Float16, {32, 1})}));
  effort_.choices = 2;
  expect_compiles({Route::Gemm, Route::Window, Route::NarrowGroups, Route::TiledAttention,
                   Route::FloatAttention, Route::QueryAttention, Route::FloatGemm});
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
  expect_compiles({Route::Gemm, Route::Window});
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
  expect_compiles({Route::NarrowGroups, Route::Gemm});
}

TEST_P(CompileTest, LargeProducts) {
  const Value image = input(DType::BFloat16, {64, 28, 28, 128});
  const Value filters = input(DType::BFloat16, {128, 3, 3, 128});
  const Value photograph = input(DType::BFloat16, {8, 224, 224, 3});
  const Value deep = input(DType::BFloat16, {512, 16384});
  const ir::Convolution convolution{{1, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}};
  output(ir::emit(convolution, {image, filters}) + image);
  output(ir::emit(convolution, {photograph, weight(DType::BFloat16, {24, 3, 3, 3})}));
  output(ir::emit(ir::Matmul{}, {deep, weight(DType::BFloat16, {16384, 1000})}));
  expect_compiles({Route::Gemm});
}

TEST_P(CompileTest, Attention) {
  const Value half = input(DType::BFloat16, {2, 50, 4, 40});
  const Value single = input(DType::Float32, {2, 50, 4, 40});
  const Value mask = input(DType::Bool, {2, 4, 50, 50});
  output(ir::emit(ir::Attention{.scale = 0.1}, {half, half, half, mask}));
  output(ir::emit(ir::Attention{.scale = 0.1, .wide_weights = true}, {half, half, half}));
  output(ir::emit(ir::Attention{.scale = 0.1, .causal = true}, {single, single, single}));
  const Value narrow = ir::slice(single, 3, 0, 20);
  output(ir::emit(ir::Attention{.scale = 0.1}, {narrow, narrow, narrow, mask}));
  expect_compiles({Route::TiledAttention, Route::FloatAttention});
}

TEST_P(CompileTest, LongAttention) {
  const Value x = input(DType::BFloat16, {4, 1001, 16, 72});
  const Value padding = input(DType::Bool, {4, 1, 1, 1001});
  const Value bias = input(DType::BFloat16, {1, 16, 1001, 1001});
  output(ir::emit(ir::Attention{.scale = 0.1, .causal = true}, {x, x, x}));
  for (const Value mask : {padding, bias}) {
    output(
        ir::emit(ir::Attention{.scale = 0.1}, {x, x, x, ir::broadcast(mask, {4, 16, 1001, 1001})}));
  }
  expect_compiles({Route::TiledAttention});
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
  expect_compiles({Route::QueryAttention, Route::TiledAttention});
}

TEST_P(CompileTest, PagedAttention) {
  const Value spans = input(DType::Int64, {kColumns, 3});
  const Value table = input(DType::Int64, {kColumns, 40});
  const Value scales = input(DType::Float32, {9, 2, 32});
  const Value half = input(DType::BFloat16, {kRows, 8, 64});
  const Value single = input(DType::Float32, {kRows, 8, 64});
  const Value halves = input(DType::BFloat16, {9, 2, 32, 64});
  const Value bytes = input(DType::Int8, {9, 2, 32, 64});
  const Value sinks = weight(DType::Float32, {8});
  output(
      ir::emit(ir::PagedAttention{0.1, 0, 0, true}, {half, halves, halves, spans, table, sinks}));
  output(ir::emit(ir::PagedAttention{0.1, 70, 30},
                  {single, bytes, bytes, spans, table, scales, scales}));
  effort_.choices = 2;
  expect_compiles({Route::PagedAttention});
}

TEST_P(CompileTest, Experts) {
  std::vector<ir::Values> cases;
  for (const ir::Size& rows : ir::Shape{1, kRows}) {
    cases.push_back({input(DType::BFloat16, {rows, 256}), input(DType::Float32, {rows, 256}),
                     input(DType::Int64, {rows, 2})});
  }
  const Value codes = weight(DType::UInt8, {6, 96, 128});
  const Value scales = weight(DType::Float16, {6, 96, 8});
  for (const ir::Values& each : cases) {
    output(ir::emit(ir::GatherMatmul{{4}}, {each[0], codes, scales, each[2]}));
    output(
        ir::emit(ir::GatherMatmul{}, {each[1], weight(DType::Float32, {6, 96, 256}, 1), each[2]}));
  }
  output(ir::emit(ir::GatherMatmul{},
                  {cases[1][0], weight(DType::BFloat16, {6, 96, 256}), cases[1][2]}));
  expect_compiles({Route::ExpertGemv, Route::ExpertGemm, Route::ExpertFloatGemm});
  EXPECT_EQ(uploaded_.count(DType::Float32), 0);
}

TEST_P(CompileTest, Recurrences) {
  const auto floats = [&](const ir::Shape& shape) { return input(DType::Float32, shape); };
  const Value keys = floats({kRows, 2, 128});
  const ir::Values paged = {keys,
                            keys,
                            floats({kRows, 4, 64}),
                            floats({kRows, 1, 4, 1}),
                            floats({kRows, 4}),
                            floats({9, 128, 4, 64}),
                            input(DType::Int64, {kColumns, 3}),
                            input(DType::Int64, {kColumns})};
  const Value odd = floats({7, 1, 19});
  const ir::Values dense = {
      odd, odd, floats({7, 1, 50}), floats({7, 19, 1, 50}), floats({7, 1}), floats({1, 19, 1, 50})};
  ir::Values narrow = paged;
  for (Value& operand : std::span(narrow).first(3)) {
    operand = input(DType::BFloat16, operand.shape());
  }
  narrow.push_back(weight(DType::Float32, {4}));
  output(ir::emit(ir::PagedRecurrence{true}, paged));
  output(ir::emit(ir::PagedRecurrence{true}, narrow));
  output(ir::emit(ir::Recurrence{false}, dense));
  expect_compiles({Route::Recurrence});
}

TEST_P(CompileTest, FewRows) {
  const Value x = input(DType::BFloat16, {5, 1024});
  output(ir::emit(ir::QuantizedMatmul{{4}},
                  {x, weight(DType::UInt8, {512, 512}), weight(DType::Float16, {512, 32})}));
  expect_compiles({Route::FewRows});
}

TEST_P(CompileTest, QuantizedProducts) {
  const Value half = input(DType::BFloat16, {20, 8192});
  const Value single = input(DType::Float32, {20, 8192});
  const Value scales = weight(DType::Float16, {2048, 256});
  const Value zeros = weight(DType::UInt8, {2048, 256});
  const Value nibbles = weight(DType::UInt8, {2048, 4096});
  const Value bytes = weight(DType::UInt8, {2048, 8192});
  for (const std::int64_t rows : {1, 20}) {
    output(ir::emit(ir::QuantizedMatmul{{4}}, {ir::slice(half, 0, 0, rows), nibbles, scales}));
    output(ir::emit(ir::QuantizedMatmul{{8, ir::Shift::Zeros}},
                    {ir::slice(single, 0, 0, rows), bytes, scales, zeros}));
  }
  expect_compiles({Route::Gemv, Route::Gemm, Route::FloatGemm});
}

TEST_P(CompileTest, NumberFormats) {
  const Value half = input(DType::BFloat16, {20, 1024});
  const Value single = input(DType::Float32, {20, 1024});
  const auto part = [&](DType dtype, std::int64_t depth) {
    return weight(dtype, {64, 1024 / depth});
  };
  const auto multiply = [&](Value x, std::int64_t rows, const ir::NumberFormat& format,
                            ir::Values parts) {
    parts.insert(parts.begin(),
                 {ir::slice(x, 0, 0, rows), weight(DType::UInt8, {64, 128 * format.bits})});
    output(ir::emit(ir::QuantizedMatmul{format}, parts));
  };
  const Value bytes = part(DType::UInt8, 32);
  const Value blocks = part(DType::Float16, 256);
  const ir::NumberFormat q5_k{.bits = 5, .shift = ir::Shift::Offsets, .has_blocks = true};
  multiply(single, 1, q5_k, {bytes, bytes, blocks, blocks});
  multiply(half, 20, q5_k, {bytes, bytes, blocks, blocks});
  multiply(half, 4, {.bits = 6, .has_blocks = true}, {part(DType::Int8, 16), blocks});
  multiply(half, 1, {.bits = 4, .codes = ir::CodeKind::E2M1, .scales = ir::ScaleKind::E8M0},
           {bytes});
  multiply(single, 20, {.bits = 8, .codes = ir::CodeKind::E4M3, .scales = ir::ScaleKind::E4M3},
           {bytes});
  expect_compiles({Route::Gemv, Route::FewRows, Route::Gemm, Route::FloatGemm});
}

/// Values that only bfloat16 holds, and only float16.
constexpr float kBFloat16Value = 0x1p20F;
constexpr float kFloat16Value = 1 + 0x1p-10F;

TEST_P(CompileTest, ProductsAndLookupsShareAWeightIn16Bits) {
  const Value tokens = input(DType::Int64, {3});
  ir::Values inputs;
  for (const ir::Size& rows : ir::Shape{1, 5, 30, kRows}) {
    inputs.push_back(input(DType::Float32, {rows, 520}));
  }
  for (const float value : {kBFloat16Value, kFloat16Value}) {
    const Value table = weight(DType::Float32, {301, 520}, value);
    output(ir::emit(ir::Gather{}, {table, tokens}));
    for (const Value x : inputs) {
      output(-ir::emit(ir::Matmul{}, {x, ir::permute(table, {1, 0})}));
    }
  }
  effort_.choices = 2;
  EXPECT_EQ(expect_compiles({Route::Pointwise, Route::Gemv, Route::FewRows, Route::MixedGemm}), 10);
  EXPECT_EQ(uploaded_, std::multiset({DType::Float16, DType::BFloat16}));
}

TEST_P(CompileTest, ALookupAloneTakesItsTableIn16Bits) {
  const Value tokens = input(DType::Int64, {3});
  output(ir::emit(ir::Gather{}, {weight(DType::Float32, {301, 520}, kBFloat16Value), tokens}));
  expect_compiles({Route::Pointwise});
  EXPECT_EQ(uploaded_, std::multiset({DType::BFloat16}));
}

TEST_P(CompileTest, ATableStaysWholeIfItsProductNeedsFloat32) {
  const Value tokens = input(DType::Int64, {3});
  const Value table = weight(DType::Float32, {301, 516}, kBFloat16Value);
  const Value rows = ir::emit(ir::Gather{}, {table, tokens});
  output(ir::emit(ir::Matmul{}, {rows, ir::permute(table, {1, 0})}));
  expect_compiles({Route::Pointwise, GetParam() == 90 ? Route::Gemm : Route::Cublas});
  EXPECT_EQ(uploaded_, std::multiset({DType::Float32}));
}

TEST_P(CompileTest, AGemvTakesInItsNormAndAGate) {
  const Value x = input(DType::BFloat16, {1, 576});
  const Value normed = ir::emit(ir::RmsNorm{1e-5}, {x, weight(x.dtype(), {576})});
  const Value both = ir::emit(ir::Matmul{}, {normed, weight(x.dtype(), {576, 3072})});
  output(ir::apply(ElementOp::Silu, {ir::slice(both, 1, 0, 1536)}) *
         ir::slice(both, 1, 1536, 1536));
  EXPECT_EQ(expect_compiles({Route::Gemv}), 1);
}

TEST_P(CompileTest, AGemvEndsWithTheNormsOfItsHeads) {
  const Value x = input(DType::BFloat16, {1, 1024});
  const Value both = ir::emit(ir::Matmul{}, {x, weight(x.dtype(), {1024, 40 * 128})});
  for (const auto& [first, heads] : {std::pair(0, 32), std::pair(32, 8)}) {
    const Value rows = ir::reshape(ir::slice(both, 1, first * 128, heads * 128), {heads, 128});
    const Value normed = ir::emit(ir::RmsNorm{1e-6}, {rows, weight(x.dtype(), {128})});
    output(normed + ir::emit(ir::Roll{1, 64}, {normed}));
  }
  EXPECT_EQ(expect_compiles({Route::Gemv}), 1);
}

TEST_P(CompileTest, AGemvLeavesWhatNeedsOtherBlocks) {
  const Value x = input(DType::Float32, {1, 256});
  const Value product = ir::emit(ir::Matmul{}, {x, weight(x.dtype(), {256, 256})});
  output(product + ir::emit(ir::Roll{1, 1}, {product}));
  EXPECT_EQ(expect_compiles({Route::Gemv, Route::Pointwise}), 2);
}

TEST_P(CompileTest, AGemvDoesNotOverwriteItsOwnVector) {
  const Value state = input(DType::Float32, {1, 256});
  const Value both = ir::emit(ir::Matmul{}, {state, weight(state.dtype(), {256, 512})});
  output(ir::slice(both, 1, 0, 256) * ir::slice(both, 1, 256, 256));
  reuses_ = {{0, 0}};
  EXPECT_EQ(expect_compiles({Route::Gemv, Route::Pointwise}), 2);
}

TEST_P(CompileTest, ProductsOfBytes) {
  const Value codes = input(DType::UInt8, {kRows, 2048});
  const Value steps = ir::cast(codes, DType::Int32);
  const Value integers = ir::permute(weight(DType::Int8, {256, 2048}), {1, 0});
  output(
      ir::emit(ir::Matmul{}, {steps - ir::full_like(steps, 0), ir::cast(integers, DType::Int32)}));
  if (Gpu{.capability = GetParam()}.has_float8()) {
    const auto decoded = [](Value bytes) {
      return ir::cast(ir::apply(ElementOp::FromE4M3, {bytes}), DType::BFloat16);
    };
    const Value numbers = ir::permute(weight(DType::UInt8, {256, 2048}), {1, 0});
    const Value product = ir::emit(ir::Matmul{}, {decoded(codes), decoded(numbers)});
    output(ir::apply(ElementOp::ToE4M3, {ir::cast(product, DType::Float32)}));
  }
  effort_.choices = 2;
  expect_compiles({Route::Gemm});
}

TEST_P(CompileTest, ALibrarysEpilogueIsAKernel) {
  const Value x = input(DType::Float32, {8, 8});
  output(-ir::emit(ir::Matmul{}, {x, x}));
  EXPECT_EQ(expect_compiles({Route::Pointwise, Route::Cublas}), 2);
}

}  // namespace
}  // namespace envoi::cuda
