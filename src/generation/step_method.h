#pragma once

#include <cstdint>

#include "ir/program.h"

namespace envoi::generation {

/// The position of a method's first result among the outputs of its graph.
std::size_t first_result(const ir::Method& method);

/// A method from (tokens [1, L], positions [1, L], any further inputs) to the last token's logits.
struct StepMethod {
  /// Throws FormatError for a method of another form.
  explicit StepMethod(const ir::Program& owner);

  const ir::Program& program;
  const ir::Method& method;
  /// The halves of `method`, if the program has them: one takes the further inputs into the state,
  /// and the other takes only the tokens and positions. Otherwise they are null.
  const ir::Method* encode = nullptr;
  const ir::Method* decode = nullptr;
  /// The position of the logits among the graph's outputs.
  std::size_t logits_output = 0;
  /// The most positions, which is the bound of L.
  std::int64_t cache_length = 0;
  std::int64_t vocabulary = 0;
  /// If not 0, the third and last input is each token's Embeddings, float32 [1, L, this].
  std::int64_t embedding_width = 0;

  [[nodiscard]] std::size_t further_inputs() const {
    return embedding_width > 0 ? 0 : method.input_names.size() - 2;
  }
};

}  // namespace envoi::generation
