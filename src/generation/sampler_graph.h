#pragma once

#include <compare>
#include <cstdint>

#include "ir/graph.h"

/// The one sampler. Each row of logits has settings of its own, which are data.
namespace envoi::generation {

/// What any row of a step needs. A graph leaves out the rest.
struct SamplerFeatures {
  bool penalties = false;
  bool biases = false;
  bool masks = false;
  bool is_random = false;
  /// How many of the likeliest tokens top-k and top-p look at. 0 if no row has either.
  std::int64_t candidates = 0;
  bool logprobs = false;
  std::int64_t top_logprobs = 0;

  auto operator<=>(const SamplerFeatures&) const = default;

  /// A report's row holds the token, or kNoToken. With `logprobs`, the top tokens follow, and then
  /// the float32 bits of the log-probability of each token in the row.
  [[nodiscard]] std::int64_t report_width() const { return logprobs ? 2 + 2 * top_logprobs : 1; }
};

namespace sampler {

enum Symbol : std::uint8_t { kRows, kHistory, kBiases };

enum Real : std::uint8_t {
  kRepetitionPenalty,
  kPresencePenalty,
  kFrequencyPenalty,
  /// A greedy row has the temperature 1 and no noise. Any other has the noise 1.
  kTemperature,
  kNoise,
  /// Above 1 where it is off, so that rounding cuts nothing.
  kTopP,
  kLogMinP,
  kReals,
};

/// The keys select a row's random numbers. Where top-k is off, it is the size of the vocabulary.
enum Integer : std::uint8_t { kTopK, kFirstKey, kSecondKey, kIntegers };

/// The kinds of the history's tokens. Padding has the kind 0.
inline constexpr std::int32_t kInPrompt = 1;
inline constexpr std::int32_t kInReply = 2;

inline constexpr std::int64_t kMaskBits = 32;

}  // namespace sampler

/// Its inputs are:
///   float32 logits [kRows, vocabulary]
///   int64 memory for the report [kRows, report_width]
///   float32 [kRows, kReals] and uint32 [kRows, kIntegers]
///   with penalties, [kHistory] each: int64 tokens, their int32 rows, and their int32 kinds
///   with biases, [kBiases] each: int64 places among all the logits, and what to add in float32
///   with masks: uint32 bits [kRows, words], the lowest first
/// Its outputs are the int64 tokens [kRows], which are always in the vocabulary, and the report.
ir::Graph sampler_graph(const SamplerFeatures& features, std::int64_t vocabulary);

}  // namespace envoi::generation
