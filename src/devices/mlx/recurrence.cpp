#include "devices/mlx/recurrence.h"

#include <algorithm>
#include <bit>

#include "devices/mlx/kernel_source.h"
#include "devices/mlx/operators.h"

namespace envoi::mlx_device {
namespace {

using Op = ir::Recurrence;

constexpr int kThreads = 128;
/// What a lane holds of its column of the state.
constexpr int kRowsOfLane = 16;

// A team of lanes takes one column of the state through a span. Places past the last column are
// read as that one, and are not written.
constexpr const char* kBody = R"(
  const int tokens = values_shape[0];
  const int heads = values_shape[1];
  const int value_size = values_shape[2];
  const int groups = keys_shape[1];
  const int width = heads * value_size;
  const int lane = int(THREAD) % TEAM;
  const bool exists = int(THREAD) / TEAM < width;
  const int column = exists ? int(THREAD) / TEAM : width - 1;
  const int head = column / value_size;
  const int group = head / (heads / groups);
  const int span = int(ROW_BLOCK);
  const int first = spans[span * 3];
  const int end = first + spans[span * 3 + 1];
  const int slot = spans[span * 3 + 2];
  const int decay_width = heads * decay_shape[3];
  const int decay_column = decay_shape[3] == 1 ? head : column;

  float state[ROWS];
  #pragma unroll
  for (int own = 0; own < ROWS; ++own) {
    const int row = own * TEAM + lane;
    const bool is_known = slot >= 0 && row < KEY_SIZE;
    state[own] = is_known ? states[(size_t(slot) * KEY_SIZE + row) * width + column] : 0.0f;
  }
  for (int token = first; token < end; ++token) {
    const size_t start = (size_t(token) * groups + group) * KEY_SIZE;
    float recalled = 0.0f;
    #pragma unroll
    for (int own = 0; own < ROWS; ++own) {
      const int row = own * TEAM + lane;
      if (row < KEY_SIZE) {
        const size_t line = DECAY_HAS_ROWS ? size_t(token) * KEY_SIZE + row : size_t(token);
        state[own] *= decay[line * decay_width + decay_column];
        recalled = IS_DELTA ? fma(state[own], keys[start + row], recalled) : 0.0f;
      }
    }
    for (int mask = TEAM / 2; IS_DELTA && mask > 0; mask /= 2) {
      recalled += FROM_LANE(recalled, mask);
    }
    const size_t place = size_t(token) * width + column;
    const float update = (values[place] - recalled) * beta[size_t(token) * heads + head];
    float sum = 0.0f;
    #pragma unroll
    for (int own = 0; own < ROWS; ++own) {
      const int row = own * TEAM + lane;
      if (row < KEY_SIZE) {
        state[own] = fma(update, keys[start + row], state[own]);
        sum = fma(state[own], queries[start + row], sum);
      }
    }
    for (int mask = TEAM / 2; mask > 0; mask /= 2) {
      sum += FROM_LANE(sum, mask);
    }
    if (exists && lane == 0) {
      result[place] = sum;
    }
  }
  #pragma unroll
  for (int own = 0; own < ROWS; ++own) {
    const int row = own * TEAM + lane;
    if (exists && row < KEY_SIZE) {
      result[(size_t(tokens) + size_t(span) * KEY_SIZE + row) * width + column] = state[own];
    }
  }
)";

struct Span {
  int first_token;
  int count;
  /// -1 for one that starts from zeros.
  int slot;
};

struct Spans {
  std::vector<Span> each;
  /// The same, for the kernel.
  mx::array numbers;
};

Spans read_spans(const ir::Node& node, Call& call) {
  std::vector<Span> spans;
  if (node.is<Op>()) {
    spans.push_back({0, call[node.inputs[Op::kValues]].shape(0), 0});
  } else {
    const std::span<const std::int64_t> fields = call.read(node.inputs[Op::kSpans]);
    for (const std::int64_t slot : call.read(node.inputs[Op::kSlots])) {
      const std::span own = fields.subspan(3 * spans.size(), 3);
      spans.push_back({to_int(own[0]), to_int(own[1]), own[2] > 0 ? to_int(slot) : -1});
    }
  }
  const mx::array numbers = copy_to_mlx(spans.data(), {to_int(std::ssize(spans)), 3}, mx::int32);
  return {std::move(spans), numbers};
}

mx::array recur_by_kernel(Arrays operands, const Spans& spans, bool is_delta,
                          const mx::Shape& shape) {
  static const mx::fast::CustomKernelFunction kernel = make_kernel(
      "envoi_recurrence", {"queries", "keys", "values", "decay", "beta", "states", "spans"}, kBody);
  const int key_size = operands[Op::kKeys].shape(2);
  const int team =
      std::min<int>(std::bit_ceil<unsigned>((key_size + kRowsOfLane - 1) / kRowsOfLane), 32);
  const KernelConstants constants = {{"KEY_SIZE", key_size},
                                     {"TEAM", team},
                                     {"ROWS", (key_size + team - 1) / team},
                                     {"IS_DELTA", is_delta},
                                     {"DECAY_HAS_ROWS", operands[Op::kDecay].shape(1) > 1}};
  operands.push_back(spans.numbers);
  const int threads = (shape[1] * shape[2] * team + kThreads - 1) / kThreads * kThreads;
  return kernel(operands, {shape}, {mx::float32}, {threads, spans.numbers.shape(0), 1},
                {kThreads, 1, 1}, constants, std::nullopt, false, {})[0];
}

/// For MLX's CPU.
mx::array recur_by_operators(const Arrays& operands, const Spans& spans, bool is_delta) {
  const mx::array& states = operands[Op::kStates];
  const auto as_columns = [&](Op::Operand operand) {
    const int repeats = states.shape(2) / operands[operand].shape(1);
    return mx::expand_dims(mx::swapaxes(mx::repeat(operands[operand], repeats, 1), 1, 2), 3);
  };
  const mx::array queries = as_columns(Op::kQueries);
  const mx::array keys = as_columns(Op::kKeys);
  Arrays results;
  Arrays last_states;
  for (const auto& [first, count, slot] : spans.each) {
    mx::array state = mx::take(states, std::max(slot, 0), 0);
    state = slot < 0 ? mx::zeros_like(state) : state;
    for (int token = first; token < first + count; ++token) {
      const auto own = [&](const mx::array& x) { return mx::take(x, token, 0); };
      state = state * own(operands[Op::kDecay]);
      mx::array update = own(operands[Op::kValues]);
      update = is_delta ? update - mx::sum(state * own(keys), 0) : update;
      state = state + own(keys) * (update * mx::expand_dims(own(operands[Op::kBeta]), 1));
      results.push_back(mx::sum(state * own(queries), 0, /*keepdims=*/true));
    }
    last_states.push_back(state);
  }
  results.insert(results.end(), last_states.begin(), last_states.end());
  return mx::concatenate(results, 0);
}

}  // namespace

mx::array recurrence(const ir::Node& node, Call& call) {
  const bool is_paged = node.is<ir::PagedRecurrence>();
  const bool is_delta =
      is_paged ? node.as<ir::PagedRecurrence>()->is_delta : node.as<Op>()->is_delta;
  const ir::Dims key = {node.inputs.back(), is_paged ? node.inputs[Op::kSpans] : node.inputs[0],
                        -1};
  const Spans& spans = call.shared(key, [&] { return read_spans(node, call); });
  const Arrays operands = call[std::span(node.inputs).first(Op::kSpans)];
  return can_compile_kernels() ? recur_by_kernel(operands, spans, is_delta, to_mlx(node.type.shape))
                               : recur_by_operators(operands, spans, is_delta);
}

}  // namespace envoi::mlx_device
