#include "passes/size_range.h"

#include <algorithm>
#include <cstdlib>
#include <limits>

#include "ir/division.h"
#include "ir/value.h"

namespace envoi::passes {
namespace {

using ir::Size;
using ir::SymbolId;

constexpr std::int64_t kLowest = std::numeric_limits<std::int64_t>::min();
constexpr std::int64_t kHighest = std::numeric_limits<std::int64_t>::max();

ir::Bindings flatten(const CallSizes& call) {
  ir::Bindings numbers = call.bindings;
  for (const Layout& input : call.inputs) {
    const ir::Dims strides = input.is_dense() ? ir::row_major_strides(input.dims) : input.strides;
    numbers.insert(numbers.end(), input.dims.begin(), input.dims.end());
    numbers.insert(numbers.end(), strides.begin(), strides.end());
  }
  return numbers;
}

std::vector<SymbolId> symbols_of(const Size& size) {
  std::vector<SymbolId> symbols;
  size.collect_symbols(symbols);
  return symbols;
}

std::optional<std::int64_t> try_evaluating(const Size& size, const ir::Bindings& bindings) {
  try {
    return size.evaluate(bindings);
  } catch (const ir::GraphError&) {
    return std::nullopt;
  }
}

bool is_odd(std::int64_t size) {
  return size > 1 && size % SizeRange::kVectorElements != 0;
}

}  // namespace

SizeRange::SizeRange(const ir::Graph& graph, const CallSizes& example,
                     std::span<const ir::Symbol> declared, Fit fit)
    : fit_(fit), example_(flatten(example)) {
  for (SymbolId id = 0; id < example.bindings.size(); ++id) {
    const ir::Symbol symbol = id < declared.size() ? declared[id] : ir::Symbol{};
    const bool is_negative = example.bindings[id].value_or(0) < 0;
    add_number(is_negative ? symbol.min : std::max<std::int64_t>(symbol.min, 0),
               is_negative ? std::min<std::int64_t>(symbol.max, -1) : symbol.max);
  }
  for (const Layout& layout : example.inputs) {
    const Input input{static_cast<SymbolId>(numbers_.size()), layout.dims.size(),
                      layout.is_dense()};
    define_sizes(input, graph[inputs_.size()].type.shape);
    define_strides(input);
    inputs_.push_back(input);
  }
}

void SizeRange::add_number(std::int64_t low, std::int64_t high) {
  const auto id = static_cast<SymbolId>(numbers_.size());
  numbers_.push_back({example_[id] ? Size::bounded_symbol(id, low, high) : 0, low, high});
}

void SizeRange::define_sizes(const Input& input, const ir::Shape& declared) {
  for (std::size_t axis = 0; axis < input.rank; ++axis) {
    add_number(0, kHighest);
    // An input of a higher rank still ends in the two parts of its complex numbers.
    const bool is_last = axis + 1 == input.rank && !declared.empty();
    const bool is_declared =
        declared.size() == input.rank || (is_last && declared.back().is_literal());
    if (!is_declared) {
      continue;
    }
    const Size& size = is_last ? declared.back() : declared[axis];
    if (try_evaluating(size, example_) == example_[input.first + axis]) {
      numbers_.back().definition = substitute(
          size, [&](const Size& symbol) { return numbers_[symbol.symbol_id()].definition; });
    }
  }
}

/// A stride that steps over all the axes inside it keeps doing so, as in a channels-last picture.
void SizeRange::define_strides(const Input& input) {
  const auto stride_of = [&](std::size_t axis) { return input.first + input.rank + axis; };
  for (std::size_t axis = 0; axis < input.rank; ++axis) {
    const bool is_negative = example(stride_of(axis)) < 0;
    add_number(is_negative ? kLowest : 0, is_negative ? -1 : kHighest);
  }
  ir::Dims inner_first = ir::identity_axes(input.rank);
  std::ranges::reverse(inner_first);
  if (!input.is_dense) {
    std::ranges::stable_sort(inner_first, {},
                             [&](auto axis) { return std::abs(example(stride_of(axis))); });
  }
  Size extent = 1;
  for (const std::int64_t axis : inner_first) {
    const std::int64_t stride = example(stride_of(axis));
    const std::int64_t sign = stride < 0 ? -1 : 1;
    Size& definition = numbers_[stride_of(axis)].definition;
    if (extent.evaluate(example_) == stride * sign) {
      definition = extent * sign;
    } else if (stride * sign <= 1) {
      definition = stride;
    }
    if (definition != 0) {
      extent = definition * sign * numbers_[input.first + axis].definition;
    }
  }
}

std::int64_t SizeRange::example(SymbolId symbol) const {
  return example_[symbol].value_or(0);
}

bool SizeRange::is_free(SymbolId symbol) const {
  const Size& definition = numbers_[symbol].definition;
  return definition.kind() == Size::Kind::Symbol && definition.symbol_id() == symbol;
}

bool SizeRange::is_one_call() const {
  return std::ranges::all_of(numbers_, &Size::is_literal, &Number::definition);
}

void SizeRange::replace(SymbolId symbol, const Size& replacement) {
  for (Number& number : numbers_) {
    number.definition = substitute(number.definition, [&](const Size& old) {
      return old.symbol_id() == symbol ? replacement : old;
    });
  }
}

void SizeRange::fix(std::span<const SymbolId> symbols) {
  for (const SymbolId symbol : symbols) {
    replace(symbol, example(symbol));
  }
}

/// Sizes that must be equal become one expression, so that index arithmetic sees it.
bool SizeRange::solve_an_equation() {
  for (const Size& difference : conditions_.zero()) {
    for (const SymbolId symbol : symbols_of(difference)) {
      if (!is_free(symbol)) {
        continue;
      }
      const auto [scale, rest] = divide_terms(difference, numbers_[symbol].definition);
      const std::optional<Size> solution = exact_quotient(0 - rest, scale == 0 ? 1 : scale);
      if (scale.is_literal() && solution && std::ranges::count(symbols_of(rest), symbol) == 0) {
        replace(symbol, *solution);
        return true;
      }
    }
  }
  return false;
}

/// That no axis is empty mostly comes down to a bound on one symbol, from which proofs can start.
bool SizeRange::raise_lower_bounds() {
  bool has_raised = false;
  for (const Size& margin : conditions_.nonnegative()) {
    const std::vector<SymbolId> symbols = symbols_of(margin);
    if (symbols.size() != 1 || !is_free(symbols[0]) || numbers_[symbols[0]].low < 0) {
      continue;
    }
    const SymbolId symbol = symbols[0];
    Number& number = numbers_[symbol];
    ir::Bindings trial = example_;
    const auto holds_at = [&](std::int64_t value) {
      trial[symbol] = value;
      return try_evaluating(margin, trial).value_or(-1) >= 0;
    };
    if (holds_at(number.low)) {
      continue;
    }
    std::int64_t fails = number.low;
    for (number.low = example(symbol); number.low - fails > 1;) {
      const std::int64_t middle = fails + (number.low - fails) / 2;
      (holds_at(middle) ? number.low : fails) = middle;
    }
    replace(symbol, Size::bounded_symbol(symbol, number.low, number.high));
    has_raised = true;
  }
  return has_raised;
}

bool SizeRange::fit_closely() {
  bool has_narrowed = false;
  odd_symbols_.clear();
  for (SymbolId symbol = 0; symbol < numbers_.size(); ++symbol) {
    Number& number = numbers_[symbol];
    const std::int64_t value = example(symbol);
    if (!is_free(symbol) || value < 1) {
      continue;
    }
    if (is_odd(value)) {
      odd_symbols_.push_back(symbol);
      continue;
    }
    number.low = std::max(number.low, std::min(value, kVectorElements));
    const Size bounded = Size::bounded_symbol(symbol, number.low, number.high);
    replace(symbol, value == 1 ? 1 : floor_divide(bounded, kVectorElements) * kVectorElements);
    has_narrowed = true;
  }
  return has_narrowed;
}

std::vector<SymbolicLayout> SizeRange::layouts() const {
  std::vector<SymbolicLayout> layouts;
  for (const Input& input : inputs_) {
    SymbolicLayout& layout = layouts.emplace_back();
    for (std::size_t axis = 0; axis < input.rank; ++axis) {
      layout.dims.push_back(numbers_[input.first + axis].definition);
      if (const SymbolId stride = input.first + input.rank + axis; !input.is_dense) {
        layout.runs_backward.push_back(example(stride) < 0);
        layout.strides.push_back(numbers_[stride].definition * (example(stride) < 0 ? -1 : 1));
      }
    }
  }
  return layouts;
}

ir::Graph SizeRange::specialize(const ir::Graph& graph) {
  while (true) {
    conditions_ = ir::Conditions(example_);
    std::vector<Size> symbols(numbers_.size());
    std::ranges::transform(numbers_, symbols.begin(), &Number::definition);
    try {
      ir::Graph result = passes::specialize(graph, symbols, layouts(), conditions_);
      if (!solve_an_equation() && !raise_lower_bounds() && !(fit_ == Fit::Close && fit_closely())) {
        return result;
      }
    } catch (const ir::NotLiteral& error) {
      if (error.symbols.empty()) {
        throw;
      }
      fix(error.symbols);
    }
  }
}

std::optional<ir::Bindings> SizeRange::match(const CallSizes& call) const {
  const auto has_rank = [](const Input& input, const Layout& layout) {
    return input.rank == layout.dims.size();
  };
  ir::Bindings values = flatten(call);
  if (values.size() != numbers_.size() || !std::ranges::equal(inputs_, call.inputs, has_rank)) {
    return std::nullopt;
  }
  // Along an axis of size 1, any stride will do.
  std::vector<bool> is_ignored(values.size());
  for (const Input& input : inputs_) {
    for (std::size_t size = input.first; size < input.first + input.rank; ++size) {
      if (const std::size_t stride = size + input.rank; values[size] == 1) {
        is_ignored[stride] = true;
        values[stride] = example_[stride];
      }
    }
  }
  for (SymbolId id = 0; id < numbers_.size(); ++id) {
    const Number& number = numbers_[id];
    if (!example_[id] || is_ignored[id]) {
      continue;
    }
    const std::optional<std::int64_t> value = values[id];
    if (!value || *value < number.low || *value > number.high ||
        try_evaluating(number.definition, values) != value) {
      return std::nullopt;
    }
  }
  const auto is_still_odd = [&](SymbolId symbol) { return is_odd(values[symbol].value_or(0)); };
  const bool fits = std::ranges::all_of(odd_symbols_, is_still_odd) && conditions_.hold(values);
  return fits ? std::optional(std::move(values)) : std::nullopt;
}

}  // namespace envoi::passes
