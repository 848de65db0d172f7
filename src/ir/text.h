#pragma once

#include <sstream>
#include <string>

#include "envoi/error.h"

namespace envoi::ir {

/// The parts, streamed one after another.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

/// A graph that breaks a rule of the IR. Whoever knows the cause (a file, a caller's shapes) turns
/// it into a public error.
class [[gnu::visibility("default")]] GraphError : public Error {
 public:
  using Error::Error;
};

template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) {
    throw GraphError(text(message...));
  }
}

}  // namespace envoi::ir
