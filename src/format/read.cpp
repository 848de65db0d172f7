#include <cstdlib>
#include <memory>
#include <utility>
#include <vector>

#include "format/format.h"
#include "ir/enums.h"
#include "program_generated.h"

namespace envoi::format {
namespace {

using ir::require;

constexpr int kMaxNesting = 32;
constexpr flatbuffers::uoffset_t kMaxTables = 1U << 24U;

template <class Item>
std::vector<Item> to_vector(const flatbuffers::Vector<Item>* items) {
  return items == nullptr ? std::vector<Item>() : std::vector<Item>(items->begin(), items->end());
}

/// For the enums that the schema and the IR list in the same order.
template <class Enum, class Stored>
Enum decode(Stored value) {
  require(value <= Stored::MAX, "unknown enum value ", static_cast<int>(value));
  return static_cast<Enum>(value);
}

template <class Item>
const Item& entry(const std::vector<Item>& items, std::uint64_t position, std::string_view what) {
  require(position < items.size(), what, ' ', position, " does not exist");
  return items[position];
}

class MethodReader {
 public:
  MethodReader(const stored::Method& method, const std::vector<ir::WeightPtr>& weights)
      : method_(method), weights_(weights), graph_is_used_(method.graphs()->size()) {}

  ir::Method read() {
    for (const stored::SizeEntry* size : *method_.sizes()) {
      sizes_.push_back(read_size(*size));
    }
    ir::Method method;
    method.name = method_.name()->str();
    method.graph = read_graph(method_.graphs()->size() - 1);
    for (const stored::Symbol* symbol : *method_.symbols()) {
      method.symbols.push_back({symbol->name()->str(), symbol->min(), symbol->max()});
    }
    for (const flatbuffers::String* name : *method_.input_names()) {
      method.input_names.push_back(name->str());
    }
    method.states = to_vector(method_.states());
    for (const stored::OutputRole* role : *method_.output_roles()) {
      method.output_roles.push_back({decode<ir::OutputRole::Kind>(role->kind()), role->input()});
    }
    method.call_spec = method_.call_spec()->str();
    return method;
  }

 private:
  [[nodiscard]] ir::Size read_size(const stored::SizeEntry& stored) const {
    const auto kind = decode<ir::Size::Kind>(stored.kind());
    if (kind == ir::Size::Kind::Literal) {
      return stored.left();
    }
    if (kind == ir::Size::Kind::Symbol) {
      require(static_cast<std::uint64_t>(stored.left()) < method_.symbols()->size(), "symbol ",
              stored.left(), " does not exist");
      return ir::Size::symbol(stored.left());
    }
    return ir::Size::combine(kind, size(stored.left()), size(stored.right()));
  }

  [[nodiscard]] ir::Size size(std::uint64_t position) const {
    return entry(sizes_, position, "size");
  }

  ir::Shape shape(const flatbuffers::Vector<std::uint32_t>* positions) const {
    ir::Shape result;
    for (const std::uint32_t position : to_vector(positions)) {
      result.push_back(size(position));
    }
    return result;
  }

  ir::Graph read_graph(std::uint32_t position) {
    // Each graph is used once, which rules out cycles and exponential growth.
    require(position < graph_is_used_.size() && !graph_is_used_[position], "graph ", position,
            " does not exist or is used twice");
    graph_is_used_[position] = true;
    require(++nesting_ <= kMaxNesting, "graphs are nested more than ", kMaxNesting, " deep");

    const stored::Graph& stored = *method_.graphs()->Get(position);
    ir::Graph graph;
    for (const stored::Node* node : *stored.nodes()) {
      graph.add(read_op(*node), to_vector(node->inputs()));
    }
    for (const std::uint32_t output : *stored.outputs()) {
      graph.add_output(output);
    }
    --nesting_;
    return graph;
  }

  ir::GraphPtr subgraph(std::uint32_t position) {
    return std::make_shared<ir::Graph>(read_graph(position));
  }

  ir::Op read_op(const stored::Node& node) {
    if (const auto* op = node.op_as_Input()) {
      return ir::Input{decode<DType>(op->dtype()), shape(op->shape())};
    }
    if (const auto* op = node.op_as_Constant()) {
      return ir::Constant{entry(weights_, op->weight(), "weight")};
    }
    if (const auto* op = node.op_as_Literal()) {
      return ir::Literal{decode<DType>(op->dtype()), op->bits()};
    }
    if (const auto* op = node.op_as_SizeValue()) {
      return ir::SizeValue{size(op->size())};
    }
    if (const auto* op = node.op_as_Iota()) {
      return ir::Iota{size(op->length())};
    }
    if (const auto* op = node.op_as_Elementwise()) {
      return ir::Elementwise{ir::from_name<ir::ElementOp>(stored::EnumNameElementOp(op->op()))};
    }
    if (const auto* op = node.op_as_Cast()) {
      return ir::Cast{decode<DType>(op->dtype())};
    }
    if (const auto* op = node.op_as_Bitcast()) {
      return ir::Bitcast{decode<DType>(op->dtype())};
    }
    if (const auto* op = node.op_as_Check()) {
      return ir::Check{flatbuffers::GetString(op->message())};
    }
    if (const auto* op = node.op_as_Reshape()) {
      return ir::Reshape{shape(op->shape())};
    }
    if (const auto* op = node.op_as_Permute()) {
      return ir::Permute{to_vector(op->axes())};
    }
    if (const auto* op = node.op_as_Broadcast()) {
      return ir::Broadcast{shape(op->shape())};
    }
    if (const auto* op = node.op_as_Slice()) {
      return ir::Slice{op->axis(), size(op->start()), size(op->length()), op->step()};
    }
    if (const auto* op = node.op_as_Strided()) {
      return ir::Strided{shape(op->shape()), shape(op->strides()), size(op->offset())};
    }
    if (const auto* op = node.op_as_Roll()) {
      return ir::Roll{op->axis(), size(op->shift())};
    }
    if (const auto* op = node.op_as_Pad()) {
      return ir::Pad{shape(op->before()), shape(op->after())};
    }
    if (const auto* op = node.op_as_Concat()) {
      return ir::Concat{op->axis()};
    }
    if (node.op_as_Gather() != nullptr) {
      return ir::Gather{};
    }
    if (const auto* op = node.op_as_Scatter()) {
      return ir::Scatter{decode<ir::Combine>(op->combine())};
    }
    if (const auto* op = node.op_as_Reduce()) {
      return ir::Reduce{decode<ir::Reduction>(op->kind()), to_vector(op->axes())};
    }
    if (const auto* op = node.op_as_Scan()) {
      return ir::Scan{decode<ir::Reduction>(op->kind())};
    }
    if (const auto* op = node.op_as_ArgSort()) {
      return ir::ArgSort{op->descending()};
    }
    if (node.op_as_Matmul() != nullptr) {
      return ir::Matmul{};
    }
    if (const auto* op = node.op_as_Convolution()) {
      return ir::Convolution{to_vector(op->strides()),
                             shape(op->before()),
                             shape(op->after()),
                             to_vector(op->dilations()),
                             to_vector(op->input_dilations()),
                             op->groups()};
    }
    if (const auto* op = node.op_as_Pool()) {
      return ir::Pool{decode<ir::Reduction>(op->kind()),
                      to_vector(op->window()),
                      to_vector(op->strides()),
                      shape(op->before()),
                      shape(op->after()),
                      to_vector(op->dilations())};
    }
    if (node.op_as_Softmax() != nullptr) {
      return ir::Softmax{};
    }
    if (const auto* op = node.op_as_LayerNorm()) {
      return ir::LayerNorm{op->epsilon()};
    }
    if (const auto* op = node.op_as_RmsNorm()) {
      return ir::RmsNorm{op->epsilon()};
    }
    if (const auto* op = node.op_as_Attention()) {
      return ir::Attention{op->scale(), op->causal(), op->zero_masked_rows()};
    }
    if (const auto* op = node.op_as_ReadSize()) {
      return ir::ReadSize{op->symbol()};
    }
    if (const auto* op = node.op_as_Branch()) {
      return ir::Branch{subgraph(op->if_true()), subgraph(op->if_false())};
    }
    if (const auto* op = node.op_as_Loop()) {
      return ir::Loop{subgraph(op->condition()), subgraph(op->body())};
    }
    if (const auto* op = node.op_as_Result()) {
      return ir::Result{op->index(), shape(op->shape())};
    }
    if (const auto* op = node.op_as_CachedAttention()) {
      return ir::CachedAttention{op->scale(), op->window()};
    }
    if (const auto* op = node.op_as_Dequantize()) {
      return ir::Dequantize{op->bits(), decode<DType>(op->dtype())};
    }
    if (const auto* op = node.op_as_QuantizedMatmul()) {
      return ir::QuantizedMatmul{op->bits()};
    }
    throw ir::GraphError(ir::text("unknown operator ", static_cast<int>(node.op_type())));
  }

  const stored::Method& method_;
  const std::vector<ir::WeightPtr>& weights_;
  std::vector<ir::Size> sizes_;
  std::vector<bool> graph_is_used_;
  int nesting_ = 0;
};

ir::WeightPtr zero_weight(const ir::Type& type) {
  // Counted as a Size, which refuses to overflow.
  const auto element_bytes = static_cast<std::int64_t>(dtype_size(type.dtype));
  const std::int64_t bytes = maximum(ir::product(type.shape) * element_bytes, 1).value();
  const auto allocate = [bytes] {
    const std::shared_ptr<void> memory(std::calloc(bytes, 1), std::free);
    if (!memory) {
      throw std::bad_alloc();
    }
    return ir::Bytes(memory, static_cast<const std::byte*>(memory.get()));
  };
  return std::make_shared<ir::Weight>(ir::Weight{type, allocate});
}

ir::WeightPtr read_weight(const stored::Weight& stored, std::span<const std::byte> section,
                          const Lender& lend) {
  const ir::Dims dims = to_vector(stored.shape());
  require(std::ranges::all_of(dims, [](std::int64_t size) { return size >= 0; }),
          "a weight has a negative size");
  const ir::Type type{decode<DType>(stored.dtype()), ir::to_shape(dims)};
  if (stored.zeros()) {
    return zero_weight(type);
  }
  const std::uint64_t offset = stored.offset();
  require(offset % kWeightAlignment == 0 && offset <= section.size() &&
              std::cmp_less_equal(type.count(), (section.size() - offset) / dtype_size(type.dtype)),
          "a weight of ", type, " lies outside the file");
  const std::span<const std::byte> part = section.subspan(offset, type.bytes());
  return std::make_shared<ir::Weight>(ir::Weight{type, [lend, part] { return lend(part); }});
}

void require_length(std::span<const std::byte> bytes, std::uint64_t start, std::uint64_t length) {
  if (start > bytes.size() || length > bytes.size() - start) {
    throw FormatError(ir::text("the program is truncated: it has ", bytes.size(),
                               " bytes and needs at least ", start + length));
  }
}

/// The FlatBuffer at the start of the file, verified.
std::span<const std::byte> verified_header(std::span<const std::byte> bytes) {
  constexpr std::size_t kPrefix = sizeof(flatbuffers::uoffset_t);
  require_length(bytes, kPrefix,
                 sizeof(flatbuffers::uoffset_t) + flatbuffers::kFileIdentifierLength);
  const auto* data = reinterpret_cast<const std::uint8_t*>(bytes.data());
  if (!stored::ProgramBufferHasIdentifier(data + kPrefix)) {
    throw FormatError(ir::text("not an Envoi program: the identifier ", stored::ProgramIdentifier(),
                               " is missing from its header"));
  }
  const std::size_t length = flatbuffers::GetPrefixedSize(data);
  require_length(bytes, kPrefix, length);
  require(kPrefix + length < FLATBUFFERS_MAX_BUFFER_SIZE, "its header is too large");
  flatbuffers::Verifier verifier(data, kPrefix + length, /*max depth*/ 16, kMaxTables);
  require(stored::VerifySizePrefixedProgramBuffer(verifier), "its header does not verify");
  return bytes.first(kPrefix + length);
}

ir::Program read_program(std::span<const std::byte> bytes, const Lender& lend) {
  const std::span<const std::byte> header = verified_header(bytes);
  const stored::Program& stored = *stored::GetSizePrefixedProgram(header.data());
  if (stored.version() > kVersion) {
    throw FormatError(ir::text("the program has format ", stored.version(),
                               ", from a newer Envoi; this one reads formats up to ", kVersion));
  }
  require_length(bytes, align_weight(header.size()), stored.weight_bytes());
  const auto section = bytes.subspan(align_weight(header.size()), stored.weight_bytes());

  std::vector<ir::WeightPtr> weights;
  for (const stored::Weight* weight : *stored.weights()) {
    weights.push_back(read_weight(*weight, section, lend));
  }
  ir::Program program;
  for (const stored::State* state : *stored.states()) {
    program.states.push_back({state->name()->str(), entry(weights, state->initial(), "weight")});
  }
  for (const stored::Method* method : *stored.methods()) {
    program.methods.push_back(MethodReader(*method, weights).read());
  }
  if (stored.attachments() != nullptr) {
    for (const stored::Attachment* attachment : *stored.attachments()) {
      program.attachments.push_back(
          {attachment->name()->str(), entry(weights, attachment->data(), "weight")});
    }
  }
  ir::verify(program);
  return program;
}

}  // namespace

ir::Program read(std::span<const std::byte> bytes, const Lender& lend) {
  try {
    return read_program(bytes, lend);
  } catch (const ir::GraphError& error) {
    throw FormatError(ir::text("the program is damaged: ", error.what()));
  }
}

}  // namespace envoi::format
