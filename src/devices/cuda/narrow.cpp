#include "devices/cuda/narrow.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "devices/cuda/generate/weights.h"
#include "devices/cuda/route.h"

namespace envoi::cuda {
namespace {

using fusion::BufferId;
using fusion::Instruction;
using fusion::Step;

/// Whether the step is a product by constant weights, whose kernel can take them in 16 bits.
bool can_take_narrowed(const fusion::Schedule& schedule, const Step& step) {
  const Route route = route_of(step);
  if (is_gathered(step)) {
    const fusion::View& weights = step.operands[1];
    return schedule.buffers[weights.buffer].kind == fusion::BufferKind::Constant &&
           weights.dtype == DType::Float32 && suits_narrowing(weights.dims[2].value());
  }
  return (route == Route::Gemv || route == Route::FewRows || route == Route::MixedGemm) &&
         step.operands[1].dtype == DType::Float32 &&
         suits_narrowing(step.operands[1].dims[0].value());
}

bool is_lookup(const Instruction* load) {
  return std::ranges::any_of(load->index.terms(), [](const fusion::Term& term) {
    return term.atom->kind == fusion::AtomKind::Computed;
  });
}

class Narrower {
 public:
  Narrower(fusion::Schedule& schedule, PackedWeights& weights)
      : schedule_(schedule), weights_(weights) {}

  void run() {
    for (Step& step : schedule_.steps) {
      if (can_take_narrowed(schedule_, step)) {
        redirect(step.operands[1].buffer, step.operands[1].dtype);
      }
      note_uses(step);
    }
    for (const auto& [buffer, loads] : loads_) {
      // A table may be tied to a product that only other plans have.
      const bool gains = copies_.contains(buffer) || std::ranges::any_of(loads, is_lookup);
      if (gains && !operands_.contains(buffer)) {
        for (Instruction* load : loads) {
          redirect(load->buffer, load->storage);
        }
      }
    }
  }

 private:
  void note_uses(Step& step) {
    for (const fusion::View& operand : step.operands) {
      operands_.insert(operand.buffer);
    }
    if (std::optional<fusion::Kernel>& prologue = step.prologue) {
      note_loads(*prologue);
    }
    note_loads(step.body);
  }

  void note_loads(fusion::Kernel& kernel) {
    for (Instruction& instruction : kernel.code) {
      if (instruction.kind == Instruction::Kind::Load && instruction.storage == DType::Float32 &&
          schedule_.buffers[instruction.buffer].kind == fusion::BufferKind::Constant) {
        loads_[instruction.buffer].push_back(&instruction);
      }
    }
  }

  /// The original stays among the buffers, since its copy can be read only while it lives.
  void redirect(BufferId& buffer, DType& dtype) {
    const ir::WeightPtr narrowed = weights_.narrow(schedule_.buffers[buffer].weight);
    if (narrowed == nullptr) {
      return;
    }
    dtype = narrowed->type.dtype;
    const auto [copy, is_new] = copies_.try_emplace(buffer, schedule_.buffers.size());
    if (is_new) {
      schedule_.buffers.push_back({.kind = fusion::BufferKind::Constant,
                                   .dtype = dtype,
                                   .count = narrowed->type.count(),
                                   .weight = narrowed});
    }
    buffer = copy->second;
  }

  fusion::Schedule& schedule_;
  PackedWeights& weights_;
  std::map<BufferId, BufferId> copies_;
  /// What anchors read. If a float32 weight is among these, a copy for its loads would be a second.
  std::set<BufferId> operands_;
  std::map<BufferId, std::vector<Instruction*>> loads_;
};

}  // namespace

void narrow_weights(fusion::Schedule& schedule, PackedWeights& weights) {
  Narrower(schedule, weights).run();
}

}  // namespace envoi::cuda
