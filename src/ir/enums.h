#pragma once

#include <algorithm>
#include <string_view>

#include "ir/text.h"

/// Conversions for the enums that have a `names` overload.
namespace envoi::ir {

template <class Enum>
std::string_view name_of(Enum value) {
  return names(value)[static_cast<std::size_t>(value)];
}

/// Throws GraphError for a name that the enum lacks.
template <class Enum>
Enum from_name(std::string_view name) {
  const auto known = names(Enum{});
  const auto found = std::find(known.begin(), known.end(), name);
  require(found != known.end(), "unknown name '", name, "' where one like '", known.front(),
          "' was expected");
  return static_cast<Enum>(found - known.begin());
}

}  // namespace envoi::ir
