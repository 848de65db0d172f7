#include "devices/cuda/generate/element_code.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <tuple>

#include "ir/literal.h"
#include "ir/text.h"

namespace envoi::cuda {
namespace {

using fusion::Atom;
using fusion::Index;
using fusion::Instruction;
using ir::text;
using Kind = Instruction::Kind;

/// The loop variable that runs over the columns of a group. kColumn then counts groups.
constexpr int kLane = 2;
constexpr int kMaxWidth = 8;
/// A smaller offset more often belongs to the formula than to a slice.
constexpr std::int64_t kMinPassedOffset = 32;

Index split_columns(const Index& index, const ir::Size& columns, int width) {
  return fusion::substitute(index, [&](const fusion::AtomPtr& atom) {
    if (atom->kind != Atom::Kind::Variable || atom->id != fusion::kColumn) {
      return Index(atom);
    }
    return fusion::variable(fusion::kColumn, floor_divide(columns, width)) * width +
           fusion::variable(kLane, width);
  });
}

template <class Visitor>
void for_each_leaf(const Atom& atom, const Visitor& visit) {
  if (atom.kind == Atom::Kind::Variable || atom.kind == Atom::Kind::Computed) {
    visit(atom);
  }
  for (const fusion::Term& term : atom.operand.terms()) {
    for_each_leaf(*term.atom, visit);
  }
}

/// An index orders its terms by their sizes too, and would give each shape a source of its own.
std::vector<fusion::Term> in_structural_order(const Index& index) {
  std::vector<fusion::Term> terms = index.terms();
  std::ranges::stable_sort(terms, {}, [](const fusion::Term& term) {
    const Atom& atom = *term.atom;
    return std::tuple(atom.kind, atom.id, estimate(atom.divisor), std::abs(estimate(term.factor)));
  });
  return terms;
}

/// The instructions whose results an instruction needs, as operands or in its index.
std::vector<int> needs_of(const Instruction& instruction) {
  std::vector<int> needs = instruction.operands;
  for (const fusion::Term& term : instruction.index.terms()) {
    for_each_leaf(*term.atom, [&](const Atom& leaf) {
      if (leaf.kind == Atom::Kind::Computed) {
        needs.push_back(leaf.id);
      }
    });
  }
  return needs;
}

ir::Size magnitude_of(const ir::Size& size) {
  return maximum(size, 0 - size);
}

/// Where the lanes of a group lie in memory. Forward and Backward are whole aligned packs.
enum class Access : std::uint8_t { Same, Forward, Backward, Scattered };

enum class Phase : std::uint8_t { Prefetch, Fetch, Finish };

/// How each instruction of a kernel behaves across the lanes of a group.
class Lanes {
 public:
  Lanes(const fusion::Kernel& kernel, int width) : width_(width) {
    for (const Instruction& instruction : kernel.code) {
      indices_.push_back(split_columns(instruction.index, kernel.columns, width));
      const bool has_varying_operand =
          std::ranges::any_of(instruction.operands, [&](int operand) { return varies(operand); });
      varies_.push_back(instruction.kind == Kind::Anchor || has_varying_operand ||
                        access(varies_.size()) != Access::Same);
    }
  }

  [[nodiscard]] const Index& index(std::size_t id) const { return indices_[id]; }
  [[nodiscard]] bool varies(std::size_t id) const { return varies_[id]; }

  [[nodiscard]] Access access(std::size_t id) const {
    ir::Size stride = 0;
    bool aligned = true;
    for (const fusion::Term& term : indices_[id].terms()) {
      if (is_lane(*term.atom)) {
        stride = term.factor;
      } else if (depends_on_lane(*term.atom)) {
        return Access::Scattered;
      } else {
        aligned = aligned && is_multiple(term.factor, width_);
      }
    }
    if (stride == 0) {
      return Access::Same;
    }
    const ir::Size lowest = indices_[id].constant() - (stride == -1 ? width_ - 1 : 0);
    if ((stride != 1 && stride != -1) || !aligned || !is_multiple(lowest, width_)) {
      return Access::Scattered;
    }
    return stride == 1 ? Access::Forward : Access::Backward;
  }

 private:
  static bool is_lane(const Atom& atom) {
    return atom.kind == Atom::Kind::Variable && atom.id == kLane;
  }

  [[nodiscard]] bool depends_on_lane(const Atom& atom) const {
    bool depends = false;
    for_each_leaf(atom, [&](const Atom& leaf) {
      depends = depends || is_lane(leaf) || (leaf.kind == Atom::Kind::Computed && varies_[leaf.id]);
    });
    return depends;
  }

  int width_;
  std::vector<Index> indices_;
  std::vector<bool> varies_;
};

/// Whether an instruction is an activation whose result has a half type. No instruction says so,
/// but it must be if all that use it round it, or if the kernel stores a half type and converts
/// nothing on the way.
bool is_half_activation(const std::vector<Instruction>& code, int id) {
  if (code[id].op < ir::ElementOp::Sigmoid || code[id].op > ir::ElementOp::GeluTanh ||
      code[id].dtype != DType::Float32) {
    return false;
  }
  const auto changes_type = [](const Instruction& instruction) {
    return instruction.kind == Kind::Cast || instruction.dtype != DType::Float32;
  };
  const auto uses_unrounded = [&](const Instruction& user) {
    const bool rounds = user.kind == Kind::Cast && ir::is_half(user.storage);
    return !rounds && std::ranges::count(user.operands, id) > 0;
  };
  if (code.back().kind != Kind::Store) {
    return false;
  }
  return std::ranges::none_of(code, uses_unrounded) ||
         (ir::is_half(code.back().storage) && std::ranges::none_of(code, changes_type));
}

class CodeWriter {
 public:
  CodeWriter(KernelWriter& writer, const fusion::Kernel& kernel, int width)
      : writer_(writer),
        code_(kernel.code),
        rows_(kernel.rows),
        width_(width),
        lanes_(kernel, width) {
    writer.reach(kernel.rows * kernel.columns);
    assign_phases();
  }

  void write(std::string_view name) {
    for (std::size_t id = 0; id < code_.size(); ++id) {
      values_.push_back(write_instruction(id));
    }
    if (code_.back().kind != Kind::Store) {
      add(Phase::Finish, "values[lane] = ", values_.back(), ";");
    }
    constexpr std::string_view kParameters =
        "(const Arguments& arguments, index_t row, index_t group";
    writer_.line("struct ", name, " {\n", members_);
    writer_.line("  INLINE void prefetch", kParameters, ") {\n", lines(Phase::Prefetch), "  }");
    writer_.line("  INLINE void fetch", kParameters, ") {\n", lines(Phase::Fetch), "  }");
    writer_.line("  template <class Values>\n  INLINE void finish", kParameters,
                 ", Values& values) const {\n", before_lanes_, "    ", lane_loop(), " {\n",
                 lines(Phase::Finish), "    }\n", after_lanes_, "  }\n};");
  }

 private:
  /// Loads come as early as their indices allow. Arithmetic comes last, where it does not stall the
  /// next group's loads, unless an index needs it.
  void assign_phases() {
    std::vector<bool> feeds_index(code_.size());
    for (std::size_t id = code_.size(); id-- > 0;) {
      if (feeds_index[id] || code_[id].kind == Kind::Load) {
        for (const int need : needs_of(code_[id])) {
          feeds_index[need] = true;
        }
      }
    }
    for (std::size_t id = 0; id < code_.size(); ++id) {
      const Instruction& instruction = code_[id];
      Phase phase = feeds_index[id] && !lanes_.varies(id) ? Phase::Fetch : Phase::Finish;
      if (instruction.kind == Kind::Literal) {
        phase = Phase::Prefetch;
      } else if (instruction.kind == Kind::Load) {
        const auto kind = writer_.schedule().buffers[instruction.buffer].kind;
        phase = kind == fusion::Buffer::Kind::Constant ? Phase::Prefetch : Phase::Fetch;
      }
      for (const int need : needs_of(instruction)) {
        phase = std::max(phase, lanes_.varies(need) ? Phase::Finish : phases_[need]);
      }
      phases_.push_back(phase);
    }
  }

  std::string& lines(Phase phase) { return lines_.at(static_cast<std::size_t>(phase)); }

  template <class... Parts>
  void add(Phase phase, const Parts&... parts) {
    lines(phase) += text(phase == Phase::Finish ? "      " : "    ", parts..., "\n");
  }

  [[nodiscard]] std::string lane_loop() const {
    return text("UNROLL for (int lane = 0; lane < ", width_, "; ++lane)");
  }

  std::string atom_text(const Atom& atom, const std::string& lane) {
    switch (atom.kind) {
      case Atom::Kind::Variable:
        return atom.id == kLane ? text("index_t(", lane, ")")
                                : (atom.id == fusion::kRow ? "row" : "group");
      case Atom::Kind::Digit:
        return text("index_t(count_t", index_text(atom.operand, lane),
                    atom.divisor == 1 ? "" : " / " + writer_.divisor_text(atom.divisor),
                    atom.modulus == 0 ? "" : " % " + writer_.divisor_text(atom.modulus), ")");
      case Atom::Kind::Clamp:
        return text("op::clip<index_t>(", index_text(atom.operand, lane), ", ",
                    writer_.size_text(atom.min), ", ", writer_.size_text(atom.max), ")");
      case Atom::Kind::Computed:
        return text("index_t(op::clip<int64>(", values_[atom.id], ", 0, ",
                    writer_.size_text(atom.max), "))");
    }
    return {};
  }

  std::string index_text(const Index& index, const std::string& lane) {
    std::string sum = "(" + writer_.size_text(index.constant());
    ir::Size magnitude = magnitude_of(index.constant());
    for (const fusion::Term& term : in_structural_order(index)) {
      const Atom& atom = *term.atom;
      sum += text(" + ", atom_text(atom, lane),
                  term.factor == 1 ? "" : " * " + writer_.size_text(term.factor));
      const ir::Size farthest =
          surely_at_most(0, atom.min) ? atom.max : maximum(0 - atom.min, atom.max);
      magnitude = magnitude + magnitude_of(term.factor) * farthest;
    }
    writer_.reach(magnitude);
    return sum + ")";
  }

  std::string pointer(std::size_t id, const std::string& lane = "lane") {
    // Layers that take different parts of a buffer then have one source.
    Index index = lanes_.index(id);
    const bool is_constant =
        writer_.schedule().buffers[code_[id].buffer].kind == fusion::Buffer::Kind::Constant;
    const bool passes_pitch = writer_.passes_pitches() && !is_constant;
    const ir::Size offset = index.constant();
    std::string passed;
    if (offset.is_literal() && (offset.value() >= kMinPassedOffset || passes_pitch)) {
      writer_.reach(index.max());
      passed = writer_.passed(offset) + " + ";
      index = index + (0 - offset);
    }
    if (const ir::Size pitch = index.stride(fusion::kRow).value_or(0);
        passes_pitch && index.is_affine() && pitch != 0) {
      writer_.reach(index.max());
      passed += text("row * ", writer_.passed(pitch), " + ");
      index = index + fusion::variable(fusion::kRow, rows_) * (0 - pitch);
    }
    return text(writer_.buffer(code_[id].buffer), " + (", passed, index_text(index, lane), ")");
  }

  /// The lowest address of a Forward or Backward access.
  std::string pack_pointer(std::size_t id) {
    return pointer(id, lanes_.access(id) == Access::Backward ? text(width_ - 1) : "0");
  }

  [[nodiscard]] std::string place_in_pack(std::size_t id) const {
    return lanes_.access(id) == Access::Backward ? text("[", width_ - 1, " - lane]") : "[lane]";
  }

  std::string write_early_load(std::size_t id, const std::string& name) {
    const DType storage = code_[id].storage;
    switch (lanes_.access(id)) {
      case Access::Same:
        members_ += text("  Pack<", storage, ", 1> ", name, ";\n");
        add(phases_[id], name, " = load_pack<1>(", pointer(id), ");");
        return name + "[0]";
      case Access::Scattered:
        members_ += text("  Pack<", storage, ", 1> ", name, "[", width_, "];\n");
        add(phases_[id], lane_loop(), " ", name, "[lane] = load_pack<1>(", pointer(id), ");");
        return name + "[lane][0]";
      default:
        members_ += text("  Pack<", storage, ", ", width_, "> ", name, ";\n");
        add(phases_[id], name, " = load_pack<", width_, ">(", pack_pointer(id), ");");
        return name + place_in_pack(id);
    }
  }

  /// A call that fails must leave its inputs as they were.
  void skip_if_failed() {
    members_ += "  int32 failed;\n";
    add(Phase::Fetch, "failed = *", writer_.failed(), ";");
    before_lanes_ = "    if (failed != 0) return;\n";
  }

  void write_store(std::size_t id) {
    const Instruction& store = code_[id];
    const fusion::Schedule& schedule = writer_.schedule();
    if (schedule.buffers[store.buffer].kind == fusion::Buffer::Kind::Input &&
        !schedule.messages.empty()) {
      skip_if_failed();
    }
    const std::string& value = values_[store.operands[0]];
    const Access access = lanes_.access(id);
    const bool is_cropped = store.operands.size() > 1;
    const bool is_pack = (access == Access::Forward || access == Access::Backward) &&
                         !(is_cropped && lanes_.varies(store.operands[1]));
    const std::string_view guard = is_cropped ? "if (is_kept) " : "";
    if (is_cropped) {
      before_lanes_ += "    bool is_kept;\n";
      add(Phase::Finish, "is_kept = ", values_[store.operands[1]], ";");
    }
    const bool adds_words = store.combine == ir::Combine::Add && dtype_size(store.storage) >= 4;
    if (adds_words && ir::is_float(store.storage)) {
      add(Phase::Finish, "atomicAdd(", pointer(id), ", ", value, ");");
    } else if (adds_words) {
      // CUDA adds 64 bits only without a sign, which gives the same bits.
      const char* word = dtype_size(store.storage) == 4 ? "uint32" : "uint64";
      add(Phase::Finish, "atomicAdd(reinterpret_cast<", word, "*>(", pointer(id), "), ", word, "(",
          value, "));");
    } else if (store.combine != ir::Combine::Replace) {
      add(Phase::Finish, "update(", pointer(id), ", ", value, ", [](auto a, auto b) { return op::",
          names(store.combine)[static_cast<std::size_t>(store.combine)], "(a, b); });");
    } else if (is_pack) {
      write_packed_store(id, guard);
    } else {
      add(Phase::Finish, guard, "store(", pointer(id), ", ", value, ");");
    }
  }

  /// One instruction makes two FP8 codes, so those are made as they are stored.
  void write_packed_store(std::size_t id, std::string_view guard) {
    const Instruction& store = code_[id];
    const Instruction& source = code_[store.operands[0]];
    const bool encodes = source.kind == Kind::Apply && source.op == ir::ElementOp::ToE4M3;
    const DType held = encodes ? DType::Float32 : store.storage;
    before_lanes_ += text("    Value<", held, "> results[", width_, "];\n");
    add(Phase::Finish, "results", place_in_pack(id), " = ",
        values_[(encodes ? source : store).operands[0]], ";");
    after_lanes_ = text("    ", guard, encodes ? "store_e4m3(" : "store_pack(", pack_pointer(id),
                        ", results);\n");
  }

  std::string bitcast_text(const Instruction& instruction) {
    const DType source = code_[instruction.operands[0]].dtype;
    const auto stored = [&](DType dtype) {
      const bool is_half = ir::is_half(instruction.storage) && dtype == DType::Float32;
      return is_half ? instruction.storage : dtype;
    };
    return text("bitcast<", stored(instruction.dtype), ", ", stored(source), ">");
  }

  std::string expression(std::size_t id) {
    const Instruction& instruction = code_[id];
    std::string operands;
    for (const int operand : instruction.operands) {
      operands += text(operands.empty() ? "" : ", ", values_[operand]);
    }
    switch (instruction.kind) {
      case Kind::Anchor:
        return text("values[lane + ", instruction.index.constant() * width_, "]");
      case Kind::Load:
        return text("load(", pointer(id), ")");
      case Kind::Position:
        return index_text(lanes_.index(id), "lane");
      case Kind::InRange:
        writer_.reach(instruction.extent);
        return text("count_t", index_text(lanes_.index(id), "lane"), " < ", "count_t(",
                    writer_.size_text(instruction.extent), ")");
      case Kind::Cast:
        return text("cast<", instruction.storage, ">(", operands, ")");
      case Kind::Bitcast:
        return text(bitcast_text(instruction), "(", operands, ")");
      case Kind::Check:
        add(phases_[id], "if (!", values_[instruction.operands[1]], ") ", writer_.faults(), "[",
            instruction.message, "] = *", writer_.failed(), " = 1;");
        return values_[instruction.operands[0]];
      default:
        return text(is_half_activation(code_, static_cast<int>(id)) ? "half_op::" : "op::",
                    ir::info(instruction.op).name, "(", operands, ")");
    }
  }

  /// Gives an expression for the result.
  std::string write_instruction(std::size_t id) {
    const Instruction& instruction = code_[id];
    std::string name = text("v", id);
    if (instruction.kind == Kind::Literal) {
      return literal_text(instruction.dtype, instruction.bits);
    }
    if (instruction.kind == Kind::Store) {
      write_store(id);
    } else if (phases_[id] == Phase::Finish) {
      // Not const: NVRTC would take exponential time over a chain of const integers.
      add(Phase::Finish, instruction.dtype, " ", name, " = ", expression(id), ";");
    } else if (instruction.kind == Kind::Load) {
      return write_early_load(id, name);
    } else {
      members_ += text("  ", instruction.dtype, " ", name, ";\n");
      add(phases_[id], name, " = ", expression(id), ";");
    }
    return name;
  }

  KernelWriter& writer_;
  const std::vector<Instruction>& code_;
  ir::Size rows_;
  int width_;
  Lanes lanes_;
  std::vector<Phase> phases_;
  std::vector<std::string> values_;
  std::string members_;
  std::array<std::string, 3> lines_;
  std::string before_lanes_;
  std::string after_lanes_;
};

/// The offset of element `position` of the axes from `first` to `last` of a view.
Index offset_within(const fusion::View& view, std::size_t first, std::size_t last, Index position) {
  Index offset;
  for (std::size_t axis = last; axis-- > first;) {
    offset = offset + fusion::modulo(position, view.dims[axis]) * view.strides[axis];
    position = fusion::divide(position, view.dims[axis]);
  }
  return offset;
}

}  // namespace

int dividing_width(int width, const ir::Size& count) {
  while (!is_multiple(count, width)) {
    width /= 2;
  }
  return width;
}

int natural_width(const fusion::Kernel& kernel) {
  // The widest group in which the store, or else some load, is a whole pack. It need not be wider
  // than makes the smallest such pack 16 bytes.
  for (int width = dividing_width(kMaxWidth, kernel.columns); width > 1; width /= 2) {
    const Lanes lanes(kernel, width);
    std::size_t smallest = 16;
    for (std::size_t id = 0; id < kernel.code.size(); ++id) {
      const Instruction& instruction = kernel.code[id];
      const bool is_pack =
          lanes.access(id) == Access::Forward || lanes.access(id) == Access::Backward;
      if (instruction.kind == Kind::Store && !is_pack) {
        smallest = 16;
      } else if (is_pack && (instruction.kind == Kind::Load || instruction.kind == Kind::Store)) {
        smallest = std::min(smallest, dtype_size(instruction.storage));
      }
    }
    if (smallest * width <= 16) {
      return width;
    }
  }
  return 1;
}

void write_code(KernelWriter& writer, std::string_view name, const fusion::Kernel& kernel,
                int width) {
  CodeWriter(writer, kernel, width).write(name);
}

fusion::Kernel view_reader(const fusion::View& view, std::size_t row_axes) {
  const std::span dims(view.dims);
  fusion::Kernel kernel{.rows = ir::product(dims.first(row_axes)),
                        .columns = ir::product(dims.subspan(row_axes))};
  const Index row = fusion::variable(fusion::kRow, kernel.rows);
  const Index column = fusion::variable(fusion::kColumn, kernel.columns);
  kernel.code.push_back({.kind = Kind::Load,
                         .dtype = ir::compute_type(view.dtype),
                         .storage = view.dtype,
                         .buffer = view.buffer,
                         .index = view.offset + offset_within(view, 0, row_axes, row) +
                                  offset_within(view, row_axes, dims.size(), column)});
  return kernel;
}

fusion::Kernel without_store(fusion::Kernel body) {
  Instruction& last = body.code.back();
  last = {
      .kind = Kind::Cast, .dtype = last.dtype, .operands = last.operands, .storage = last.storage};
  return body;
}

fusion::Kernel constant_reader(DType dtype, double value) {
  const DType number = ir::compute_type(dtype);
  return {.code = {{.dtype = number, .bits = ir::make_literal(number, value).bits}}};
}

}  // namespace envoi::cuda
