#pragma once

#include <functional>
#include <string>
#include <vector>

#include "devices/mlx/rounding.h"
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
  std::vector<runtime::BufferPtr> run_timed(std::span<const runtime::BufferPtr> inputs,
                                            runtime::Stream stream, Profile& profile) override;
  [[nodiscard]] std::size_t held_bytes() const override;
  [[nodiscard]] std::string describe() const override;

 private:
  void add_affine(const ir::Node& node, WeightCache& weights);
  [[nodiscard]] bool takes_in_matmul(const ir::Node& node) const;
  [[nodiscard]] mx::array result_of(ir::ValueId id, const Arrays& operands,
                                    const Arrays& values) const;
  /// The value of each node. Those that are not `wanted` are placeholders. With a profile each
  /// node is evaluated alone, since MLX tells nothing of its own kernels.
  [[nodiscard]] Arrays build(const Arrays& sources, const std::vector<bool>& wanted,
                             Profile* profile = nullptr) const;
  /// An array as long as the keys that cached attention may see in this call. Only its shape is
  /// used, for which a GPU traces the graph again.
  [[nodiscard]] mx::array measure_reach(const Arrays& sources) const;
  /// From the inputs, the constants and any reach, to the outputs and then whether each Check
  /// passed.
  [[nodiscard]] Arrays trace(const Arrays& sources, Profile* profile = nullptr) const;
  std::vector<runtime::BufferPtr> run_on_worker(std::span<const runtime::BufferPtr> inputs,
                                                Profile* profile);
  [[nodiscard]] std::string name_of(const ir::Node& node) const;
  void require_checks_pass(const Arrays& passed) const;

  ir::Graph graph_;
  std::vector<Rounding> roundings_;
  Worker* worker_;
  bool on_gpu_ = false;
  std::vector<bool> is_donated_;
  /// Whether each node is needed for the positions of a CachedAttention. Empty if there is none.
  std::vector<bool> feeds_positions_;
  /// The Constant and Literal nodes, and the scales and biases of each QuantizedMatmul, in order.
  /// They are arguments of the traced function because
  /// MLX prints a captured scalar into its kernel's source, where -0 becomes 0.
  Arrays constants_;
  std::vector<std::string> check_messages_;
  std::function<Arrays(const Arrays&)> function_;
};

}  // namespace envoi::mlx_device
