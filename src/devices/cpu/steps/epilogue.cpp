#include "devices/cpu/steps/epilogue.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "devices/cpu/steps/float_view.h"

namespace envoi::cpu {
namespace {

using bound::Instruction;
using Kind = Instruction::Kind;

/// The position of the one instruction that uses `value`, if it does so once. Else -1.
int only_user(const bound::Kernel& body, int value) {
  int user = -1;
  std::int64_t uses = 0;
  for (int id = value + 1; id < std::ssize(body.code); ++id) {
    if (const std::int64_t count = std::ranges::count(body.code[id].operands, value); count > 0) {
      uses += count;
      user = id;
    }
  }
  return uses == 1 ? user : -1;
}

std::optional<float> bound(const Instruction& instruction) {
  const auto value = std::bit_cast<float>(static_cast<std::uint32_t>(instruction.bits));
  const bool usable = instruction.kind == Kind::Literal && !std::isnan(value);
  return usable ? std::optional(value) : std::nullopt;
}

}  // namespace

Epilogue::Epilogue(const bound::Kernel& body, Support support, Planner& planner, bool narrows)
    : kernels_(&planner.kernels), narrows_(narrows) {
  const auto is_anchor = [](const Instruction& code) { return code.kind == Kind::Anchor; };
  int value = static_cast<int>(std::ranges::find_if(body.code, is_anchor) - body.code.begin());
  if (std::ranges::count_if(body.code, is_anchor) != 1) {
    rest_.emplace(body, planner);
    return;
  }
  int user = only_user(body, value);
  while (user >= 0 && absorb(body, value, body.code[user], support, planner)) {
    value = user;
    user = only_user(body, value);
  }

  if (user >= 0 && body.code[user].kind == Kind::Cast && ir::is_half(body.code[user].storage)) {
    rounding_ = body.code[user].storage;
    user = only_user(body, user);
  }
  const Instruction& store = body.code.back();
  const bool rounds_twice = rounding_ == DType::Float16 && store.storage == DType::BFloat16;
  if (user + 1 == std::ssize(body.code) && can_access(store) && !rounds_twice &&
      store.combine == ir::Combine::Replace) {
    target_ = rows_of(store, body.columns);
  }
  if (target_ && target_->is_narrow) {
    rounding_ = DType::Float32;
  }
  if (!target_) {
    bound::Kernel rest = body;
    rest.code[value] = {.kind = Kind::Anchor};
    rest_.emplace(rest, planner);
  }
}

std::optional<Epilogue::Rows> Epilogue::rows_of(const Instruction& access, std::int64_t columns) {
  if (!access.index.is_affine() || (columns > 1 && access.index.stride(fusion::kColumn) != 1)) {
    return std::nullopt;
  }
  return Rows{access.buffer, access.index.constant(), access.index.stride(fusion::kRow).value_or(0),
              access.storage == DType::BFloat16};
}

bool Epilogue::can_access(const Instruction& access) const {
  return access.storage == DType::Float32 || (narrows_ && access.storage == DType::BFloat16);
}

bool Epilogue::absorb(const bound::Kernel& body, int value, const Instruction& user,
                      Support support, Planner& planner) {
  using Op = ir::ElementOp;
  if (narrows_ && user.kind == Kind::Cast && user.storage == DType::BFloat16 && !addend_ &&
      low_ == -kInfinity && high_ == kInfinity) {
    rounds_before_addend_ = true;
    return true;
  }
  if (user.kind != Kind::Apply || user.operands.size() < 2 || support < Support::Clamp ||
      high_ != kInfinity) {
    return false;
  }
  const Instruction& other = body.code[user.operands[user.operands[0] == value ? 1 : 0]];
  const std::optional<float> limit = bound(other);
  if (user.op == Op::Multiply) {
    return limit == 1.0F;
  }
  if (user.op == Op::Minimum && limit) {
    high_ = *limit;
    return true;
  }
  if (low_ != -kInfinity) {
    return false;
  }
  if (user.op == Op::Maximum && limit) {
    low_ = *limit;
    return true;
  }
  if (user.op == Op::Clip && user.operands[0] == value && limit) {
    const std::optional<float> high = bound(body.code[user.operands[2]]);
    if (high) {
      low_ = *limit;
      high_ = *high;
    }
    return high.has_value();
  }

  const bool adds_load = user.op == Op::Add && other.kind == Kind::Load;
  const std::optional<Rows> rows = adds_load ? rows_of(other, body.columns) : std::nullopt;
  if (!rows || addend_) {
    return false;
  }
  const ir::WeightPtr& weight = planner.weight(rows->buffer);
  if (support >= Support::Bias && bias_ == nullptr && !rounds_before_addend_ && weight &&
      rows->stride == 0) {
    bias_ = constant_floats(weight, planner) + rows->offset;
    return true;
  }
  if (support >= Support::Addend && can_access(other)) {
    planner.use(rows->buffer);
    addend_ = rows;
    return true;
  }
  return false;
}

void Epilogue::reserve(std::int64_t count, Planner& planner) {
  staged_ = rest_ ? planner.each_thread.reserve(count * sizeof(float)) : 0;
}

Epilogue::Writer::Writer(const Epilogue& epilogue, Call& call, int thread)
    : epilogue_(epilogue), call_(call), staged_(call.scratch<float>(thread, epilogue.staged_)) {
  if (epilogue.rest_) {
    rest_.emplace(*epilogue.rest_, call, thread);
  }
}

Destination Epilogue::Writer::open(const Box& block, std::int64_t place) const {
  Destination out{staged_ + place, block.columns};
  if (const auto& target = epilogue_.target_) {
    out = {target->at<float>(call_, block), target->stride};
    out.narrow_data = target->at<std::uint16_t>(call_, block);
  }
  if (epilogue_.bias_ != nullptr) {
    out.bias = epilogue_.bias_ + block.column;
  }
  if (const auto& addend = epilogue_.addend_) {
    out.addend = addend->at<float>(call_, block);
    out.narrow_addend = addend->at<std::uint16_t>(call_, block);
    out.addend_stride = addend->stride;
  }
  out.rounds = epilogue_.rounds_before_addend_;
  out.low = epilogue_.low_;
  out.high = epilogue_.high_;
  return out;
}

void Epilogue::Writer::close(const Box& block, std::int64_t place) {
  if (rest_) {
    rest_->store(block, staged_ + place, block.columns);
  } else if (epilogue_.rounding_ != DType::Float32) {
    epilogue_.kernels_->round(epilogue_.rounding_, open(block), block.rows, block.columns);
  }
}

}  // namespace envoi::cpu
