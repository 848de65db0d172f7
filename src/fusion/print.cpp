#include <sstream>

#include "fusion/schedule.h"
#include "ir/enums.h"
#include "ir/print.h"

namespace envoi::fusion {
namespace {

using Kind = Instruction::Kind;

std::string describe(const Instruction& instruction) {
  switch (instruction.kind) {
    case Kind::Anchor:
      return "anchor";
    case Kind::Literal:
      return ir::to_string(ir::Literal{instruction.dtype, instruction.bits});
    case Kind::Load:
      return ir::text("load b", instruction.buffer, '[', instruction.index, ']');
    case Kind::Position:
      return ir::text("position ", instruction.index);
    case Kind::InRange:
      return ir::text("0 <= ", instruction.index, " < ", instruction.extent);
    case Kind::Apply:
      return ir::text(ir::name_of(instruction.op));
    case Kind::Cast:
      return ir::text("cast(", instruction.storage, ')');
    case Kind::Bitcast:
      return ir::text("bitcast(", instruction.storage, ')');
    case Kind::Check:
      return "check";
    case Kind::Store:
      break;
  }
  return ir::text(ir::name_of(instruction.combine), " b", instruction.buffer, '[',
                  instruction.index, ']');
}

/// The kernel's arithmetic, as a list of names.
std::string operations(const Kernel& kernel) {
  constexpr int kMaxListed = 12;
  std::string list;
  int count = 0;
  for (const Instruction& instruction : kernel.code) {
    if (instruction.kind == Kind::Apply && ++count <= kMaxListed) {
      list += ir::text(count == 1 ? "" : " ", ir::name_of(instruction.op));
    }
  }
  return count > kMaxListed ? ir::text(list, " and ", count - kMaxListed, " more") : list;
}

}  // namespace

std::string to_string(const Kernel& kernel) {
  std::ostringstream stream;
  stream << "  for " << kernel.rows << " x " << kernel.columns << '\n';
  for (std::size_t position = 0; position < kernel.code.size(); ++position) {
    const Instruction& instruction = kernel.code[position];
    stream << "    %" << position << ": " << instruction.dtype << " = " << describe(instruction);
    for (const int operand : instruction.operands) {
      stream << " %" << operand;
    }
    stream << '\n';
  }
  return stream.str();
}

std::string summary(const Step& step) {
  const std::string_view unanchored = step.scatters ? "scatter" : "map";
  std::string line = ir::text(step.anchor ? op_name(*step.anchor) : unanchored, ' ', step.result);
  if (const std::string before = step.prologue ? operations(*step.prologue) : ""; !before.empty()) {
    line += " of " + before;
  }
  if (const std::string after = operations(step.body); !after.empty()) {
    line += " + " + after;
  }
  return line;
}

std::string to_string(const Schedule& schedule) {
  std::ostringstream stream;
  for (const Step& step : schedule.steps) {
    stream << summary(step) << '\n';
    for (const View& view : step.operands) {
      stream << "  b" << view.buffer << " + " << view.offset << " as " << ir::to_shape(view.dims)
             << " with strides " << ir::to_shape(view.strides) << '\n';
    }
    if (const auto& prologue = step.prologue) {
      stream << to_string(*prologue);
    }
    stream << to_string(step.body);
  }
  return stream.str();
}

}  // namespace envoi::fusion
