#include "devices/cuda/arrange.h"

#include <algorithm>
#include <utility>

#include "devices/cuda/generate/element_code.h"
#include "devices/cuda/generate/kernels.h"
#include "devices/cuda/generate/weights.h"
#include "devices/cuda/route.h"
#include "ir/value.h"

namespace envoi::cuda {
namespace {

using fusion::Buffer;
using fusion::BufferId;
using fusion::Instruction;
using fusion::Step;
using fusion::View;

/// Ends a kernel by storing its last value densely.
void append_store(fusion::Kernel& kernel, BufferId buffer, DType dtype) {
  kernel.code.push_back({.kind = Instruction::Kind::Store,
                         .dtype = ir::compute_type(dtype),
                         .operands = {static_cast<int>(kernel.code.size() - 1)},
                         .storage = dtype,
                         .buffer = buffer,
                         .index = kernel.position()});
}

View permuted(View view, const ir::Dims& axes) {
  view.dims = ir::permuted(view.dims, axes);
  view.strides = ir::permuted(view.strides, axes);
  return view;
}

/// Whether all the axes but the first make one contiguous row.
bool has_dense_rows(const View& view) {
  const ir::Dims dense = ir::row_major_strides(view.dims);
  for (std::size_t axis = 1; axis < dense.size(); ++axis) {
    if (view.dims[axis] > 1 && view.strides[axis] != dense[axis]) {
      return false;
    }
  }
  return true;
}

bool adds_floats(const Instruction& instruction) {
  return instruction.kind == Instruction::Kind::Apply && instruction.op == ir::ElementOp::Add &&
         ir::is_float(instruction.dtype);
}

class Arranger {
 public:
  Arranger(fusion::Schedule& schedule, PackedWeights& weights)
      : schedule_(schedule), weights_(weights) {}

  void add(Step step) {
    std::vector<View>& operands = step.operands;
    switch (route_of(schedule_, step)) {
      case Route::Window:
      case Route::NarrowGroups:
        arrange_window(operands);
        break;
      case Route::Product:
        arrange_product(step);
        break;
      case Route::FloatProduct:
        arrange_weights(step);
        break;
      case Route::Matvec:
        copy_unless(is_in_chunks(operands[0]), operands[0]);
        arrange_weights(step);
        break;
      case Route::HalfAttention:
      case Route::QueryAttention:
        for (View& operand : std::span(operands).first(3)) {
          copy_unless(is_in_chunks(operand), operand);
        }
        break;
      case Route::Cublas:
        // A plan for one row can then share the weights.
        if (has_matvec_weights(schedule_, step)) {
          arrange_weights(step);
        }
        for (View& operand : operands) {
          copy_unless(stays_in_place(operand.buffer) && matrix_layout(operand), operand);
        }
        return add_library_step(std::move(step));
      case Route::Cudnn:
      case Route::Cufft:
        for (View& operand : operands) {
          const bool is_aligned = operand.offset * dtype_size(operand.dtype) % 16 == 0;
          copy_unless(stays_in_place(operand.buffer) && operand.is_dense() && is_aligned, operand);
        }
        return add_library_step(std::move(step));
      default:
        break;
    }
    schedule_.steps.push_back(std::move(step));
  }

 private:
  [[nodiscard]] bool stays_in_place(BufferId id) const {
    const Buffer::Kind kind = schedule_.buffers[id].kind;
    return kind == Buffer::Kind::Constant || kind == Buffer::Kind::Temporary;
  }

  BufferId add_buffer(Buffer buffer) {
    schedule_.buffers.push_back(std::move(buffer));
    return static_cast<BufferId>(schedule_.buffers.size() - 1);
  }

  void copy_unless(bool is_readable, View& view) {
    if (is_readable) {
      return;
    }
    Step copy{.result = {view.dtype, ir::to_shape(view.dims)},
              .body = view_reader(view, view.dims.size() - 1)};
    view.buffer = add_buffer({.dtype = view.dtype, .count = ir::product(view.dims)});
    view.offset = 0;
    view.strides = ir::row_major_strides(view.dims);
    append_store(copy.body, view.buffer, view.dtype);
    schedule_.steps.push_back(std::move(copy));
  }

  /// A constant with its axes stored in the order `axes`, and its rows padded to `multiple`.
  View packed(const View& original, const ir::Dims& axes, std::int64_t multiple) {
    const View view = permuted(original, axes);
    const std::int64_t pitch = round_up(ir::product(view.dims) / view.dims[0], multiple);
    if (has_dense_rows(view) && view.strides[0] == pitch && view.offset % multiple == 0 &&
        ir::product(view.dims) == view.dims[0] * pitch) {
      return original;
    }
    return permuted(repacked(view, pitch), ir::inverse_axes(axes));
  }

  View repacked(View view, std::int64_t pitch) {
    const ir::WeightPtr weight = weights_.pack(schedule_.buffers[view.buffer].weight, view, pitch);
    view.buffer = add_buffer({.kind = Buffer::Kind::Constant,
                              .dtype = view.dtype,
                              .count = weight->type.count(),
                              .weight = weight});
    view.offset = 0;
    view.strides = ir::row_major_strides(view.dims);
    view.strides[0] = pitch;
    return view;
  }

  void arrange_window(std::vector<View>& operands) {
    copy_unless(operands[0].strides.back() == 1, operands[0]);
    if (operands.size() > 1 && is_constant(schedule_, operands[1])) {
      ir::Dims channels_last = ir::identity_axes(operands[1].dims.size());
      std::ranges::rotate(channels_last, channels_last.begin() + 1);
      operands[1] = packed(operands[1], channels_last, 1);
    }
  }

  void arrange_product(Step& step) {
    View& left = step.operands[0];
    copy_unless(is_in_chunks(left) || left.dims.back() % 8 != 0, left);
    arrange_weights(step);
  }

  /// Makes the weights of each column of a product's result contiguous.
  void arrange_weights(Step& step) {
    View& right = step.operands[1];
    const bool is_matmul = step.anchor && std::holds_alternative<ir::Matmul>(*step.anchor);
    if (is_quantized(step)) {
      for (View& part : std::span(step.operands).subspan(1)) {
        const bool is_whole = part.is_dense() && part.offset == 0;
        if (!is_whole && is_constant(schedule_, part)) {
          part = repacked(part, part.dims.back());
        } else {
          copy_unless(is_whole, part);
        }
      }
    } else if (is_constant(schedule_, right)) {
      const ir::Dims axes = is_matmul ? ir::Dims{1, 0} : ir::identity_axes(right.dims.size());
      right = packed(right, axes, chunk_depth(step));
    } else {
      copy_unless(is_matmul || has_dense_rows(right), right);
    }
  }

  void add_library_step(Step step) {
    if (step.stores_anchor_directly() && stays_in_place(step.target())) {
      schedule_.steps.push_back(std::move(step));
      return;
    }
    Step epilogue{.result = step.result, .body = step.body, .scatters = step.scatters};
    // A sum may cancel all the digits that a half type would keep.
    if (std::ranges::any_of(step.body.code, adds_floats)) {
      step.result.dtype = ir::compute_type(step.result.dtype);
    }
    const DType dtype = step.result.dtype;
    const BufferId result = add_buffer({.dtype = dtype, .count = step.result.count()});
    for (Instruction& instruction : epilogue.body.code) {
      if (instruction.kind == Instruction::Kind::Anchor) {
        instruction.kind = Instruction::Kind::Load;
        instruction.storage = dtype;
        instruction.buffer = result;
        instruction.index = step.body.position();
      }
    }
    step.body.code = {{.kind = Instruction::Kind::Anchor, .dtype = ir::compute_type(dtype)}};
    step.scatters = false;
    append_store(step.body, result, dtype);
    schedule_.steps.push_back(std::move(step));
    schedule_.steps.push_back(std::move(epilogue));
  }

  fusion::Schedule& schedule_;
  PackedWeights& weights_;
};

}  // namespace

fusion::Schedule arrange(fusion::Schedule schedule, PackedWeights& weights) {
  Arranger arranger(schedule, weights);
  for (Step& step : std::exchange(schedule.steps, {})) {
    arranger.add(std::move(step));
  }
  return schedule;
}

}  // namespace envoi::cuda
