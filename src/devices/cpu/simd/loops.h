#pragma once

#include <type_traits>
#include <utility>

#include "devices/cpu/simd/simd.h"

HWY_BEFORE_NAMESPACE();
/// Makes a Map of a function on single values. The compiler vectorizes the fixed-size inner loop.
namespace envoi::cpu::ENVOI_ISA {

template <class Function, class Out, class... In>
HWY_INLINE void map_block(Out* HWY_RESTRICT out, const In* HWY_RESTRICT... in) {
  for (std::int64_t i = 0; i < kBlock; ++i) {
    out[i] = Function{}(in[i]...);
  }
}

template <class Function, class... In>
struct Loop {
  // A bool is a byte, since the lanes past the end may hold any bits.
  using Result = std::invoke_result_t<Function, In...>;
  using Out = std::conditional_t<std::is_same_v<Result, bool>, std::uint8_t, Result>;

  template <std::size_t... kPositions>
  static HWY_INLINE void run_on(Out* out, const Operand* operands, std::int64_t count,
                                std::index_sequence<kPositions...> /*positions*/) {
    const Operand in[] = {operands[kPositions]...};
    for (std::int64_t i = 0; i < count; i += kBlock) {
      map_block<Function, Out, In...>(out + i, block<In>(in[kPositions], i)...);
    }
  }

  static void run(void* out, const Operand* operands, std::int64_t count) {
    run_on(static_cast<Out*>(out), operands, count, std::index_sequence_for<In...>());
  }
};

template <class... In, class Function>
Map loop(Function /*function*/) {
  return &Loop<Function, In...>::run;
}

}  // namespace envoi::cpu::ENVOI_ISA
HWY_AFTER_NAMESPACE();
