#include "generation/step_method.h"

#include <algorithm>
#include <limits>

#include "generation/affine.h"

namespace envoi::generation {
namespace {

using RoleKind = ir::OutputRole::Kind;

void require_form(bool holds) {
  if (!holds) {
    throw FormatError("the program was not exported as a language or speech model");
  }
}

}  // namespace

StepMethod::StepMethod(const ir::Program& owner) : program(owner), method(owner.methods.at(0)) {
  const ir::Graph& graph = method.graph;
  require_form(method.input_names.size() >= 2 && !method.symbols.empty());
  const ir::Type ids{DType::Int64, {1, ir::Size::symbol(0)}};
  require_form(graph[kTokenInput].type == ids && graph[kPositionInput].type == ids);
  cache_length = method.symbols[0].max;
  require_form(cache_length >= 1 && cache_length <= std::numeric_limits<std::int32_t>::max());

  const std::vector<ir::OutputRole>& roles = method.output_roles;
  require_form(std::ranges::count(roles, RoleKind::Result, &ir::OutputRole::kind) == 1);
  require_form(std::ranges::all_of(roles, [&](const ir::OutputRole& role) {
    return role.kind != RoleKind::WriteInput || role.input >= method.input_names.size();
  }));
  logits_output = std::ranges::find(roles, RoleKind::Result, &ir::OutputRole::kind) - roles.begin();
  const ir::Type& logits = graph[graph.outputs()[logits_output]].type;
  require_form(logits.dtype == DType::Float32 && logits.rank() == 2 && is_literal(logits.shape) &&
               logits.shape[0] == 1 && logits.shape[1] != 0);
  vocabulary = logits.shape[1].value();
}

}  // namespace envoi::generation
