#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "ir/program.h"
#include "passes/specialize.h"

namespace envoi::passes {

/// The sizes of one call of a graph.
struct CallSizes {
  /// Only the symbols that the graph uses have values.
  ir::Bindings bindings;
  std::vector<Layout> inputs;
};

/// The calls that one plan serves. It starts as all that are like an example, and narrows as
/// planning finds what the plan must rely on.
///
/// Each number of a call is a symbol here: the bindings, and then each input's sizes and strides.
/// Most are defined by others, as the strides of a dense array are by its sizes.
class SizeRange {
 public:
  enum class Fit : std::uint8_t {
    /// As wide as can be, so that no later call has to wait for a plan.
    Wide,
    /// Tells apart 1, multiples of kVectorElements and other sizes. It is for graphs of few
    /// kernels,
    /// which compile quickly and have no other axis to vectorize.
    Close,
  };
  static constexpr std::int64_t kVectorElements = 8;

  /// `declared` has the bounds of the graph's symbols, or is empty.
  SizeRange(const ir::Graph& graph, const CallSizes& example, std::span<const ir::Symbol> declared,
            Fit fit);

  /// The graph for this range. No axis of it is empty unless its size is the literal 0. It may
  /// narrow the range, and it resets `conditions()`.
  ir::Graph specialize(const ir::Graph& graph);

  /// Leaves only the calls in which these symbols are as in the example.
  void fix(std::span<const ir::SymbolId> symbols);

  [[nodiscard]] bool is_one_call() const;

  /// A device adds what its plan relies on.
  [[nodiscard]] ir::Conditions& conditions() { return conditions_; }

  /// The values of that graph's symbols, if the call is in the range.
  [[nodiscard]] std::optional<ir::Bindings> match(const CallSizes& call) const;

 private:
  struct Number {
    /// Over the numbers that are free. A free one is its own symbol.
    ir::Size definition;
    std::int64_t low = 0;
    std::int64_t high = 0;
  };

  struct Input {
    /// Where its sizes start among the numbers. Its strides follow them.
    ir::SymbolId first;
    std::size_t rank;
    bool is_dense;
  };

  void add_number(std::int64_t low, std::int64_t high);
  void define_sizes(const Input& input, const ir::Shape& declared);
  void define_strides(const Input& input);
  void replace(ir::SymbolId symbol, const ir::Size& replacement);
  bool solve_an_equation();
  bool raise_lower_bounds();
  bool fit_closely();
  [[nodiscard]] std::int64_t example(ir::SymbolId symbol) const;
  [[nodiscard]] bool is_free(ir::SymbolId symbol) const;
  [[nodiscard]] std::vector<SymbolicLayout> layouts() const;

  Fit fit_;
  ir::Bindings example_;
  std::vector<Number> numbers_;
  std::vector<Input> inputs_;
  /// With Fit::Close, the symbols that are neither 1 nor a multiple of kVectorElements.
  std::vector<ir::SymbolId> odd_symbols_;
  ir::Conditions conditions_;
};

}  // namespace envoi::passes
