#pragma once

#include <cstddef>

namespace envoi::fusion {

/// An input that a schedule may overwrite with an output.
struct Reuse {
  std::size_t input;
  std::size_t output;
};

}  // namespace envoi::fusion
