#include "devices/mlx/tracer.h"

#include <mlx/compile.h>
#include <mlx/primitives.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

namespace envoi::mlx_device {
namespace {

/// Metal allows a kernel 31 buffers, and a fused one takes up to 3 for its shape and strides. MLX
/// does not always keep to that.
constexpr std::size_t kMostArrays = 24;

bool has_too_wide_kernel(Arrays pending, const Arrays& inputs) {
  std::unordered_set<std::uintptr_t> seen;
  for (const mx::array& input : inputs) {
    seen.insert(input.id());
  }
  while (!pending.empty()) {
    const mx::array x = std::move(pending.back());
    pending.pop_back();
    if (!x.has_primitive() || !seen.insert(x.id()).second) {
      continue;
    }
    const bool is_fused = dynamic_cast<const mx::Compiled*>(&x.primitive()) != nullptr;
    if (is_fused && x.inputs().size() + x.siblings().size() + 1 > kMostArrays) {
      return true;
    }
    pending.insert(pending.end(), x.inputs().begin(), x.inputs().end());
  }
  return false;
}

Arrays trace(std::span<const Step> steps, const std::vector<ir::ValueId>& inputs,
             const Arrays& arguments, const std::vector<ir::ValueId>& outputs) {
  std::unordered_map<ir::ValueId, mx::array> values;
  for (std::size_t at = 0; at < inputs.size(); ++at) {
    values.emplace(inputs[at], arguments[at]);
  }
  const auto arrays_of = [&](const std::vector<ir::ValueId>& ids) {
    Arrays arrays;
    arrays.reserve(ids.size());
    for (const ir::ValueId id : ids) {
      arrays.push_back(values.at(id));
    }
    return arrays;
  };
  for (const Step& step : steps) {
    values.emplace(step.result, step.traced(arrays_of(step.operands)));
  }
  return arrays_of(outputs);
}

}  // namespace

void build(const Step& step, Call& call) {
  call.set(step.result, step.traced ? step.traced(call[step.operands]) : step.untraced(call));
}

Tracer::Tracer(const Schedule& schedule) : steps_(schedule.steps) {
  for (std::size_t at = 0; at <= steps_.size(); ++at) {
    for (const ir::ValueId id : at < steps_.size() ? steps_[at].operands : schedule.results) {
      last_uses_.resize(std::max<std::size_t>(last_uses_.size(), id + 1));
      last_uses_[id] = at;
    }
  }
  for (std::size_t first = 0; first < steps_.size(); first = pieces_.back().end) {
    std::size_t end = first;
    while (end < steps_.size() && steps_[end].traced) {
      ++end;
    }
    pieces_.push_back(end > first ? compile(first, end) : Piece{first, first + 1});
  }
}

Tracer::Piece Tracer::compile(std::size_t first, std::size_t end) const {
  Piece piece{first, end};
  const std::span<const Step> steps = steps_.subspan(first, end - first);
  std::unordered_set<ir::ValueId> known;
  for (const Step& step : steps) {
    std::ranges::copy_if(step.operands, std::back_inserter(piece.inputs),
                         [&](ir::ValueId id) { return known.insert(id).second; });
    known.insert(step.result);
    if (last_uses_[step.result] >= end) {
      piece.outputs.push_back(step.result);
    }
  }
  piece.function = mx::compile(std::function<Arrays(const Arrays&)>(
      [steps, inputs = piece.inputs, outputs = piece.outputs](const Arrays& arguments) {
        return trace(steps, inputs, arguments, outputs);
      }));
  return piece;
}

void Tracer::build_all(Call& call) {
  for (auto piece = pieces_.begin(); piece != pieces_.end();) {
    if (!piece->function) {
      build(steps_[piece++->first], call);
      continue;
    }
    const Arrays inputs = call[piece->inputs];
    const Arrays outputs = piece->function(inputs);
    const std::size_t middle = (piece->first + piece->end) / 2;
    if (!piece->is_checked && middle > piece->first && has_too_wide_kernel(outputs, inputs)) {
      pieces_.insert(std::next(piece), compile(middle, piece->end));
      *piece = compile(piece->first, middle);
      continue;
    }
    piece->is_checked = true;
    for (std::size_t at = 0; at < outputs.size(); ++at) {
      call.set(piece->outputs[at], outputs[at]);
    }
    ++piece;
  }
}

}  // namespace envoi::mlx_device
