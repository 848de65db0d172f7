#pragma once

#include <span>
#include <string>

#include "ir/program.h"
#include "runtime/stage.h"

namespace envoi::runtime {

/// The values of a method's symbols during one call. Its errors are InputErrors.
class Scope {
 public:
  explicit Scope(std::span<const ir::Symbol> symbols)
      : symbols_(symbols), bindings_(symbols.size()) {}

  [[nodiscard]] Symbols symbols() const { return {bindings_, symbols_}; }

  /// Gives the symbol a value, which must be within its declared bounds.
  void bind(ir::SymbolId symbol, std::int64_t value);

  /// Binds the symbols that the arrays' sizes give away, and checks every array against its type.
  void match(std::span<const ir::Type> types, std::span<const Array> arrays,
             std::span<const std::string> names);

 private:
  [[noreturn]] void reject(const std::string& name, const ir::Type& type, const Array& array) const;

  std::span<const ir::Symbol> symbols_;
  ir::Bindings bindings_;
};

}  // namespace envoi::runtime
