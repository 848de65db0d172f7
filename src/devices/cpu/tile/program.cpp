#include "devices/cpu/tile/program.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "devices/cpu/dtypes.h"
#include "devices/cpu/integer/body.h"
#include "devices/cpu/integer/kernels.h"
#include "devices/cpu/tile/regrid.h"
#include "ir/text.h"

namespace envoi::cpu {
namespace {

using bound::Instruction;
using Kind = Operation::Kind;

constexpr std::size_t kTileBytes = 4096;
/// A step that only moves data has one register at most, and too little work for a small tile.
constexpr std::size_t kMovedTileBytes = 16384;
constexpr std::int64_t kStreamedElements = 1 << 20;
constexpr std::size_t kUncachedBytes = 32 << 20;

Level join(Level first, Level second) {
  return static_cast<Level>(first | second);
}

bool is_transcendental(ir::ElementOp op) {
  using Op = ir::ElementOp;
  return (op >= Op::Sqrt && op <= Op::Erf) || (op >= Op::Sigmoid && op <= Op::GeluTanh) ||
         (op >= Op::Pow && op <= Op::Atan2);
}

/// Turns instructions into operations.
class Translator {
 public:
  Translator(TileProgram& program, const bound::Kernel& kernel, const Planner& planner)
      : program_(program), kernel_(kernel), planner_(planner) {}

  void translate() {
    program_.operations.reserve(kernel_.code.size() * 2);
    for (const Instruction& instruction : kernel_.code) {
      program_.values.push_back(translate(instruction));
    }
    int result = program_.values.back();
    if (!program_.store) {
      result = cast(result, kernel_.code.back().dtype, wide_type(kernel_.code.back().dtype));
    }
    program_.result = level_of(result) >= kByColumn ? result : spread(result);
  }

  /// The values that the Store's address reads.
  [[nodiscard]] const std::vector<int>& store_operands() const { return store_operands_; }

 private:
  int translate(const Instruction& instruction) {
    using Source = Instruction::Kind;
    switch (instruction.kind) {
      case Source::Anchor:
        return cast(add({Kind::Anchor, kVarying, dtype_size(wide_type(instruction.dtype))}),
                    wide_type(instruction.dtype), instruction.dtype);
      case Source::Literal:
        return add({.kind = Kind::Literal,
                    .element_bytes = dtype_size(instruction.dtype),
                    .bits = instruction.bits});
      case Source::Load:
        return cast(add_indexed(Kind::Load, instruction.storage, instruction), instruction.storage,
                    instruction.dtype);
      case Source::Position:
        return add_indexed(Kind::Position, DType::Int64, instruction);
      case Source::InRange:
        return add_indexed(Kind::InRange, DType::Bool, instruction);
      case Source::Apply:
        return add_apply(instruction);
      case Source::Cast:
        if (const auto codes = as_quantizing(kernel_, instruction);
            codes && codes->low == 0 && codes->high == UINT8_MAX) {
          return add_quantize(*codes);
        }
        return cast(to_storage(instruction), instruction.storage, instruction.dtype);
      case Source::Bitcast:
        if (!ir::is_half(instruction.storage)) {
          return operand(instruction, 0);
        }
        return instruction.dtype == DType::Float32
                   ? cast(operand(instruction, 0), instruction.storage, DType::Float32)
                   : to_storage(instruction);
      case Source::Check:
        add({.kind = Kind::Check,
             .level = level_of(operand(instruction, 1)),
             .operands = {operand(instruction, 1)},
             .message = instruction.message});
        return operand(instruction, 0);
      case Source::Store:
        break;
    }
    Operation access;
    set_address(access, instruction);
    store_operands_ = access.operands;
    program_.store = {std::move(access.address), instruction.storage, instruction.combine};
    TileProgram::Store& store = *program_.store;
    constexpr std::int64_t kShortestRow = 8;
    if (stride_along_rows(store.address) == 1 && kernel_.columns >= kShortestRow) {
      store.combine_row = planner_.kernels.combine_row(instruction.combine, instruction.storage);
    }
    const bool combines = instruction.combine != ir::Combine::Replace;
    if (!combines || store.combine_row != nullptr) {
      separate_row_lookups(store.address);
    }
    // Combining is done in the compute type.
    return combines ? cast(to_storage(instruction), instruction.storage,
                           ir::compute_type(instruction.storage))
                    : to_storage(instruction);
  }

  static std::optional<std::int64_t> stride_along_rows(const Address& address) {
    // Without lookups, what is computed is the same all along a row.
    bound::Index known = address.index;
    for (const bound::Term& term : address.index.terms()) {
      if (term.atom->kind == bound::Atom::Kind::Computed) {
        known = known + bound::Index(term.atom) * -term.factor;
      }
    }
    return address.lookups.empty() ? known.stride(fusion::kColumn) : std::nullopt;
  }

  void separate_row_lookups(Address& address) const {
    const std::optional<std::int64_t> stride = stride_along_rows(address);
    if (!stride) {
      return;
    }
    address.column_stride = *stride;
    const bound::Index whole = address.index;
    for (const bound::Term& term : whole.terms()) {
      const bound::Atom& atom = *term.atom;
      if (atom.kind == bound::Atom::Kind::Computed &&
          level_of(program_.values[atom.id]) == kByRow) {
        address.row_lookups.push_back({program_.values[atom.id], term.factor, atom.max});
        address.index = address.index + bound::Index(term.atom) * -term.factor;
      }
    }
  }

  [[nodiscard]] int operand(const Instruction& instruction, std::size_t position) const {
    return program_.values[instruction.operands[position]];
  }
  [[nodiscard]] Level level_of(int value) const { return program_.operations[value].level; }

  int add(Operation operation) {
    operation.copy = planner_.kernels.copy(operation.element_bytes);
    program_.operations.push_back(std::move(operation));
    program_.cycles_per_element += 0.25;
    return static_cast<int>(program_.operations.size()) - 1;
  }

  int spread(int value) {
    return add({.kind = Kind::Spread,
                .level = kVarying,
                .element_bytes = program_.operations[value].element_bytes,
                .operands = {value}});
  }

  int add_map(Map map, DType dtype, std::vector<int> operands) {
    Level level = kUniform;
    for (const int value : operands) {
      level = join(level, level_of(value));
    }
    if (level == kVarying) {
      for (int& value : operands) {
        value = level_of(value) == kByRow ? spread(value) : value;
      }
    }
    return add({Kind::Apply, level, dtype_size(dtype), std::move(operands), map});
  }

  int add_apply(const Instruction& instruction) {
    const DType dtype = kernel_.code[instruction.operands.back()].dtype;
    const Map map = planner_.kernels.map(instruction.op, dtype);
    if (map == nullptr) {
      throw UnsupportedError(
          ir::text("cpu: ", ir::info(instruction.op).name, " has no kernel for ", dtype));
    }
    std::vector<int> operands(instruction.operands.size());
    for (std::size_t i = 0; i < operands.size(); ++i) {
      operands[i] = operand(instruction, i);
    }
    program_.cycles_per_element += is_transcendental(instruction.op) ? 2 : 0;
    return add_map(map, instruction.dtype, std::move(operands));
  }

  /// One loop in the place of five, which are then unused.
  int add_quantize(const Quantizing& codes) {
    const std::vector<int>& values = program_.values;
    return add_map(select_integer_kernels(planner_.kernels).quantize, DType::UInt8,
                   {values[codes.x], values[codes.inverse], values[codes.zero]});
  }

  int to_storage(const Instruction& instruction) {
    const DType from = kernel_.code[instruction.operands[0]].dtype;
    const DType wide = ir::compute_type(instruction.storage);
    return cast(cast(operand(instruction, 0), from, wide), wide, instruction.storage);
  }

  int cast(int value, DType from, DType to) {
    if (from == to) {
      return value;
    }
    // A half that is only moved keeps its bits.
    const Operation& source = program_.operations[value];
    if (ir::is_half(to) && source.map == planner_.kernels.cast(to, from)) {
      return source.operands[0];
    }
    return add_map(planner_.kernels.cast(from, to), to, {value});
  }

  int add_indexed(Kind kind, DType dtype, const Instruction& instruction) {
    Operation operation{.kind = kind, .element_bytes = dtype_size(dtype)};
    operation.extent = kind == Kind::Load ? planner_.schedule.buffers[instruction.buffer].count
                                          : instruction.extent;
    set_address(operation, instruction);
    if (kind == Kind::Load) {
      separate_row_lookups(operation.address);
    }
    return add(std::move(operation));
  }

  void set_address(Operation& operation, const Instruction& instruction) {
    note_dependencies(operation, instruction.index);
    Address& address = operation.address;
    address.buffer = instruction.buffer;
    address.index = instruction.index;
    if (instruction.kind == Instruction::Kind::InRange) {
      return;
    }
    for (const bound::Term& term : instruction.index.terms()) {
      const bound::Atom& atom = *term.atom;
      if (atom.kind == bound::Atom::Kind::Computed &&
          level_of(program_.values[atom.id]) >= kByColumn) {
        address.lookups.push_back({program_.values[atom.id], term.factor, atom.max});
        address.index = address.index + bound::Index(term.atom) * -term.factor;
        program_.cycles_per_element += 2;
      }
    }
  }

  void note_dependencies(Operation& operation, const bound::Index& index) const {
    for (const bound::Term& term : index.terms()) {
      const bound::Atom& atom = *term.atom;
      if (atom.kind == bound::Atom::Kind::Variable) {
        const bool only_axis = kernel_.rows == 1 || kernel_.columns == 1;
        const Level axis = atom.id == fusion::kRow ? kByRow : kByColumn;
        operation.level = join(operation.level, only_axis ? kVarying : axis);
      } else if (atom.kind == bound::Atom::Kind::Computed) {
        operation.operands.push_back(program_.values[atom.id]);
        operation.level = join(operation.level, level_of(operation.operands.back()));
      } else {
        note_dependencies(operation, atom.operand);
      }
    }
  }

  TileProgram& program_;
  const bound::Kernel& kernel_;
  const Planner& planner_;
  std::vector<int> store_operands_;
};

/// For a value that must outlast its section.
constexpr int kKept = -2;
constexpr int kUnused = -1;

/// The operation after which each value's register is free.
std::vector<int> find_last_uses(const TileProgram& program, const std::vector<int>& roots) {
  const std::vector<Operation>& operations = program.operations;
  std::vector<int> last_uses(operations.size(), kUnused);
  for (const int root : roots) {
    last_uses[root] = kKept;
  }
  for (int id = static_cast<int>(operations.size()) - 1; id >= 0; --id) {
    if (operations[id].kind == Kind::Check) {
      last_uses[id] = id;
    }
    if (last_uses[id] == kUnused) {
      continue;
    }
    for (const int value : operations[id].operands) {
      if (operations[value].level != operations[id].level) {
        last_uses[value] = kKept;
      } else if (last_uses[value] == kUnused) {
        last_uses[value] = id;
      }
    }
  }
  return last_uses;
}

/// At least a half type's, so that no tile has too many addresses for the cache.
std::size_t widest_element(const TileProgram& program, Level level) {
  std::size_t widest = sizeof(std::uint16_t);
  for (const int id : program.sections[level]) {
    widest = std::max(widest, program.operations[id].element_bytes);
  }
  return widest;
}

bool only_moves(const TileProgram& program) {
  const auto is_move = [&](int id) {
    const Operation& operation = program.operations[id];
    return operation.kind == Kind::Spread ||
           (operation.kind == Kind::Load && operation.address.lookups.empty());
  };
  return program.store && program.store->address.lookups.empty() && !program.transposes &&
         std::ranges::all_of(program.sections[kVarying], is_move);
}

std::int64_t capacity_of(const TileProgram& program) {
  const std::size_t widest =
      std::max(widest_element(program, kByColumn), widest_element(program, kVarying));
  return static_cast<std::int64_t>(only_moves(program)
                                       ? kMovedTileBytes / widest
                                       : kTileBytes / std::max(widest, sizeof(float)));
}

void assign_registers(TileProgram& program, Level level, std::vector<int>& last_uses,
                      Layout& scratch) {
  // The odd line keeps registers out of each other's cache sets.
  const std::size_t bytes =
      level == kUniform ? kBlock * sizeof(double)
                        : program.capacity * widest_element(program, level) + 5 * kAlignment;
  std::vector<std::size_t> free;
  for (const int id : program.sections[level]) {
    Operation& operation = program.operations[id];
    if (free.empty()) {
      free.push_back(scratch.reserve(bytes));
    }
    operation.offset = free.back();
    free.pop_back();
    for (const int value : operation.operands) {
      if (last_uses[value] == id) {
        free.push_back(program.operations[value].offset);
        last_uses[value] = kKept;
      }
    }
  }
}

/// The divisions that evaluating `index` takes.
int count_divisions(const bound::Index& index) {
  int count = 0;
  for (const bound::Term& term : index.terms()) {
    count += (term.atom->divisor > 1 ? 1 : 0) + (term.atom->modulus > 0 ? 1 : 0) +
             count_divisions(term.atom->operand);
  }
  return count;
}

void tabulate_rows(Address& address, const bound::Kernel& kernel) {
  const std::optional<std::int64_t> stride = address.index.stride(fusion::kColumn);
  const bool table_is_small = kernel.rows <= 65536 && kernel.columns >= 16;
  if (!stride || !table_is_small || count_divisions(address.index) < 4) {
    return;
  }
  address.column_stride = *stride;
  cover({.rows = kernel.rows}, [&](Box& piece) {
    const Linear at = linearize(address.index, ZeroComputations(), piece);
    for (std::int64_t row = 0; row < piece.rows; ++row) {
      address.row_starts.push_back(at.start + row * at.strides.row);
    }
  });
}

void tabulate_columns(Address& address, const bound::Kernel& kernel) {
  const bound::Index part = column_part(address.index);
  const bool table_is_small = kernel.rows > 1 && kernel.columns >= 16 && kernel.columns <= 4096;
  if (!table_is_small || !address.lookups.empty() ||
      mean_piece_size(part, kernel.rows, kernel.columns) >= kSmallPiece) {
    return;
  }
  address.index = address.index + part * -1;
  cover({.columns = kernel.columns}, [&](Box& piece) {
    const Linear at = linearize(part, ZeroComputations(), piece);
    for (std::int64_t column = 0; column < piece.columns; ++column) {
      address.column_offsets.push_back(at.start + column * at.strides.column);
    }
  });
}

bool walks_across_rows(const Address& address) {
  Box corner;
  const Strides strides = linearize(address.index, ZeroComputations(), corner).strides;
  return std::abs(strides.column) > 4 && std::abs(strides.row) == 1;
}

}  // namespace

Linear Address::linearize(const Computations& computations, Box& box) const {
  if (row_starts.empty()) {
    return cpu::linearize(index, computations, box);
  }
  const std::int64_t* starts = &row_starts[box.row];
  const std::int64_t stride = box.rows > 1 ? starts[1] - starts[0] : 0;
  std::int64_t rows = 1;
  while (rows < box.rows && starts[rows] - starts[rows - 1] == stride) {
    ++rows;
  }
  box.rows = rows;
  return {starts[0] + box.column * column_stride, {stride, column_stride}};
}

TileProgram::TileProgram(const bound::Kernel& kernel, Planner& planner)
    : kernels(&planner.kernels) {
  Translator translator(*this, kernel, planner);
  translator.translate();
  std::vector<int> roots = translator.store_operands();
  may_compute_in_target = roots.empty();
  roots.push_back(result);
  std::vector<int> last_uses = find_last_uses(*this, roots);

  if (store) {
    transposes = walks_across_rows(store->address);
    tabulate_rows(store->address, kernel);
  }
  for (int id = 0; id < std::ssize(operations); ++id) {
    Operation& operation = operations[id];
    if (last_uses[id] == kUnused) {
      continue;
    }
    sections[operation.level].push_back(id);
    if (operation.kind == Kind::Load) {
      planner.use(operation.address.buffer);
      tabulate_columns(operation.address, kernel);
      tabulate_rows(operation.address, kernel);
      transposes = transposes || walks_across_rows(operation.address);
      may_compute_in_target &= !store || store->address.buffer != operation.address.buffer;
    }
  }
  expect_elements(kernel.rows * kernel.columns);
  capacity = capacity_of(*this);

  for (const Level level : {kUniform, kByRow, kByColumn, kVarying}) {
    assign_registers(*this, level, last_uses, planner.each_thread);
  }
  operands_offset = planner.each_thread.reserve(operations.size() * sizeof(Operand));
  addresses_offset = planner.each_thread.reserve(capacity * sizeof(std::int64_t));
}

void TileProgram::expect_elements(std::int64_t count) {
  const auto is_apply = [&](int id) { return operations[id].kind == Kind::Apply; };
  const auto is_anchor = [](const Operation& operation) { return operation.kind == Kind::Anchor; };
  const bool streams =
      count >= kStreamedElements && !transposes && std::ranges::none_of(operations, is_anchor);
  prefetch_steps = streams ? std::ranges::count_if(sections[kVarying], is_apply) : 0;
  bypasses_cache = streams && count * operations[result].element_bytes >= kUncachedBytes;
}

Box TileProgram::tile_for(std::int64_t columns) const {
  const std::int64_t pieces = divide_up(columns, capacity);
  if (pieces > 1) {
    return {.rows = 1, .columns = round_up(divide_up(columns, pieces), kBlock)};
  }
  // A tile of whole blocks can be computed in its place in the target.
  const std::int64_t rows = capacity / columns;
  const std::int64_t multiple = kBlock / std::gcd(columns, kBlock);
  return {.rows = rows >= multiple ? rows - rows % multiple : rows, .columns = columns};
}

}  // namespace envoi::cpu
