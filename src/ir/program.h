#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace envoi::ir {

/// A size that is known at run time, with its declared bounds.
struct Symbol {
  std::string name;
  std::int64_t min = std::numeric_limits<std::int64_t>::min();
  std::int64_t max = std::numeric_limits<std::int64_t>::max();
};

/// A tensor that keeps its value between calls and is shared by a program's methods.
struct State {
  std::string name;
  WeightPtr initial;
  /// The programs of one loaded .pte have it in common, by its name.
  bool is_shared = false;
};

/// What becomes of one output of a method's graph.
struct OutputRole {
  enum class Kind : std::uint8_t {
    Result,      ///< Returned to the caller.
    WriteInput,  ///< Written back into the graph's input `input`: a state or a caller's tensor.
    Effect,      ///< Computed only for its Check nodes.
  };
  Kind kind = Kind::Result;
  std::uint32_t input = 0;
};
std::span<const std::string_view> names(OutputRole::Kind /*tag*/);

/// The graph's inputs are the caller's tensors, one for each name, and then the states.
struct Method {
  std::string name;
  Graph graph;
  std::vector<Symbol> symbols;
  std::vector<std::string> input_names;
  /// Positions in Program::states.
  std::vector<std::uint32_t> states;
  std::vector<OutputRole> output_roles;
  /// How the Python front end nests the inputs and results, as JSON. The core does not read it.
  std::string call_spec;
};

/// Bytes that travel with a program, such as a tokenizer. The core does not read them.
struct Attachment {
  std::string name;
  WeightPtr data;
};

struct Program {
  std::vector<State> states;
  std::vector<Method> methods;
  std::vector<Attachment> attachments = {};
  /// Of a program that was read: the weights that are kept outside it.
  std::vector<WeightPtr> external_weights = {};
};

/// Checks what adding nodes one by one cannot: signatures, states, and that every symbol has a
/// value before it is used. Throws GraphError.
void verify(const Program& program);

}  // namespace envoi::ir
