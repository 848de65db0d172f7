#pragma once

#include <span>
#include <vector>

#include "envoi/generation.h"

namespace envoi::generation {

/// Prompt lookup: what followed the longest earlier run of tokens like the last ones. It guesses
/// more after a longer run, up to `most`.
std::vector<Token> guess_by_lookup(std::span<const Token> tokens, std::size_t most);

}  // namespace envoi::generation
