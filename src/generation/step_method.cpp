#include "generation/step_method.h"

#include <algorithm>
#include <limits>
#include <string_view>

#include "generation/affine.h"

namespace envoi::generation {
namespace {

using RoleKind = ir::OutputRole::Kind;

void require_form(bool holds) {
  if (!holds) {
    throw FormatError("the program was not exported as a language or speech model");
  }
}

void require_unchanged_inputs(const ir::Method& method) {
  require_form(std::ranges::all_of(method.output_roles, [&](const ir::OutputRole& role) {
    return role.kind != RoleKind::WriteInput || role.input >= method.input_names.size();
  }));
}

/// Checks the form of a step, and gives the size of its vocabulary.
std::int64_t vocabulary_of(const ir::Method& method) {
  const ir::Graph& graph = method.graph;
  require_form(method.input_names.size() >= 2 && !method.symbols.empty());
  const ir::Type ids{DType::Int64, {1, ir::Size::symbol(0)}};
  require_form(graph[kTokenInput].type == ids && graph[kPositionInput].type == ids);
  require_unchanged_inputs(method);

  require_form(std::ranges::count(method.output_roles, RoleKind::Result, &ir::OutputRole::kind) ==
               1);
  const ir::Type& logits = graph[graph.outputs()[first_result(method)]].type;
  require_form(logits.dtype == DType::Float32 && logits.rank() == 2 && is_literal(logits.shape) &&
               logits.shape[0] == 1 && logits.shape[1] != 0);
  return logits.shape[1].value();
}

const ir::Method* find_method(const ir::Program& program, std::string_view name) {
  const auto found = std::ranges::find(program.methods, name, &ir::Method::name);
  return found == program.methods.end() ? nullptr : &*found;
}

}  // namespace

std::size_t first_result(const ir::Method& method) {
  const std::vector<ir::OutputRole>& roles = method.output_roles;
  return std::ranges::find(roles, RoleKind::Result, &ir::OutputRole::kind) - roles.begin();
}

StepMethod::StepMethod(const ir::Program& owner)
    : program(owner),
      method(owner.methods.at(0)),
      logits_output(first_result(method)),
      vocabulary(vocabulary_of(method)) {
  cache_length = method.symbols[0].max;
  require_form(cache_length >= 1 && cache_length <= std::numeric_limits<std::int32_t>::max());
  if (method.input_names.size() == 3 && method.input_names[kEmbeddingInput] == "embeddings") {
    const ir::Type& type = method.graph[kEmbeddingInput].type;
    require_form(type.dtype == DType::Float32 && type.rank() == 3 && type.shape[0] == 1 &&
                 type.shape[1] == ir::Size::symbol(0) && type.shape[2].is_literal());
    embedding_width = type.shape[2].value();
  }

  const ir::Method* first_half = find_method(owner, "encode");
  const ir::Method* second_half = find_method(owner, "decode");
  if (further_inputs() > 0 && first_half != nullptr && second_half != nullptr) {
    encode = first_half;
    decode = second_half;
    require_form(encode->input_names.size() == further_inputs());
    require_unchanged_inputs(*encode);
    require_form(decode->input_names.size() == 2 && vocabulary_of(*decode) == vocabulary);
  }
}

}  // namespace envoi::generation
