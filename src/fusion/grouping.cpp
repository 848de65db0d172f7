#include "fusion/grouping.h"

#include <algorithm>
#include <utility>

#include "fusion/group_norm.h"
#include "fusion/views.h"
#include "ir/bounds.h"

namespace envoi::fusion {
namespace {

using ir::ValueId;

// These keep a kernel's code, and the time to build it, in proportion to the graph.
constexpr std::size_t kMaxPaths = 8;
constexpr int kMaxViewDepth = 8;
constexpr int kMaxKernelNodes = 800;
/// Arithmetic on positions and literals up to this size is repeated rather than stored.
constexpr int kMaxFreeOperations = 8;

/// For choices that change only the speed.
std::int64_t count_of(const ir::Node& node) {
  return std::max<std::int64_t>(estimate(node.type.elements()), 1);
}

/// One way in which a kernel reaches a value: the views between that value and what the kernel
/// writes. Two uses on one path want the same element, so it is computed once.
struct Path {
  /// A position in `node_counts_`.
  std::size_t kernel;
  /// The group whose anchor may lie on this path, which then visits each element once, by rows.
  std::optional<std::size_t> group;
  std::vector<ValueId> shuffles = {};
  int depth = 0;
  /// Some elements are wanted more than once.
  bool repeats = false;
};

/// Walks from the outputs to the inputs, so that all uses of a value are known when it is placed.
class Grouper {
 public:
  Grouper(const ir::Graph& graph, const Target& target)
      : graph_(graph), target_(target), uses_(ir::count_uses(graph)), paths_to_(graph.size()) {
    result_.stored.resize(graph.size());
    for (const ir::Node& node : graph) {
      free_operations_.push_back(count_free_operations(node));
    }
  }

  Grouping run() {
    for (const ValueId output : graph_.outputs()) {
      if (graph_[output].type.elements() != 0) {
        result_.stored[skip_reshapes(graph_, output)] = true;
      }
    }
    for (ValueId id = graph_.size(); id-- > 0;) {
      if (result_.stored[id] || !paths_to_[id].empty()) {
        place(id);
      }
    }
    std::ranges::reverse(result_.groups);
    return std::move(result_);
  }

 private:
  void place(ValueId id) {
    const ir::Node& node = graph_[id];
    if (node.is<ir::Input, ir::Constant>()) {
      result_.stored[id] = true;
    } else if (node.traits().is_anchor()) {
      place_anchor(id);
    } else if (node.is<ir::Scatter>()) {
      place_scatter(id);
    } else if (node.is<ir::Concat, ir::Pad>() &&
               (target_.writes_in_parts(node, result_.stored[id]) ||
                target_.holds_operands(graph_, node))) {
      place_parts(id);
    } else {
      // A Check has a step of its own, which sees every element and ends before any is used.
      if (result_.stored[id] || node.is<ir::Check>() || !can_inline(id) ||
          suits_epilogue_better(id)) {
        result_.stored[id] = true;
        paths_to_[id] = {open_group(id, std::nullopt)};
      }
      for (const std::size_t path : paths_to_[id]) {
        reach_operands(id, path);
      }
    }
  }

  [[nodiscard]] int count_free_operations(const ir::Node& node) const {
    const bool computes = node.is<ir::Elementwise, ir::Cast>();
    if (!computes && !is_plain_view(node) && !node.is<ir::Literal, ir::Iota, ir::SizeValue>()) {
      return kMaxFreeOperations + 1;
    }
    int count = computes ? 1 : 0;
    for (const ValueId input : node.inputs) {
      count += free_operations_[input];
    }
    return std::min(count, kMaxFreeOperations + 1);
  }

  /// Whether computing the value again costs no more than loading it.
  [[nodiscard]] bool is_cheap(ValueId id) const {
    const ir::Node& node = graph_[id];
    if (is_plain_view(node) || node.is<ir::Pad, ir::Concat>()) {
      return true;
    }
    if (node.is<ir::Cast, ir::Bitcast>()) {
      const ir::Node& source = graph_[skip_plain_views(graph_, node.inputs[0])];
      // What is widened is half as much to store.
      const bool widens = ir::is_half(source.type.dtype) && node.type.dtype == DType::Float32;
      if (widens || source.is<ir::Input, ir::Constant>()) {
        return true;
      }
    }
    return free_operations_[id] <= kMaxFreeOperations;
  }

  [[nodiscard]] bool can_inline(ValueId id) const {
    if (free_operations_[id] == 0 && graph_[skip_plain_views(graph_, id)].is<ir::Literal>()) {
      return true;
    }
    const std::vector<std::size_t>& paths = paths_to_[id];
    const bool cheap = is_cheap(id);
    const auto has_room = [&](std::size_t index) {
      const Path& path = paths_[index];
      return path.depth <= kMaxViewDepth && node_counts_[path.kernel] < kMaxKernelNodes &&
             (cheap || !path.repeats);
    };
    return paths.size() <= (cheap ? kMaxPaths : 1) && std::ranges::all_of(paths, has_room);
  }

  [[nodiscard]] bool has_epilogue(const ir::Node& anchor) const {
    return target_.epilogue(graph_, anchor) != Epilogue::None;
  }

  /// Whether only `id` uses the result of a matmul, convolution or group norm, through elementwise
  /// nodes.
  [[nodiscard]] bool continues_product(ValueId id, int depth = 0) const {
    const ir::Node& node = graph_[id];
    if (node.traits().is_product) {
      return has_epilogue(node);
    }
    if (crops_convolution(id)) {
      return true;
    }
    if (ends_group_norm(graph_, node)) {
      return target_.runs_as_group_norm(graph_, graph_[skip_reshapes(graph_, node.inputs[0])]);
    }
    const bool takes_sums =
        node.is<ir::Cast>() && graph_[node.inputs[0]].type.dtype == DType::Int32;
    return (node.is<ir::Elementwise, ir::Reshape>() || takes_sums) && depth < kMaxViewDepth &&
           std::ranges::any_of(
               node.inputs,
               [&](ValueId input) {
                 return uses_[input] == 1 && continues_product(input, depth + 1);
               });
  }

  /// Whether the node is a Slice that keeps most of its operand's rows.
  [[nodiscard]] bool is_crop(const ir::Node& node) const {
    const auto* slice = node.as<ir::Slice>();
    return slice != nullptr && slice->step == 1 && slice->axis + 1 < std::ssize(node.type.shape) &&
           2 * count_of(node) >= count_of(graph_[node.inputs[0]]);
  }

  /// Whether the value is all that is used of a convolution, whose kernel can then store just that.
  /// The phases of a transposed convolution are interleaved and cropped so.
  [[nodiscard]] bool crops_convolution(ValueId id) const {
    if (!target_.crops() || !is_crop(graph_[id])) {
      return false;
    }
    for (int depth = 0; depth < 2 * kMaxViewDepth; ++depth) {
      id = graph_[id].inputs[0];
      const ir::Node& node = graph_[id];
      if (uses_[id] != 1 || result_.stored[id]) {
        return false;
      }
      if (!node.is<ir::Elementwise, ir::Reshape>() && !keeps_rows(node) && !is_crop(node)) {
        return node.is<ir::Convolution>() && has_epilogue(node);
      }
    }
    return false;
  }

  /// Under autocast, a product is widened before it meets a residual in float32.
  [[nodiscard]] bool adds_widened_product(ValueId id) const {
    const auto is_widened_product = [&](ValueId input) {
      if (!graph_[input].is<ir::Cast>() || uses_[input] != 1) {
        return false;
      }
      const ValueId half = graph_[input].inputs[0];
      return ir::is_half(graph_[half].type.dtype) && uses_[half] == 1 && continues_product(half);
    };
    return graph_[id].is(ir::ElementOp::Add) &&
           std::ranges::any_of(graph_[id].inputs, is_widened_product);
  }

  /// A product that its consumer cannot take in must be stored anyway. Storing a later value
  /// instead moves no more memory, and adds the bias and the residual while they are in registers.
  [[nodiscard]] bool suits_epilogue_better(ValueId id) const {
    const auto is_closed = [&](std::size_t path) {
      const std::optional<std::size_t> group = paths_[path].group;
      return !group || result_.groups[*group].anchor;
    };
    if (!std::ranges::all_of(paths_to_[id], is_closed)) {
      return false;
    }
    const ir::Node& node = graph_[id];
    // Codes are a quarter as much to store, and quantizing takes a few nodes of its own.
    if (node.is<ir::Cast>() && node.type.dtype == DType::UInt8 && uses_[node.inputs[0]] == 1) {
      return continues_product(node.inputs[0], -kMaxViewDepth / 2);
    }
    if (node.is<ir::Elementwise>()) {
      return continues_product(id) || adds_widened_product(id);
    }
    return crops_convolution(id);
  }

  std::size_t open_kernel(std::optional<std::size_t> group) {
    node_counts_.push_back(0);
    paths_.push_back({node_counts_.size() - 1, group});
    return paths_.size() - 1;
  }

  std::size_t open_group(ValueId owner, std::optional<std::size_t> part) {
    result_.groups.push_back({owner, part});
    return open_kernel(result_.groups.size() - 1);
  }

  void reach(ValueId id, std::size_t path) {
    if (std::ranges::find(paths_to_[id], path) == paths_to_[id].end()) {
      paths_to_[id].push_back(path);
    }
  }

  /// A path that goes on through a view that no anchor can be fused through.
  std::size_t bend(std::size_t path, bool repeats) {
    const Path& from = paths_[path];
    paths_.push_back({from.kernel, std::nullopt, {}, from.depth + 1, from.repeats || repeats});
    return paths_.size() - 1;
  }

  static bool keeps_rows(const ir::Node& node) {
    const auto last = std::ssize(node.type.shape) - 1;
    if (const auto* permute = node.as<ir::Permute>()) {
      return last >= 0 && permute->axes.back() == last;
    }
    return node.is<ir::Roll>() && node.as<ir::Roll>()->axis != last;
  }

  /// A Check must not see the elements that a crop leaves out.
  [[nodiscard]] bool checks(std::size_t path) const {
    const std::optional<std::size_t> group = paths_[path].group;
    return group && graph_[result_.groups[*group].owner].is<ir::Check>();
  }

  void reach_operands(ValueId id, std::size_t path) {
    const ir::Node& node = graph_[id];
    ++node_counts_[paths_[path].kernel];
    if (node.is<ir::Gather>() && must_store_gathered_data(node)) {
      result_.stored[skip_reshapes(graph_, node.inputs[0])] = true;
    }
    if (node.is<ir::Elementwise, ir::Cast, ir::Bitcast, ir::Check, ir::Reshape>()) {
      for (const ValueId input : node.inputs) {
        reach(input, path);
      }
    } else if (keeps_rows(node) || (crops_convolution(id) && !checks(path))) {
      const std::size_t next = bend(path, false);
      paths_[next].group = paths_[path].group;
      paths_[next].shuffles = paths_[path].shuffles;
      paths_[next].shuffles.insert(paths_[next].shuffles.begin(), id);
      reach(node.inputs[0], next);
    } else if (interleaves(node)) {
      // The operands are wanted at one position, so what they share is computed once.
      const std::size_t next = bend(path, false);
      for (const ValueId input : node.inputs) {
        reach(input, next);
      }
    } else {
      for (const ValueId input : node.inputs) {
        // Padding adds little, and is not counted as repeating.
        const bool grows = !node.is<ir::Pad>() && count_of(node) > count_of(graph_[input]);
        reach(input, bend(path, grows));
      }
    }
  }

  void place_parts(ValueId id) {
    const ir::Node& node = graph_[id];
    result_.stored[id] = true;
    // The groups end up in the opposite order, and a Pad's fill must come first.
    for (std::size_t turn = 0; turn < node.inputs.size(); ++turn) {
      const std::size_t part = node.is<ir::Pad>() ? turn : node.inputs.size() - 1 - turn;
      const bool is_fill = node.is<ir::Pad>() && part == 1;
      const std::size_t path = open_group(id, part);
      reach(node.inputs[part], is_fill ? bend(path, true) : path);
    }
  }

  [[nodiscard]] bool must_store_gathered_data(const ir::Node& gather) const {
    constexpr std::int64_t kShortestLongSlice = 16;
    const ValueId data = gather.inputs[0];
    const std::int64_t slices = count_of(graph_[gather.inputs[1]]);
    if (target_.gathers_from_formulas() || count_of(gather) / slices >= kShortestLongSlice ||
        slices * kShortestLongSlice < count_of(graph_[data])) {
      return false;
    }
    return graph_[skip_plain_views(graph_, data)].is<ir::Pad, ir::Concat>() ||
           !strided_view(graph_, data, graph_[data].type.shape);
  }

  /// Updates may be computed from the data, as in a recurrence that fills one row after another.
  /// If they are computed first, the data is free to be changed where it lies.
  [[nodiscard]] bool saves_a_copy_by_storing_updates(const ir::Node& scatter) const {
    const ValueId data = scatter.inputs[0];
    const std::int64_t updated = count_of(graph_[scatter.inputs[1]]);
    // Storing the updates moves them twice more, and copying moves all of the data twice.
    const bool is_smaller = graph_[data].is<ir::Scatter>()
                                ? updated < count_of(scatter)
                                : graph_[data].is<ir::Input>() && updated <= count_of(scatter);
    return is_smaller && uses_[data] > 1;
  }

  /// The value's one other use, if that comes before `user`.
  [[nodiscard]] std::optional<ValueId> earlier_reader(ValueId id, const ir::Node& user) const {
    for (ValueId later = id + 1; uses_[id] == 2 && &graph_[later] != &user; ++later) {
      if (std::ranges::count(graph_[later].inputs, id) > 0) {
        return later;
      }
    }
    return std::nullopt;
  }

  /// Makes all reading of a Scatter's data end before it. An anchor's does anyway, and the rows
  /// that a Gather takes serve as well as the updates, if they are no larger.
  void free_data(const ir::Node& scatter) {
    const std::optional<ValueId> reader = earlier_reader(scatter.inputs[0], scatter);
    const ValueId updates = scatter.inputs[1];
    if (reader && graph_[*reader].is<ir::Gather>() &&
        graph_[*reader].type == graph_[updates].type) {
      result_.stored[*reader] = true;
    } else if (!reader || graph_[*reader].traits().role != ir::Role::Anchor) {
      result_.stored[skip_reshapes(graph_, updates)] = true;
    }
  }

  void place_scatter(ValueId id) {
    const ir::Node& node = graph_[id];
    result_.stored[id] = true;
    if (saves_a_copy_by_storing_updates(node)) {
      free_data(node);
    }
    result_.groups.push_back({id, 1});
    const std::size_t path = open_kernel(std::nullopt);
    reach(node.inputs[1], path);
    const bool repeats = count_of(graph_[node.inputs[1]]) > count_of(graph_[node.inputs[2]]);
    for (const ValueId index : std::span(node.inputs).subspan(2)) {
      reach(index, repeats ? bend(path, true) : path);
    }
    reach(node.inputs[0], open_group(id, 0));
  }

  /// The group whose work the anchor can take on as its epilogue.
  [[nodiscard]] std::optional<std::size_t> find_epilogue(ValueId id) const {
    if (result_.stored[id] || paths_to_[id].size() != 1) {
      return std::nullopt;
    }
    const std::optional<std::size_t> group = paths_[paths_to_[id][0]].group;
    const bool is_free = group && !result_.groups[*group].anchor;
    return is_free && has_epilogue(graph_[id]) ? group : std::nullopt;
  }

  void place_anchor(ValueId id) {
    const ir::Node& node = graph_[id];
    const std::optional<std::size_t> epilogue = find_epilogue(id);
    if (!epilogue) {
      result_.stored[id] = true;
      result_.groups.push_back({id});
    }
    Group& group = epilogue ? result_.groups[*epilogue] : result_.groups.back();
    group.anchor = id;
    group.route = target_.route(graph_, node);
    if (epilogue) {
      group.shuffles = paths_[paths_to_[id][0]].shuffles;
    }
    if (target_.runs_as_group_norm(graph_, node)) {
      if (group.grouping_view = find_grouping_view(graph_, node); group.grouping_view) {
        reach(graph_[*group.grouping_view].inputs[0], open_kernel(std::nullopt));
        return;
      }
    }
    for (std::size_t position = 0; position < node.inputs.size(); ++position) {
      if (position == 0 && has_prologue(node)) {
        reach(node.inputs[0], open_kernel(std::nullopt));
      } else {
        group.operands.push_back(store_operand(node, position));
      }
    }
  }

  Operand store_operand(const ir::Node& anchor, std::size_t position) {
    const ValueId value = target_.operand(graph_, anchor, position);
    const ir::Shape dims = operand_shape(graph_, anchor, position);
    const std::optional<View> view = strided_view(graph_, value, dims);
    const View dense = dense_view(graph_[value].type.dtype, dims);
    Operand operand = view && target_.reads(graph_, anchor, position, *view)
                          ? Operand{skip_plain_views(graph_, value), *view}
                          : Operand{skip_reshapes(graph_, value), dense};
    result_.stored[operand.base] = true;
    return operand;
  }

  const ir::Graph& graph_;
  const Target& target_;
  std::vector<int> uses_;
  Grouping result_;
  std::vector<Path> paths_;
  std::vector<std::vector<std::size_t>> paths_to_;
  std::vector<int> node_counts_;
  /// For each value, the operations that make it from positions and literals, up to the limit + 1.
  std::vector<int> free_operations_;
};

}  // namespace

bool has_prologue(const ir::Node& node) {
  return node.traits().role == ir::Role::AnchorWithPrologue;
}

bool interleaves(const ir::Node& node) {
  const auto* concat = node.as<ir::Concat>();
  return concat != nullptr && concat->axis + 1 == std::ssize(node.type.shape) &&
         node.type.shape.back() == 2;
}

Grouping group_nodes(const ir::Graph& graph, const Target& target) {
  return Grouper(graph, target).run();
}

}  // namespace envoi::fusion
