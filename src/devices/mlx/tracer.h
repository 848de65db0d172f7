#pragma once

#include <functional>
#include <list>
#include <vector>

#include "devices/mlx/steps.h"

namespace envoi::mlx_device {

/// Builds a step's array, without tracing it.
void build(const Step& step, Call& call);

/// Builds a schedule's arrays with `mlx::core::compile`, which traces once and fuses elementwise
/// operators. It compiles the pieces between the untraced steps.
class Tracer {
 public:
  explicit Tracer(const Schedule& schedule);

  void build_all(Call& call);

 private:
  /// The steps from `first` to `end`. An untraced step is a piece of its own, with no function.
  struct Piece {
    std::size_t first;
    std::size_t end;
    std::vector<ir::ValueId> inputs = {};
    std::vector<ir::ValueId> outputs = {};
    std::function<Arrays(const Arrays&)> function = nullptr;
    bool is_checked = false;
  };

  [[nodiscard]] Piece compile(std::size_t first, std::size_t end) const;

  std::span<const Step> steps_;
  /// The last step that reads each value. A result is read after all of them.
  std::vector<std::size_t> last_uses_;
  std::list<Piece> pieces_;
};

}  // namespace envoi::mlx_device
