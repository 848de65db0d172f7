#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "devices/mlx/tracer.h"
#include "devices/mlx/worker.h"
#include "runtime/device.h"

namespace envoi::mlx_device {

/// What the plans of one model share.
struct Session {
  Worker* worker = &Worker::next();
  WeightCache weights;
  /// Only the worker touches these.
  Traces traces;
  /// Of the outputs of the latest call.
  std::vector<Completion> latest;
};

/// Builds MLX's lazy graph from ours and queues it. A GPU builds and fuses most of it only once.
class Plan final : public runtime::Plan {
 public:
  Plan(const ir::Graph& graph, std::span<const runtime::Donation> donations, Session& session);

  std::vector<runtime::BufferPtr> run(std::span<const runtime::BufferPtr> inputs,
                                      runtime::Stream stream) override;
  /// Each step is evaluated alone, since MLX tells nothing of its own kernels.
  std::vector<runtime::BufferPtr> run_timed(std::span<const runtime::BufferPtr> inputs,
                                            runtime::Stream stream, Profile& profile) override;
  [[nodiscard]] std::size_t held_bytes() const override;
  [[nodiscard]] std::string describe() const override;

 private:
  /// The lazy arrays that a call needs to have computed.
  struct Results {
    /// One for each output, and then one for each write.
    Arrays arrays = {};
    /// Whether each Check passed.
    Arrays checks = {};
    /// Those of `milestones_`.
    Arrays milestones;
  };

  Results build_results(std::span<const runtime::BufferPtr> inputs, Profile* profile);
  std::vector<runtime::BufferPtr> run_on_worker(std::span<const runtime::BufferPtr> inputs,
                                                Profile* profile);
  void wait_for_readers_of_pages(std::span<const runtime::BufferPtr> inputs) const;
  [[nodiscard]] std::vector<runtime::BufferPtr> to_buffers(
      const Arrays& results, std::span<const runtime::BufferPtr> inputs) const;
  [[nodiscard]] std::string name_of(const Step& step) const;
  void require_checks_pass(const Arrays& passed) const;

  ir::Graph graph_;
  Session* session_;
  bool on_gpu_ = false;
  Schedule schedule_;
  std::optional<Tracer> tracer_;
  /// The donated inputs that MLX may take, which are all but the pools of pages.
  std::vector<ir::ValueId> donated_;
  /// The Constant and Literal nodes. They are arguments of the traced functions because MLX prints
  /// a captured scalar into its kernel's source, where -0 becomes 0.
  std::vector<std::pair<ir::ValueId, mx::array>> constants_;
  std::vector<std::string> check_messages_;
  /// The values at which a long call lets the GPU catch up.
  std::vector<ir::ValueId> milestones_;
};

}  // namespace envoi::mlx_device
