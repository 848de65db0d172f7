#include "ir/program.h"

#include <algorithm>
#include <array>
#include <set>

namespace envoi::ir {
namespace {

bool has_value(const Size& size, const std::vector<bool>& known) {
  std::vector<SymbolId> symbols;
  size.collect_symbols(symbols);
  return std::ranges::all_of(symbols, [&](SymbolId id) { return id < known.size() && known[id]; });
}

/// `known` is a copy, since what a branch or loop binds does not hold outside it.
void verify_symbols(const Graph& graph, std::vector<bool> known) {
  const auto declare = [&](std::int64_t symbol) {
    require(symbol < std::ssize(known), "the symbol s", symbol, " is not declared");
    known[symbol] = true;
  };
  for (const Node& node : graph) {
    if (node.is<Input, Result>()) {
      for (const Size& size : node.type.shape) {
        if (const std::optional<SymbolId> symbol = solvable_symbol(size)) {
          declare(*symbol);
        }
      }
    }
    // An input's other sizes are checked on each call, when every input has been seen.
    Op op = node.op;
    for_each_size(op, [&](const Size& size) {
      require(node.is<Input>() || has_value(size, known), op_name(op),
              " uses a symbol that has no value yet");
    });
    if (const auto* read = node.as<ReadSize>()) {
      declare(read->symbol);
    } else if (const auto* branch = node.as<Branch>()) {
      verify_symbols(*branch->if_true, known);
      verify_symbols(*branch->if_false, known);
    } else if (const auto* loop = node.as<Loop>()) {
      verify_symbols(*loop->condition, known);
      verify_symbols(*loop->body, known);
    }
  }
}

void verify_method(const Program& program, const Method& method) {
  const Graph& graph = method.graph;
  require(graph.input_count() == method.input_names.size() + method.states.size(),
          "the inputs do not match their names and states");
  require(graph.outputs().size() == method.output_roles.size(),
          "the outputs do not match their roles");

  std::set<std::uint32_t> states;
  auto input = static_cast<ValueId>(method.input_names.size());
  for (const std::uint32_t state : method.states) {
    require(state < program.states.size(), "state ", state, " does not exist");
    require(states.insert(state).second, "state ", state, " is used twice");
    require(graph[input].type == program.states[state].initial->type, "the state ",
            program.states[state].name, " is not a ", graph[input].type);
    ++input;
  }

  std::set<std::uint32_t> written;
  for (std::size_t output = 0; output < graph.outputs().size(); ++output) {
    const OutputRole& role = method.output_roles[output];
    if (role.kind != OutputRole::Kind::WriteInput) {
      continue;
    }
    require(role.input < graph.input_count() && written.insert(role.input).second, "input ",
            role.input, " does not exist or is written twice");
    const Type& target = graph[role.input].type;
    const Type& value = graph[graph.outputs()[output]].type;
    require(target.dtype == value.dtype && std::ranges::equal(target.shape, value.shape, may_equal),
            value, " cannot be written to ", target);
  }
  verify_symbols(graph, std::vector<bool>(method.symbols.size()));
}

}  // namespace

std::span<const std::string_view> names(OutputRole::Kind /*tag*/) {
  static constexpr auto kNames =
      std::to_array<std::string_view>({"result", "write_input", "effect"});
  return kNames;
}

void verify(const Program& program) {
  require(!program.methods.empty(), "the program has no method");
  std::set<std::string_view> attachment_names;
  for (const Attachment& attachment : program.attachments) {
    require(attachment_names.insert(attachment.name).second, "two attachments are named ",
            attachment.name);
  }
  std::set<std::string_view> method_names;
  for (const Method& method : program.methods) {
    require(method_names.insert(method.name).second, "two methods are named ", method.name);
    try {
      verify_method(program, method);
    } catch (const GraphError& error) {
      throw GraphError(text("method ", method.name, ": ", error.what()));
    }
  }
}

}  // namespace envoi::ir
