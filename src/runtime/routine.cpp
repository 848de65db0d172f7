#include "runtime/routine.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <optional>
#include <utility>

#include "passes/capture_constants.h"
#include "passes/constness.h"
#include "runtime/interrupt.h"

namespace envoi::runtime {
namespace {

using ir::ValueId;

bool is_host_operator(const ir::Node& node) {
  return node.is<ir::ReadSize, ir::Branch, ir::Loop, ir::Result>();
}

}  // namespace

/// Turns a graph into actions. A node is computed in the first stage that needs it: one that feeds
/// a host operator, or else the last. Stages are thereby as late and as large as they can be.
class Routine::Splitter {
 public:
  Splitter(const ir::Graph& graph, Executor& executor)
      : graph_(graph),
        executor_(executor),
        constness_(graph),
        users_(graph.size()),
        slots_(graph.size()),
        next_slot_(graph.input_count()) {
    for (ValueId id = 0; id < graph.size(); ++id) {
      for (const ValueId input : graph[id].inputs) {
        users_[input].push_back(id);
      }
      if (id < graph.input_count()) {
        slots_[id] = id;
      }
    }
    for (const ValueId output : graph.outputs()) {
      users_[output].push_back(graph.size());
    }
  }

  std::vector<Action> split(const std::vector<Donation>& donations) {
    for (ValueId id = 0; id < graph_.size(); ++id) {
      if (is_host_operator(graph_[id])) {
        compute(graph_[id].inputs);
        add_host_action(id);
      }
    }
    add_stage(needed_by(graph_.outputs()), graph_.outputs(), donations);
    return std::move(actions_);
  }

 private:
  /// Each value that the roots need, down to those that have a slot, and its id in the stage.
  using Members = std::map<ValueId, ValueId>;

  [[nodiscard]] Members needed_by(std::vector<ValueId> pending) const {
    Members members;
    while (!pending.empty()) {
      const ValueId id = pending.back();
      pending.pop_back();
      if (members.emplace(id, 0).second && !slots_[id]) {
        pending.insert(pending.end(), graph_[id].inputs.begin(), graph_[id].inputs.end());
      }
    }
    return members;
  }

  /// Gives a slot to the roots, and to whatever else of their stage is used outside it. Constants
  /// are left for each stage to fold for itself.
  void compute(std::vector<ValueId> roots) {
    std::erase_if(roots, [&](ValueId id) { return slots_[id].has_value(); });
    if (roots.empty()) {
      return;
    }
    Members members = needed_by(roots);
    std::vector<ValueId> outputs;
    for (const auto& [id, unused] : members) {
      const auto is_outside = [&](ValueId user) { return !members.contains(user); };
      const bool is_root = std::ranges::find(roots, id) != roots.end();
      const bool is_shared = !constness_.holds(id) && std::ranges::any_of(users_[id], is_outside);
      if (!slots_[id] && (is_root || is_shared)) {
        outputs.push_back(id);
      }
    }
    add_stage(std::move(members), outputs, {});
    for (const ValueId output : outputs) {
      slots_[output] = next_slot_++;
    }
  }

  void add_stage(Members members, const std::vector<ValueId>& outputs,
                 const std::vector<Donation>& offered) {
    ir::Graph stage;
    std::vector<Slot> inputs;
    for (auto& [id, copy] : members) {
      if (slots_[id]) {
        copy = stage.add(ir::Input{graph_[id].type.dtype, graph_[id].type.shape});
        inputs.push_back(slot_of(id));
      }
    }
    for (auto& [id, copy] : members) {
      if (!slots_[id]) {
        std::vector<ValueId> operands = graph_[id].inputs;
        for (ValueId& operand : operands) {
          operand = members.at(operand);
        }
        copy = stage.add(graph_[id].op, std::move(operands), graph_[id].origins);
      }
    }
    for (const ValueId output : outputs) {
      stage.add_output(members.at(output));
    }
    std::vector<Donation> donations;
    for (const Donation& donation : offered) {
      if (const auto member = members.find(donation.input); member != members.end()) {
        donations.push_back({member->second, donation.output});
      }
    }
    auto prepared = std::make_unique<Stage>(
        make_stage(stage, std::move(donations), executor_.device(), executor_.precision()));
    executor_.weights().share(prepared->graph);
    actions_.push_back({std::move(prepared), std::move(inputs)});
  }

  void add_host_action(ValueId id) {
    const ir::Node& node = graph_[id];
    Action action;
    for (const ValueId input : node.inputs) {
      action.inputs.push_back(slot_of(input));
    }
    std::size_t output_count = 1;
    if (const auto* read = node.as<ir::ReadSize>()) {
      action.work = ReadSize{static_cast<ir::SymbolId>(read->symbol)};
    } else if (const auto* branch = node.as<ir::Branch>()) {
      action.work = Branch{routine_of(*branch->if_true), routine_of(*branch->if_false)};
      output_count = branch->if_true->outputs().size();
    } else if (const auto* loop = node.as<ir::Loop>()) {
      output_count = loop->body->outputs().size();
      action.work = loop_of(*loop);
    } else {
      action.work = Result{node.type};
      action.inputs[0] += node.as<ir::Result>()->index;
    }
    actions_.push_back(std::move(action));
    slots_[id] = next_slot_;
    next_slot_ += output_count;
  }

  [[nodiscard]] Slot slot_of(ValueId id) const { return slots_[id].value_or(0); }

  std::unique_ptr<Routine> routine_of(const ir::Graph& graph) {
    return std::make_unique<Routine>(graph, executor_);
  }

  Loop loop_of(const ir::Loop& loop) {
    const ir::Graph& body = *loop.body;
    ir::Graph copies;
    std::vector<Donation> donations;
    for (std::size_t carried = 0; carried < body.outputs().size(); ++carried) {
      copies.add_output(copies.add(body[carried].op));
      donations.push_back({carried, carried});
    }
    return {routine_of(copies), routine_of(*loop.condition),
            std::make_unique<Routine>(body, executor_, donations), donations.size()};
  }

  const ir::Graph& graph_;
  Executor& executor_;
  passes::Constness constness_;
  std::vector<std::vector<ValueId>> users_;
  std::vector<std::optional<Slot>> slots_;
  Slot next_slot_;
  std::vector<Action> actions_;
};

Routine::Routine(const ir::Graph& graph, Executor& executor, const std::vector<Donation>& donations,
                 const std::vector<std::string>& input_names)
    : executor_(&executor),
      actions_(Splitter(passes::capture_constants(graph), executor).split(donations)) {
  for (ValueId input = 0; input < graph.input_count(); ++input) {
    input_types_.push_back(graph[input].type);
    input_names_.push_back(input < input_names.size() ? ir::text("input '", input_names[input], "'")
                                                      : ir::text("operand ", input));
  }
}

std::vector<Array> Routine::run(std::vector<Array> inputs, Scope scope, Stream stream) const {
  scope.match(input_types_, inputs, input_names_);
  std::vector<Array> slots = std::move(inputs);
  std::vector<Array> outputs;
  for (const Action& action : actions_) {
    std::ranges::move(outputs, std::back_inserter(slots));
    std::vector<Array> operands;
    operands.reserve(action.inputs.size());
    for (const Slot slot : action.inputs) {
      operands.push_back(slots[slot]);
    }
    outputs = perform(action.work, std::move(operands), scope, stream);
  }
  return outputs;
}

void Routine::prepare(std::span<const Array> inputs, Scope scope) const {
  scope.match(input_types_, inputs, input_names_);
  const Symbols symbols = scope.symbols();
  const auto is_known = [&](ir::SymbolId symbol) { return symbols.values[symbol].has_value(); };
  for (const Action& action : actions_) {
    const auto* stage = std::get_if<std::unique_ptr<Stage>>(&action.work);
    if (stage == nullptr || !std::ranges::all_of((*stage)->symbols, is_known)) {
      continue;
    }
    std::vector<Array> operands;
    for (const Slot slot : action.inputs) {
      const ir::Type& type = (*stage)->input_types[operands.size()];
      operands.push_back(slot < inputs.size()
                             ? inputs[slot]
                             : Array{type.dtype, {evaluate(type.shape, symbols.values)}});
    }
    executor_->prepare(**stage, operands, symbols);
  }
}

void Routine::forget() {
  const ir::Overloaded forget_one{
      [&](const std::unique_ptr<Stage>& stage) { executor_->forget(*stage); },
      [](const Branch& branch) {
        branch.if_true->forget();
        branch.if_false->forget();
      },
      [](const Loop& loop) {
        loop.copy->forget();
        loop.condition->forget();
        loop.body->forget();
      },
      [](const ReadSize& /*size*/) {},
      [](const Result& /*result*/) {},
  };
  for (const Action& action : actions_) {
    std::visit(forget_one, action.work);
  }
  actions_.clear();
}

std::vector<Array> Routine::perform(const Work& work, std::vector<Array> operands, Scope& scope,
                                    Stream stream) const {
  const auto read = [&](const Array& array) {
    return read_scalar(array, executor_->device(), stream);
  };
  const ir::Overloaded perform_one{
      [&](const std::unique_ptr<Stage>& stage) {
        return executor_->run(*stage, std::move(operands), scope.symbols(), stream);
      },
      [&](const ReadSize& size) {
        scope.bind(size.symbol, read(operands[0]));
        return operands;
      },
      [&](const Branch& branch) {
        const Routine& arm = read(operands[0]) != 0 ? *branch.if_true : *branch.if_false;
        return arm.run({operands.begin() + 1, operands.end()}, scope, stream);
      },
      [&](const Loop& loop) {
        const auto carried_end = operands.begin() + static_cast<std::ptrdiff_t>(loop.carried);
        std::ranges::move(loop.copy->run({operands.begin(), carried_end}, scope, stream),
                          operands.begin());
        while (read(loop.condition->run(operands, scope, stream)[0]) != 0) {
          poll_interrupt();
          std::ranges::move(loop.body->run(operands, scope, stream), operands.begin());
        }
        operands.resize(loop.carried);
        return operands;
      },
      [&](const Result& result) {
        const std::string name = "a result of a branch or loop";
        scope.match({&result.type, 1}, operands, {&name, 1});
        return operands;
      },
  };
  return std::visit(perform_one, work);
}

}  // namespace envoi::runtime
