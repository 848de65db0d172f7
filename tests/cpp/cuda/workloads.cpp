#include "workloads.h"

#include <span>
#include <utility>

#include "fusion/group_norm.h"
#include "ir/text.h"
#include "ir/value.h"

namespace envoi::cuda {
namespace {

using ir::NumberFormat;
using ir::Value;
using Pairs = std::vector<std::pair<std::int64_t, std::int64_t>>;

constexpr DType kHalf = DType::BFloat16;
constexpr DType kSingle = DType::Float32;

/// Plain, and from the fewest bytes in a GEMV's stage to the most.
constexpr NumberFormat kPlain = {};
constexpr NumberFormat kInt4 = {.bits = 4};
constexpr NumberFormat kInt8 = {.bits = 8, .shift = ir::Shift::Zeros};
constexpr NumberFormat kQ5K = {.bits = 5, .shift = ir::Shift::Offsets, .has_blocks = true};

class Catalog {
 public:
  std::vector<Workload> make() {
    add_products();
    add_narrowed_products();
    add_decoding();
    add_experts();
    add_convolutions();
    add_group_norms();
    add_attention();
    add_paged_attention();
    add_recurrences();
    add_rows();
    add_eliminations();
    return std::move(workloads_);
  }

 private:
  Value input(DType dtype, const ir::Shape& shape) {
    return ir::emit(graph_, ir::Input{dtype, shape});
  }

  /// Planning reads only float32 weights, and finds that these fit in 16 bits.
  Value weight(DType dtype, const ir::Shape& shape) {
    const ir::Type type{dtype, shape};
    const auto read = [count = type.count()] {
      const auto values = std::make_shared<std::vector<float>>(count, 1);
      return ir::Bytes(values, std::as_bytes(std::span(*values)).data());
    };
    return ir::emit(graph_, ir::Constant{std::make_shared<ir::Weight>(ir::Weight{type, read})});
  }

  /// `x`, and the parts of weights whose shape is `outer` and then x's depth.
  ir::Values with_weights(Value x, const NumberFormat& format, const ir::Shape& outer) {
    const std::int64_t depth = x.shape().back().value();
    ir::Values operands = {x};
    const auto add_part = [&](DType dtype, std::int64_t length) {
      ir::Shape shape = outer;
      shape.emplace_back(length);
      operands.push_back(weight(dtype, shape));
    };
    if (format.is_plain()) {
      add_part(x.dtype(), depth);
      return operands;
    }
    add_part(DType::UInt8, depth * format.bits / 8);
    add_part(format.has_blocks ? DType::UInt8 : DType::Float16, depth / 32);
    if (format.shift != ir::Shift::None) {
      add_part(DType::UInt8, depth / 32);
    }
    while (operands.size() <= format.parts()) {
      add_part(DType::Float16, depth / 256);
    }
    return operands;
  }

  Value project(Value x, const NumberFormat& format, std::int64_t columns) {
    const ir::Values operands = with_weights(x, format, {columns});
    return format.is_plain() ? ir::emit(ir::Matmul{}, {x, ir::permute(operands[1], {1, 0})})
                             : ir::emit(ir::QuantizedMatmul{format}, operands);
  }

  /// Ends the present graph.
  template <class... Parts>
  void finish(Value result, const Parts&... name) {
    graph_.add_output(result.id());
    workloads_.push_back({ir::text(name...), std::exchange(graph_, {})});
  }

  void add_products() {
    for (const ir::Size& rows : ir::Shape{20, 197, 8192, rows_}) {
      for (const auto& [depth, columns] :
           Pairs{{64, 1000}, {192, 72}, {768, 3072}, {8192, 256}, {14336, 4096}}) {
        finish(project(input(kHalf, {rows, depth}), kPlain, columns), "product of ", rows, " by ",
               depth);
      }
      for (const std::int64_t depth : {60, 4100}) {
        finish(project(input(kSingle, {rows, depth}), kPlain, 1024), "float32 product of ", rows,
               " by ", depth);
      }
      for (const std::int64_t depth : {768, 4096}) {
        const Value x = ir::cast(input(DType::UInt8, {rows, depth}), DType::Int32);
        const Value weights = ir::permute(weight(DType::Int8, {1024, depth}), {1, 0});
        finish(ir::emit(ir::Matmul{}, {x - ir::full_like(x, 0), ir::cast(weights, DType::Int32)}),
               "int8 product of ", rows, " by ", depth);
      }
      for (const DType dtype : {kHalf, kSingle}) {
        finish(project(input(dtype, {rows, 4096}), kInt4, 4096), "quantized product of ", rows,
               " in ", dtype);
      }
    }
  }

  void add_narrowed_products() {
    for (const ir::Size& rows : ir::Shape{1, 5, 12, 30, 2000, rows_}) {
      finish(project(input(kSingle, {rows, 1024}), kPlain, 256), "narrowed product of ", rows);
    }
  }

  /// The feed-forward half of a layer, from SmolLM2-135M's size to Llama-3.1-70B's, and then the
  /// longest vector that a GEMV takes.
  void add_decoding() {
    const Pairs sizes = {{512, 1536}, {2048, 8192}, {4096, 14336}, {8192, 28672}, {8192, 40960}};
    for (const NumberFormat& format : {kPlain, kInt4, kInt8, kQ5K}) {
      for (const auto& [width, inner] : sizes) {
        for (const std::int64_t rows : {1, 8}) {
          finish(feed_forward(input(kHalf, {rows, width}), format, inner), "decoding ", rows,
                 " through ", inner, " in ", format);
        }
      }
    }
    finish(feed_forward(input(kSingle, {1, 4096}), kQ5K, 14336), "decoding in float32");

    // A norm before the longest vector, and norms after, each have shared memory of their own.
    const Value x = input(kHalf, {1, 40960});
    const Value scale = weight(kHalf, {40960});
    const Value y = project(ir::emit(ir::LayerNorm{1e-5}, {x, scale, scale}), kPlain, 4096);
    finish(ir::emit(ir::RmsNorm{1e-5}, {y, weight(kHalf, {4096})}), "decoding between norms");
  }

  Value feed_forward(Value x, const NumberFormat& format, std::int64_t inner) {
    const ir::Size width = x.shape().back();
    const Value normed = ir::emit(ir::RmsNorm{1e-5}, {x, weight(x.dtype(), {width})});
    const Value both = project(normed, format, 2 * inner);
    const Value gate = ir::apply(ir::ElementOp::Silu, {ir::slice(both, 1, 0, inner)});
    return x + project(gate * ir::slice(both, 1, inner, inner), format, width.value());
  }

  void add_experts() {
    for (const ir::Size& rows : ir::Shape{1, 100, 4096, rows_}) {
      for (const auto& [dtype, format] :
           {std::pair(kHalf, kPlain), {kHalf, kInt4}, {kSingle, kQ5K}}) {
        const Value x = input(dtype, {rows, 2048});
        const Value choices = input(DType::Int64, {rows, 8});
        ir::Values operands = with_weights(x, format, {128, 1536});
        operands.push_back(choices);
        finish(ir::emit(ir::GatherMatmul{format}, operands), "experts of ", rows, " in ", format);
      }
    }
  }

  void add_convolutions() {
    for (const ir::Size& side : ir::Shape{7, 64, rows_}) {
      for (const auto& [channels, groups] : Pairs{{3, 1}, {512, 1}, {512, 128}, {512, 512}}) {
        const Value image = input(kHalf, {2, side, 64, channels});
        const Value filters = weight(kHalf, {512, 3, 3, channels / groups});
        const ir::Convolution op{{1, 1}, {1, 1}, {1, 1}, {1, 1}, {1, 1}, groups};
        finish(ir::emit(op, {image, filters}), "convolution of ", side, " by ", channels, " in ",
               groups);
      }
    }
  }

  void add_group_norms() {
    for (const ir::Size& pixels : ir::Shape{64, 65536, rows_}) {
      for (const std::int64_t channels : {1, 10}) {
        finish(fusion::normalize_groups(input(kHalf, {2, pixels, 128, channels}), 1e-5),
               "group norm of ", pixels, " by ", channels);
      }
    }
  }

  void add_attention() {
    for (const ir::Size& length : ir::Shape{1, 4096, rows_}) {
      const Value keys = input(kHalf, {1, length, 2, 512});
      const Value values = input(kHalf, {1, length, 2, 256});
      const ir::Attention op{.scale = 0.1, .wide_weights = true};
      graph_.add_output(ir::emit(op, {keys, keys, values}).id());
      finish(ir::emit(ir::Attention{.scale = 0.1}, {keys, keys, values}), "wide keys of ", length);
    }
    for (const DType dtype : {kHalf, kSingle}) {
      for (const ir::Size& length : ir::Shape{1, 77, 4096, rows_}) {
        for (const auto& [key_size, value_size] : head_sizes_) {
          const Value queries = input(dtype, {2, length, 8, key_size});
          const Value keys = input(dtype, {2, 4096, 2, key_size});
          const Value values = input(dtype, {2, 4096, 2, value_size});
          finish(ir::emit(ir::Attention{.scale = 0.1}, {queries, keys, values}), "attention of ",
                 length, " in ", dtype, " from ", key_size, " to ", value_size);
        }
      }
      for (const std::int64_t size : {20, 128}) {
        for (const ir::Size& mask_rows : ir::Shape{1, rows_}) {
          const Value x = input(dtype, {2, rows_, 8, size});
          const Value mask =
              ir::broadcast(input(dtype, {2, 1, mask_rows, rows_}), {2, 8, rows_, rows_});
          finish(ir::emit(ir::Attention{.scale = 0.1}, {x, x, x, mask}), "attention in ", dtype,
                 " with a mask of ", mask_rows, " rows and heads of ", size);
        }
      }
    }
  }

  void add_paged_attention() {
    for (const auto& [dtype, stored] :
         {std::pair(kHalf, kHalf), {kHalf, DType::Int8}, {kSingle, kSingle}}) {
      for (const auto& [key_size, value_size] : head_sizes_) {
        ir::Values operands = {
            input(dtype, {rows_, 32, key_size}), input(stored, {900, 4, 32, key_size}),
            input(stored, {900, 4, 32, value_size}), input(DType::Int64, {spans_, 3}),
            input(DType::Int64, {spans_, 400})};
        if (stored == DType::Int8) {
          operands.insert(operands.end(), 2, input(kSingle, {900, 4, 32}));
        }
        finish(ir::emit(ir::PagedAttention{0.1}, operands), "paged attention in ", stored, " of ",
               key_size, " to ", value_size);
      }
    }
  }

  void add_recurrences() {
    for (const DType dtype : {kHalf, DType::Float16, kSingle}) {
      for (const std::int64_t key_size : {16, 64, 128, 256}) {
        const Value keys = input(dtype, {rows_, 2, key_size});
        const ir::Values operands = {keys,
                                     keys,
                                     input(dtype, {rows_, 16, 128}),
                                     input(kSingle, {rows_, 1, 16, 1}),
                                     input(kSingle, {rows_, 16}),
                                     input(kSingle, {9, key_size, 16, 128}),
                                     input(DType::Int64, {spans_, 3}),
                                     input(DType::Int64, {spans_})};
        finish(ir::emit(ir::PagedRecurrence{true}, operands), "recurrence of ", key_size, " in ",
               dtype);
      }
    }
  }

  void add_rows() {
    for (const DType dtype : {kHalf, DType::Float64}) {
      for (const ir::Size& length : ir::Shape{96, 4096, 150000, rows_}) {
        const Value x = input(dtype, {64, length});
        const Value scale = input(dtype, {length});
        for (const Value result :
             {ir::emit(ir::LayerNorm{1e-5}, {x, scale, scale}),
              ir::emit(ir::RmsNorm{1e-5}, {x, scale}), ir::emit(ir::Softmax{}, {x}),
              ir::emit(ir::Scan{ir::Reduction::Sum}, {x}), ir::reduce(ir::Reduction::Sum, x, {0}),
              ir::reduce(ir::Reduction::ArgMaximum, x, {1})}) {
          graph_.add_output(result.id());
        }
        finish(ir::emit(ir::ArgSort{}, {x}), "rows of ", length, " in ", dtype);
      }
    }
  }

  /// At sizes that fill the shared memory of each GPU with a whole matrix, or with a panel.
  void add_eliminations() {
    for (const std::int64_t size : {70, 100, 370, 620, 870}) {
      const Value x = input(DType::Float64, {2, size, size + 1});
      finish(ir::emit(ir::Eliminate{ir::EliminationKind::Pivoted}, {x}), "elimination of ", size);
    }
  }

  const ir::Size rows_ = ir::Size::bounded_symbol(0, 3, 1 << 20);
  const ir::Size spans_ = ir::Size::bounded_symbol(1, 3, 1 << 10);
  /// Of keys and of values.
  const Pairs head_sizes_ = {{40, 40}, {64, 64}, {128, 128}, {192, 128}, {216, 40}, {256, 256}};
  ir::Graph graph_;
  std::vector<Workload> workloads_;
};

}  // namespace

std::vector<Workload> make_workloads() {
  return Catalog().make();
}

}  // namespace envoi::cuda
