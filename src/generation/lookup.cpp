#include "generation/lookup.h"

#include <algorithm>

namespace envoi::generation {

std::vector<Token> guess_by_lookup(std::span<const Token> tokens, std::size_t most) {
  // A single token says little of what follows, and a longer run than this says no more.
  constexpr std::size_t kShortestRun = 2;
  constexpr std::size_t kLongestRun = 8;
  constexpr std::size_t kGuessesForEachMatch = 2;
  const std::size_t size = tokens.size();
  std::size_t best_run = 0;
  std::size_t best_end = 0;
  for (std::size_t end = size - 1; end > 0 && best_run < kLongestRun; --end) {
    std::size_t run = 0;
    while (run < std::min(end, kLongestRun) && tokens[end - 1 - run] == tokens[size - 1 - run]) {
      ++run;
    }
    if (run > best_run) {
      best_run = run;
      best_end = end;
    }
  }
  std::vector<Token> guesses;
  const std::size_t count = best_run < kShortestRun ? 0 : best_run * kGuessesForEachMatch;
  while (guesses.size() < std::min(count, most)) {
    // Text that repeats itself goes on from the guesses.
    guesses.push_back(tokens[best_end + guesses.size() % (size - best_end)]);
  }
  return guesses;
}

}  // namespace envoi::generation
