#include "fusion/schedule.h"
#include "ir/enums.h"

namespace envoi::fusion {
namespace {

using Kind = Instruction::Kind;

/// The kernel's arithmetic, as a list of names.
template <class Number>
std::string operations(const BasicKernel<Number>& kernel) {
  constexpr int kMaxListed = 12;
  std::string list;
  int count = 0;
  for (const BasicInstruction<Number>& instruction : kernel.code) {
    if (instruction.kind == Kind::Apply && ++count <= kMaxListed) {
      list += ir::text(count == 1 ? "" : " ", ir::name_of(instruction.op));
    }
  }
  return count > kMaxListed ? ir::text(list, " and ", count - kMaxListed, " more") : list;
}

}  // namespace

template <class Number>
std::string summary(const BasicStep<Number>& step) {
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

template std::string summary(const Step&);
template std::string summary(const bound::Step&);

}  // namespace envoi::fusion
