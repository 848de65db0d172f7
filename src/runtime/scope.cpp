#include "runtime/scope.h"

namespace envoi::runtime {
namespace {

std::string describe_bounds(const ir::Symbol& symbol) {
  if (symbol.max == ir::Symbol{}.max) {
    return ir::text("at least ", symbol.min);
  }
  if (symbol.min == ir::Symbol{}.min) {
    return ir::text("at most ", symbol.max);
  }
  return ir::text("from ", symbol.min, " to ", symbol.max);
}

}  // namespace

void Scope::bind(ir::SymbolId symbol, std::int64_t value) {
  const ir::Symbol& declared = symbols_[symbol];
  if (value < declared.min || value > declared.max) {
    throw InputError(ir::text("the dynamic size ", declared.name, " must be ",
                              describe_bounds(declared), ", got ", value));
  }
  bindings_[symbol] = value;
}

void Scope::match(std::span<const ir::Type> types, std::span<const Array> arrays,
                  std::span<const std::string> names) {
  for (std::size_t position = 0; position < types.size(); ++position) {
    const ir::Type& type = types[position];
    const ir::Dims& dims = arrays[position].layout.dims;
    if (arrays[position].dtype != type.dtype || dims.size() != type.rank()) {
      reject(names[position], type, arrays[position]);
    }
    for (std::size_t axis = 0; axis < dims.size(); ++axis) {
      const std::optional<ir::SymbolId> symbol = solvable_symbol(type.shape[axis]);
      if (!symbol || bindings_[*symbol]) {
        continue;
      }
      try {
        bind(*symbol, solve(type.shape[axis], dims[axis]));
      } catch (const InputError& error) {
        throw InputError(ir::text(names[position], " has the shape ", ir::to_shape(dims),
                                  ", but on axis ", axis, " ", error.what()));
      }
    }
  }
  for (std::size_t position = 0; position < types.size(); ++position) {
    const ir::Dims& dims = arrays[position].layout.dims;
    for (std::size_t axis = 0; axis < dims.size(); ++axis) {
      if (types[position].shape[axis].evaluate(bindings_) != dims[axis]) {
        reject(names[position], types[position], arrays[position]);
      }
    }
  }
}

void Scope::reject(const std::string& name, const ir::Type& type, const Array& array) const {
  std::string message = ir::text(name, ": expected ", type, ", got ",
                                 ir::Type{array.dtype, ir::to_shape(array.layout.dims)});
  std::vector<ir::SymbolId> used;
  for (const ir::Size& size : type.shape) {
    size.collect_symbols(used);
  }
  for (const ir::SymbolId symbol : used) {
    message += ir::text("; ", ir::Size::symbol(symbol), " is a dynamic size");
    if (const std::optional<std::int64_t> value = bindings_[symbol]) {
      message += ir::text(", ", *value, " in this call");
    }
  }
  throw InputError(message);
}

}  // namespace envoi::runtime
