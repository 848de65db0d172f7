#include "devices/cuda/generate/followers.h"

#include <algorithm>

#include "devices/cuda/generate/element_code.h"

namespace envoi::cuda {
namespace {

bool is_needed_elsewhere(const StepContext& context) {
  const fusion::BufferId result = context.step.target();
  const auto reads_result = [&](const fusion::Step& step) {
    return std::ranges::count(step.sources(), result) > 0;
  };
  const std::span steps(context.schedule.steps);
  const auto after = steps.subspan(&context.followers.back() + 1 - steps.data());
  return context.schedule.buffers[result].kind != fusion::BufferKind::Temporary ||
         std::ranges::any_of(after, reads_result);
}

fusion::Follower storing(const fusion::Kernel& body) {
  fusion::Instruction store = body.code.back();
  store.operands = {0};
  const fusion::Instruction result{.kind = fusion::Instruction::Kind::Anchor};
  return {.body = {body.rows, body.columns, {result, store}}};
}

}  // namespace

Followers::Followers(const StepContext& context) : body_(context.step.body) {
  if (context.followers.empty()) {
    return;
  }
  if (is_needed_elsewhere(context)) {
    followers_.push_back(storing(body_));
  }
  body_ = without_store(body_);
  for (const fusion::Step& step : context.followers) {
    std::optional<fusion::Follower> follower = as_follower(step, context.step);
    if (!follower) {
      throw ir::GraphError("A step cannot follow the one that it joins");
    }
    followers_.push_back(std::move(*follower));
  }
}

std::int64_t Followers::partner_distance() const {
  std::int64_t distance = 0;
  for (const fusion::Follower& follower : followers_) {
    distance = std::max(distance, follower.partner_distance);
  }
  return distance;
}

void Followers::write(KernelWriter& writer, int width) const {
  std::string list;
  for (std::size_t position = 0; position < followers_.size(); ++position) {
    const fusion::Follower& follower = followers_[position];
    const std::string name = ir::text("Body", position);
    write_code(writer, name, follower.body, width);
    list +=
        ir::text(position == 0 ? "" : ", ", "Follower<", name, ", ", follower.first_column / width,
                 ", ", follower.body.columns.value() / width, ">");
  }
  writer.line("#define FOLLOWERS ", list);
  writer.flag("kHasFollowers", !empty());
  writer.size("kPartnerDistance", partner_distance());
}

bool need_partners(std::span<const fusion::Step> followers, const fusion::Step& leader) {
  return std::ranges::any_of(followers, [&](const fusion::Step& step) {
    const std::optional<fusion::Follower> follower = as_follower(step, leader);
    return follower && follower->partner_distance > 0;
  });
}

}  // namespace envoi::cuda
