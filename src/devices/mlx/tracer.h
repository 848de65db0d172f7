#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include "devices/mlx/steps.h"

namespace envoi::mlx_device {

/// Builds a step's array, without tracing it.
void build(const Step& step, Call& call);

struct Trace {
  std::function<Arrays(const Arrays&)> function;
  /// Whether its kernels are known to take few enough arrays.
  bool is_checked = false;
};

/// By all that a trace depends on. Tracing is most of the time of making a plan, and a model's
/// layers differ only in their weights, which are arguments.
using Traces = std::map<ir::Dims, std::weak_ptr<Trace>>;

/// Builds a schedule's arrays with `mlx::core::compile`, which traces once and fuses elementwise
/// operators. It compiles the pieces between the untraced steps.
class Tracer {
 public:
  Tracer(const ir::Graph& graph, const Schedule& schedule, Traces& traces);

  void build_all(Call& call);

 private:
  /// The steps from `first` to `end`. An untraced step is a piece of its own, with no trace.
  struct Piece {
    std::size_t first;
    std::size_t end;
    std::vector<ir::ValueId> inputs = {};
    std::vector<ir::ValueId> outputs = {};
    std::shared_ptr<Trace> trace = nullptr;
  };

  [[nodiscard]] ir::Dims key_of(const Piece& piece) const;
  [[nodiscard]] Piece compile(std::size_t first, std::size_t end) const;

  const ir::Graph& graph_;
  std::span<const Step> steps_;
  Traces& traces_;
  /// The last step that reads each value. A result is read after all of them.
  std::vector<std::size_t> last_uses_;
  std::list<Piece> pieces_;
};

}  // namespace envoi::mlx_device
