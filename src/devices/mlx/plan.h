#pragma once

#include <functional>
#include <string>
#include <vector>

#include "devices/mlx/storage.h"
#include "devices/mlx/worker.h"
#include "runtime/device.h"

namespace envoi::mlx_device {

/// Builds MLX's lazy graph from ours and evaluates it. A GPU builds and fuses it only once.
class Plan final : public runtime::Plan {
 public:
  Plan(const ir::Graph& graph, std::span<const runtime::Donation> donations, WeightCache& weights,
       Worker& worker);

  std::vector<runtime::BufferPtr> run(std::span<const runtime::BufferPtr> inputs,
                                      runtime::Stream stream) override;
  [[nodiscard]] std::size_t held_bytes() const override;
  [[nodiscard]] std::string describe() const override;

 private:
  /// From the inputs and then the constants, to the outputs and then whether each Check passed.
  [[nodiscard]] Arrays trace(const Arrays& sources) const;
  std::vector<runtime::BufferPtr> run_on_worker(std::span<const runtime::BufferPtr> inputs);
  void require_checks_pass(const Arrays& passed) const;

  ir::Graph graph_;
  Worker* worker_;
  bool on_gpu_ = false;
  std::vector<bool> is_donated_;
  std::vector<std::shared_ptr<const WeightCache::Entry>> weights_;
  /// The Constant and Literal nodes, in order. They are arguments of the traced function because
  /// MLX prints a captured scalar into its kernel's source, where -0 becomes 0.
  Arrays constants_;
  std::vector<std::string> check_messages_;
  std::function<Arrays(const Arrays&)> function_;
};

}  // namespace envoi::mlx_device
