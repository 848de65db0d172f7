#include "fusion/schedule.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <ranges>

#include "fusion/join.h"
#include "fusion/origins.h"
#include "fusion/steps.h"
#include "fusion/views.h"

namespace envoi::fusion {
namespace {

using Kind = Instruction::Kind;

BufferId add_buffer(Schedule& schedule, Buffer::Kind kind, const ir::Type& type) {
  schedule.buffers.push_back({kind, type.dtype, type.elements()});
  return static_cast<BufferId>(schedule.buffers.size()) - 1;
}

/// The buffer of each value. Those of the inputs come first, so their ids are the inputs' own.
std::vector<BufferId> add_buffers(Schedule& schedule, const ir::Graph& graph,
                                  const std::vector<bool>& stored, const Placements& placements) {
  std::vector<BufferId> buffers(graph.size(), -1);
  for (ir::ValueId id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (node.is<ir::Input>()) {
      buffers[id] = add_buffer(schedule, Buffer::Kind::Input, node.type);
      schedule.buffers.back().input = id;
    } else if (stored[id] && node.is<ir::Constant>()) {
      buffers[id] = add_buffer(schedule, Buffer::Kind::Constant, node.type);
      schedule.buffers.back().weight = node.as<ir::Constant>()->weight;
    } else if (stored[id] && placements.holder(id) == id) {
      buffers[id] = add_buffer(schedule, Buffer::Kind::Temporary, node.type);
    }
  }
  for (ir::ValueId id = 0; id < graph.size(); ++id) {
    buffers[id] = buffers[placements.holder(id)];
  }
  return buffers;
}

void add_output(Schedule& schedule, const ir::Type& type, BufferId source) {
  if (type.elements() != 0 && schedule.buffers[source].kind == Buffer::Kind::Temporary) {
    schedule.buffers[source].kind = Buffer::Kind::Output;
    schedule.outputs.push_back(source);
    return;
  }
  const BufferId output = add_buffer(schedule, Buffer::Kind::Output, type);
  schedule.outputs.push_back(output);
  if (type.elements() != 0) {
    // An input is copied first, so that it is free to be overwritten later.
    const bool is_input = schedule.buffers[source].kind == Buffer::Kind::Input;
    schedule.steps.insert(is_input ? schedule.steps.begin() : schedule.steps.end(),
                          copy_step(source, output, schedule.buffers[output]));
  }
}

/// Calls `visit` with a reference to each buffer id that the step loads from.
template <class AnyStep, class Visitor>
void for_each_source(AnyStep& step, const Visitor& visit) {
  const auto visit_loads = [&](auto& kernel) {
    for (auto& instruction : kernel.code) {
      if (instruction.kind == Kind::Load) {
        visit(instruction.buffer);
      }
    }
  };
  for (auto& operand : step.operands) {
    visit(operand.buffer);
  }
  if (step.prologue) {
    visit_loads(*step.prologue);
  }
  visit_loads(step.body);
}

int count_loads(const Step& step, BufferId buffer) {
  int count = 0;
  for_each_source(step, [&](BufferId source) { count += source == buffer ? 1 : 0; });
  return count;
}

/// How many times the body loads, from `buffer`, the very element that it stores.
int count_aligned_loads(const Step& step, BufferId buffer) {
  const auto is_aligned = [&](const Instruction& instruction) {
    return instruction.kind == Kind::Load && instruction.buffer == buffer &&
           instruction.index == step.body.code.back().index;
  };
  return static_cast<int>(std::ranges::count_if(step.body.code, is_aligned));
}

/// Moves the checks, and the steps that they need, ahead of all others, which may then write in
/// place.
void check_first(Schedule& schedule) {
  std::vector<bool> is_needed(schedule.buffers.size());
  std::vector<Step> early;
  std::vector<Step> late;
  // Of the steps that write parts of one buffer, only those before its reader are needed.
  for (Step& step : schedule.steps | std::views::reverse) {
    if (step.can_fail() || is_needed[step.target()]) {
      is_needed[step.target()] = true;
      for (const BufferId source : step.sources()) {
        is_needed[source] = true;
      }
      early.push_back(std::move(step));
    } else {
      late.push_back(std::move(step));
    }
  }
  const auto rest = std::ranges::move(early | std::views::reverse, schedule.steps.begin()).out;
  std::ranges::move(late | std::views::reverse, rest);
}

/// The buffer that the step copies, whole and as it is, to one of its size. Else -1.
BufferId copied_buffer(const Schedule& schedule, const Step& step) {
  const Instruction& load = step.body.code.front();
  const bool is_copy = !step.anchor && !step.scatters && step.body.code.size() == 2 &&
                       count_aligned_loads(step, load.buffer) == 1 && step.stores_densely();
  if (!is_copy) {
    return -1;
  }
  const Buffer& source = schedule.buffers[load.buffer];
  const Buffer& target = schedule.buffers[step.target()];
  const bool is_whole = step.body.rows * step.body.columns == source.count;
  return is_whole && source.count == target.count && source.dtype == target.dtype ? load.buffer
                                                                                  : -1;
}

/// A Scatter starts with a copy of its data. Where nothing needs the data afterwards, the two
/// become one buffer, so that a chain of writes costs only what it writes.
void elide_copies(Schedule& schedule) {
  std::vector<BufferId> merged(schedule.buffers.size());
  std::iota(merged.begin(), merged.end(), 0);
  std::vector<bool> is_read_later(schedule.buffers.size());
  std::vector<Step> kept;
  for (Step& step : schedule.steps | std::views::reverse) {
    const BufferId source = copied_buffer(schedule, step);
    const bool is_elided = source >= 0 && !is_read_later[source] &&
                           schedule.buffers[source].kind == Buffer::Kind::Temporary;
    for_each_source(step, [&](BufferId buffer) { is_read_later[buffer] = true; });
    if (is_elided) {
      merged[source] = merged[step.target()];
    } else {
      kept.push_back(std::move(step));
    }
  }
  std::ranges::reverse(kept);
  const auto rename = [&](BufferId& buffer) { buffer = merged[buffer]; };
  for (Step& step : kept) {
    for_each_source(step, rename);
    rename(step.body.code.back().buffer);
  }
  schedule.steps = std::move(kept);
}

/// Writes the output over the input, if nothing needs the input once that writing has begun.
void reuse_input(Schedule& schedule, BufferId input, std::size_t output, const Target& target) {
  std::vector<Step>& steps = schedule.steps;
  const BufferId fresh = schedule.outputs[output];
  const auto first = std::ranges::find(steps, fresh, &Step::target);
  if (first == steps.end() || schedule.buffers[input].bytes() != schedule.buffers[fresh].bytes()) {
    return;
  }
  // A library's anchor may use the step's target as scratch space before the body loads from it.
  const int safe_loads = first->anchor ? 0 : count_aligned_loads(*first, input);
  const bool is_copy = safe_loads == 1 && first->body.code.size() == 2;
  const bool is_unchanged = is_copy && std::ranges::count(steps, fresh, &Step::target) == 1;
  const auto needs_input = [&](const Step& step) { return count_loads(step, input) > 0; };
  const bool is_needed_later =
      count_loads(*first, input) > safe_loads || std::any_of(first + 1, steps.end(), needs_input);
  // A call that fails must leave the input as it was.
  const bool can_fail_later = std::any_of(first, steps.end(), std::mem_fn(&Step::can_fail));
  const bool ignores_failure =
      !schedule.messages.empty() && std::ranges::any_of(steps, [&](const Step& step) {
        return step.target() == fresh && !target.heeds_checks(step);
      });
  if (!is_unchanged && (is_needed_later || can_fail_later || ignores_failure)) {
    return;
  }
  if (is_copy) {
    steps.erase(first);
  }
  const auto rename = [&](BufferId& buffer) { buffer = buffer == fresh ? input : buffer; };
  for (Step& step : steps) {
    for_each_source(step, rename);
    rename(step.body.code.back().buffer);
  }
  schedule.outputs[output] = input;
  schedule.buffers[fresh] = {Buffer::Kind::Temporary, schedule.buffers[fresh].dtype, 0};
}

}  // namespace

template <class Number>
bool BasicStep<Number>::stores_anchor_directly() const {
  return body.code.size() == 2 && body.code[0].kind == Kind::Anchor &&
         body.code[1].storage == result.dtype && stores_densely();
}

template <class Number>
bool BasicStep<Number>::stores_densely() const {
  return body.code.back().index == body.position();
}

template <class Number>
bool BasicStep<Number>::can_fail() const {
  return std::ranges::count(body.code, Kind::Check, &BasicInstruction<Number>::kind) > 0;
}

template <class Number>
std::vector<BufferId> BasicStep<Number>::sources() const {
  std::vector<BufferId> buffers;
  for_each_source(*this, [&](BufferId buffer) {
    if (std::ranges::find(buffers, buffer) == buffers.end()) {
      buffers.push_back(buffer);
    }
  });
  return buffers;
}

template struct BasicStep<ir::Size>;
template struct BasicStep<std::int64_t>;

Schedule make_schedule(const ir::Graph& graph, const Target& target,
                       std::span<const Reuse> reuses) {
  Grouping grouping = group_nodes(graph, target);
  const Placements placements(graph, target, grouping);
  Schedule schedule;
  const std::vector<BufferId> buffers = add_buffers(schedule, graph, grouping.stored, placements);
  const KernelContext context{graph, buffers, placements, schedule.messages};
  schedule.steps.reserve(grouping.groups.size());
  const bool has_origins = ir::has_origins(graph);
  for (const Group& group : grouping.groups) {
    const GroupOrigins origins =
        has_origins ? find_origins(graph, grouping.stored, group) : GroupOrigins();
    Step& step = schedule.steps.emplace_back(build_step(context, group));
    step.origins = origins.anchor;
    if (group.anchor && !step.stores_anchor_directly() &&
        target.epilogue(graph, graph[*group.anchor]) == Epilogue::Separate) {
      schedule.steps.push_back(split_off_epilogue(step, schedule.buffers));
    }
    ir::append_origins(schedule.steps.back().origins, origins.body);
  }
  for (const ir::ValueId output : graph.outputs()) {
    add_output(schedule, graph[output].type, buffers[skip_reshapes(graph, output)]);
  }
  if (!reuses.empty()) {
    check_first(schedule);
  }
  elide_copies(schedule);
  for (const auto& [input, output] : reuses) {
    reuse_input(schedule, static_cast<BufferId>(input), output, target);
  }
  join_steps(schedule, target);
  return schedule;
}

}  // namespace envoi::fusion
