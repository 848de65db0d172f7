// Recurrence and PagedRecurrence. A task takes some columns of one head through a span's tokens.

#include <algorithm>

#include "devices/cpu/step.h"
#include "devices/cpu/thread_pool.h"

namespace envoi::cpu {
namespace {

using Op = ir::Recurrence;

class RecurrenceStep : public Step {
 public:
  RecurrenceStep(const bound::Step& step, bool is_delta, Planner& planner)
      : step_(step),
        kernels_(planner.kernels),
        is_delta_(is_delta),
        tokens_(step.operands[Op::kValues].dims[0]),
        key_size_(step.operands[Op::kStates].dims[1]),
        heads_(step.operands[Op::kStates].dims[2]),
        value_size_(step.operands[Op::kStates].dims[3]),
        spans_(is_paged() ? step.operands[Op::kSlots].dims[0] : 1),
        threads_(planner.threads_for(
            static_cast<double>((tokens_ + spans_) * key_size_ * heads_ * value_size_) / 4)),
        state_(planner.each_thread.reserve(key_size_ * kRecurrenceColumns * sizeof(float))) {
    for (const bound::View& view : step.operands) {
      planner.use(view.buffer);
    }
  }

  void run(Call& call) const override {
    const std::int64_t parts = divide_up(value_size_, kRecurrenceColumns);
    parallel(threads_, spans_ * heads_ * parts, [&](Tasks& tasks) {
      while (const auto task = tasks.next()) {
        compute(call, call.scratch<float>(tasks.thread(), state_), *task / parts / heads_,
                *task / parts % heads_, *task % parts * kRecurrenceColumns);
      }
    });
  }

  [[nodiscard]] std::string_view method() const override { return "token by token"; }

 private:
  struct Span {
    std::int64_t first_token;
    std::int64_t count;
    bool has_state;
    std::int64_t slot;
  };

  [[nodiscard]] bool is_paged() const { return step_.operands.size() > Op::kSpans; }

  template <class T = float>
  [[nodiscard]] const T* element(const Call& call, Op::Operand operand,
                                 std::initializer_list<std::int64_t> place) const {
    const bound::View& view = step_.operands[operand];
    std::int64_t offset = view.offset;
    auto stride = view.strides.begin();
    for (const std::int64_t coordinate : place) {
      offset += coordinate * *stride++;
    }
    return call.buffer<T>(view.buffer) + offset;
  }

  [[nodiscard]] Span span_of(const Call& call, std::int64_t number) const {
    if (!is_paged()) {
      return {0, tokens_, true, 0};
    }
    const auto* fields = element<std::int64_t>(call, Op::kSpans, {number});
    return {fields[0], fields[1], fields[2] > 0,
            *element<std::int64_t>(call, Op::kSlots, {number})};
  }

  void compute(const Call& call, float* state, std::int64_t number, std::int64_t head,
               std::int64_t column) const {
    const Span span = span_of(call, number);
    const std::int64_t columns = std::min(value_size_ - column, kRecurrenceColumns);
    if (!span.has_state || columns < kRecurrenceColumns) {
      std::fill_n(state, key_size_ * kRecurrenceColumns, 0.0F);
    }
    for (std::int64_t row = 0; span.has_state && row < key_size_; ++row) {
      std::copy_n(element(call, Op::kStates, {span.slot, row, head, column}), columns,
                  state + row * kRecurrenceColumns);
    }

    const auto tokens = [&](Op::Operand operand, std::initializer_list<std::int64_t> place) {
      const std::int64_t stride = step_.operands[operand].strides[0];
      return RecurrenceRun::Tokens<const float>{element(call, operand, place), stride};
    };
    const bound::View& decay = step_.operands[Op::kDecay];
    const Strides decay_strides = {decay.dims[1] == 1 ? 0 : decay.strides[1],
                                   decay.dims[3] == 1 ? 0 : 1};
    const std::int64_t first = span.first_token;
    const std::int64_t group = head / (heads_ / step_.operands[Op::kKeys].dims[1]);
    const std::int64_t width = heads_ * value_size_;
    float* results = call.buffer<float>(step_.target()) + head * value_size_ + column;
    kernels_.recur({.tokens = span.count,
                    .key_size = key_size_,
                    .columns = columns,
                    .is_delta = is_delta_,
                    .queries = tokens(Op::kQueries, {first, group}),
                    .keys = tokens(Op::kKeys, {first, group}),
                    .values = tokens(Op::kValues, {first, head, column}),
                    .beta = tokens(Op::kBeta, {first, head}),
                    .decay = tokens(Op::kDecay, {first, 0, head, column * decay_strides.column}),
                    .decay_strides = decay_strides,
                    .results = {results + first * width, width},
                    .state = state});
    for (std::int64_t row = 0; row < key_size_; ++row) {
      std::copy_n(state + row * kRecurrenceColumns, columns,
                  results + (tokens_ + number * key_size_ + row) * width);
    }
  }

  const bound::Step& step_;
  const Kernels& kernels_;
  bool is_delta_;
  std::int64_t tokens_;
  std::int64_t key_size_;
  std::int64_t heads_;
  std::int64_t value_size_;
  std::int64_t spans_;
  int threads_;
  std::size_t state_;
};

}  // namespace

StepPtr plan_recurrence(const bound::Step& step, bool is_delta, Planner& planner) {
  return std::make_unique<RecurrenceStep>(step, is_delta, planner);
}

}  // namespace envoi::cpu
