#pragma once

#include <any>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "devices/mlx/storage.h"
#include "ir/graph.h"

namespace envoi::mlx_device {

/// Whether a value is a dense part of an input, which the host can read without waiting for MLX.
bool lies_in_input(const ir::Graph& graph, ir::ValueId id);

/// The lazy arrays of one run of a plan, while they are being built.
class Call {
 public:
  Call(const ir::Graph& graph, std::span<const runtime::BufferPtr> inputs)
      : graph_(graph), inputs_(inputs), values_(graph.size()) {}

  [[nodiscard]] const ir::Graph& graph() const { return graph_; }

  /// An input is copied to MLX only once it is asked for.
  const mx::array& operator[](ir::ValueId id);
  Arrays operator[](std::span<const ir::ValueId> ids);
  void set(ir::ValueId id, mx::array value) { values_[id] = std::move(value); }

  /// The elements of an int64 value. Unless it lies in an input, this waits for them.
  std::span<const std::int64_t> read(ir::ValueId id);

  /// Null unless the device made that input.
  [[nodiscard]] ArrayBuffer* own_input(ir::ValueId id) const;

  /// What `make` gave for the same key earlier in the call, so that layers share masks and indices.
  template <class Make>
  const auto& shared(const ir::Dims& key, const Make& make) {
    using Made = decltype(make());
    std::any& known = shared_[{typeid(Made).hash_code(), key}];
    return known.has_value() ? std::any_cast<Made&>(known) : known.emplace<Made>(make());
  }

 private:
  const ir::Graph& graph_;
  std::span<const runtime::BufferPtr> inputs_;
  std::vector<std::optional<mx::array>> values_;
  std::map<std::pair<std::size_t, ir::Dims>, std::any> shared_;
};

}  // namespace envoi::mlx_device
