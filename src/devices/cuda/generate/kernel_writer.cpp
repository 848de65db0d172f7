#include "devices/cuda/generate/kernel_writer.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>

#include "ir/literal.h"
#include "ir/text.h"

namespace envoi::cuda {
namespace {

/// Leaves room for the ragged last tile of a kernel.
constexpr std::int64_t kNarrowLimit = std::numeric_limits<std::int32_t>::max() - (1 << 24);

std::string_view combiner(ir::Reduction kind) {
  switch (kind) {
    case ir::Reduction::Sum:
      return "add";
    case ir::Reduction::Product:
      return "multiply";
    case ir::Reduction::Minimum:
      return "minimum";
    default:
      return "maximum";
  }
}

}  // namespace

std::string literal_text(DType dtype, std::uint64_t bits) {
  return ir::text("decode<", dtype, ">(0x", std::hex, bits, "ULL)");
}

void KernelWriter::number(std::string_view name, std::int64_t value) {
  line("static constexpr int ", name, " = ", value, ";");
}

bool KernelWriter::is_passed(std::int64_t literal) const {
  // Up to the width of a pack, a number is part of the kernel's structure.
  constexpr std::int64_t kMaxStructural = 8;
  return passes_sizes_ && std::abs(literal) > kMaxStructural;
}

std::string KernelWriter::size_text(const ir::Size& value) {
  if (value.is_literal()) {
    return is_passed(value.value()) ? passed(value) : std::to_string(value.value());
  }
  const auto [entry, is_new] = size_texts_.try_emplace(value);
  if (is_new) {
    entry->second = passed(value);
  }
  return entry->second;
}

std::string KernelWriter::divisor_text(const ir::Size& value) {
  reach(value);
  if (value.is_literal()) {
    return is_passed(value.value()) ? passed_divisor(value) : ir::text("count_t(", value, ")");
  }
  const auto [entry, is_new] = divisor_texts_.try_emplace(value);
  if (is_new) {
    entry->second = passed_divisor(value);
  }
  return entry->second;
}

std::string KernelWriter::passed_divisor(const ir::Size& value) {
  const std::string name = ir::text("divisor", addresses_.size());
  members_ << "  Divisor<count_t> " << name << ";\n";
  addresses_.push_back({.kind = Address::Kind::Size, .offset = value});
  addresses_.push_back({.kind = Address::Kind::Reciprocal, .offset = value});
  return "arguments." + name;
}

std::string KernelWriter::passed(const ir::Size& value) {
  const std::string name = ir::text("size", addresses_.size());
  members_ << "  int64 " << name << ";\n";
  addresses_.push_back({.kind = Address::Kind::Size, .offset = value});
  return ir::text("index_t(arguments.", name, ")");
}

void KernelWriter::size(std::string_view name, const ir::Size& value) {
  reach(value);
  if (value.is_literal() && !is_passed(value.value())) {
    line("static constexpr index_t ", name, " = ", value, ";");
  } else {
    line("#define ", name, " ", size_text(value));
  }
}

void KernelWriter::divisor(std::string_view name, const ir::Size& value) {
  line("#define ", name, " ", divisor_text(value));
}

void KernelWriter::accessor(std::string_view name, const std::string& expression) {
  line("  static INLINE auto ", name, "(const Arguments& arguments) { return ", expression, "; }");
}

void KernelWriter::flag(std::string_view name, bool value) {
  line("static constexpr bool ", name, " = ", value ? "true" : "false", ";");
}

void KernelWriter::real(std::string_view name, double value) {
  line("#define ", name, " ", literal_text(DType::Float64, std::bit_cast<std::uint64_t>(value)));
}

void KernelWriter::alias(std::string_view name, DType dtype) {
  line("using ", name, " = ", dtype, ";");
}

void KernelWriter::condition(std::string_view name, bool value) {
  line("#define ", name, value ? " 1" : " 0");
}

void KernelWriter::reduction(ir::Reduction kind, DType dtype) {
  const DType number = ir::compute_type(dtype);
  alias("Number", number);
  line("INLINE Number identity() { return ",
       literal_text(number, ir::identity_of(kind, number).bits), "; }");
  line("INLINE Number combine(Number a, Number b) { return op::", combiner(kind), "(a, b); }");
}

void KernelWriter::reach(const ir::Size& magnitude) {
  needs_wide_indices_ = needs_wide_indices_ || !conditions_.assume_at_most(magnitude, kNarrowLimit);
}

void KernelWriter::argument(std::string_view type, std::string_view name, const Address& address) {
  members_ << "  " << type << "* " << name << ";\n";
  addresses_.push_back(address);
}

void KernelWriter::operand(std::string_view name, const fusion::View& view) {
  ir::Size span = 0;
  for (std::size_t axis = 0; axis < view.dims.size(); ++axis) {
    span = span + view.dims[axis] * view.strides[axis];
  }
  reach(span);
  argument(dtype_name(view.dtype), name,
           {.buffer = view.buffer,
            .offset = view.offset * static_cast<std::int64_t>(dtype_size(view.dtype))});
}

void KernelWriter::map(TensorMap map) {
  map.argument = addresses_.size() - 1;
  maps_.push_back(std::move(map));
}

void KernelWriter::scratch(const ir::Size& bytes) {
  workspace_bytes_ = bytes;
  argument("uint8", "workspace", {.kind = Address::Kind::Workspace});
  argument("uint32", "counters", {.kind = Address::Kind::Counters});
}

std::string KernelWriter::buffer(fusion::BufferId id) {
  const auto [entry, is_new] =
      buffer_names_.try_emplace(id, "buffer" + std::to_string(buffer_names_.size()));
  if (is_new) {
    argument(dtype_name(schedule_.buffers[id].dtype), entry->second, {.buffer = id});
  }
  return "arguments." + entry->second;
}

std::string KernelWriter::faults() {
  if (!has_faults_) {
    argument("volatile int", "faults", {.kind = Address::Kind::Faults});
    has_faults_ = true;
  }
  return "arguments.faults";
}

std::string KernelWriter::failed() {
  if (!has_failed_) {
    argument("int32", "failed", {.kind = Address::Kind::Failed});
    has_failed_ = true;
  }
  return "arguments.failed";
}

Launch KernelWriter::finish(std::string_view name, std::string_view file, const Grid& grid) const {
  // Kernels can overlap on a multiprocessor only if they divide its memory alike, which matters to
  // those that are short.
  constexpr std::int64_t kMaxThreadsOfShortKernel = 1 << 18;
  const int index_bits = needs_wide_indices_ ? 64 : 32;
  std::ostringstream source;
  source << "#define OVERLAPS_LAUNCHES " << (gpu_.overlaps_launches() ? 1 : 0) << "\n"
         << "#include \"types.cuh\"\n"
         << "using index_t = int" << index_bits << ";\n"
         << "using count_t = uint" << index_bits << ";\n"
         << "#include \"elements.cuh\"\n"
         << "constexpr int kThreads = " << grid.threads << ";\n"
         << "struct Arguments {\n"
         << members_.str() << "};\n"
         << definitions_.str() << "#include \"" << file << "\"\n"
         << "extern \"C\" __global__ void __launch_bounds__(kThreads, " << grid.resident_blocks
         << ")\n";
  if (grid.cluster_blocks > 1) {
    source << "__cluster_dims__(" << grid.cluster_blocks << ", 1, 1)\n";
  }
  source << name << "(const Arguments arguments"
         << (maps_.empty() ? ") { run(arguments); }\n"
                           : ", const __grid_constant__ Maps maps) { run(arguments, maps); }\n");
  return {.name = std::string(name),
          .source = source.str(),
          .arguments = addresses_,
          .maps = maps_,
          .blocks = grid.blocks,
          .threads = grid.threads,
          .shared_bytes = grid.shared_bytes,
          .workspace_bytes = workspace_bytes_,
          .prefers_l1 = surely_less(kMaxThreadsOfShortKernel, grid.blocks * grid.threads)};
}

}  // namespace envoi::cuda
