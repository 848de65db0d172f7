#include "devices/mlx/call.h"

#include <mlx/ops.h>

namespace envoi::mlx_device {
namespace {

struct Place {
  ir::ValueId input;
  std::int64_t offset;
};

std::optional<Place> find_place(const ir::Graph& graph, ir::ValueId id) {
  std::int64_t offset = 0;
  for (; !graph[id].is<ir::Input>(); id = graph[id].inputs[0]) {
    const ir::Node& node = graph[id];
    const auto* slice = node.as<ir::Slice>();
    if (slice != nullptr && slice->axis == 0 && slice->step == 1) {
      offset += node.type.count() / slice->length.value() * slice->start.value();
    } else if (!node.is<ir::Reshape>()) {
      return std::nullopt;
    }
  }
  return Place{id, offset};
}

}  // namespace

bool lies_in_input(const ir::Graph& graph, ir::ValueId id) {
  return find_place(graph, id).has_value();
}

ArrayBuffer* Call::own_input(ir::ValueId id) const {
  return dynamic_cast<ArrayBuffer*>(inputs_[id].get());
}

const mx::array& Call::operator[](ir::ValueId id) {
  std::optional<mx::array>& value = values_[id];
  if (value) {
    return *value;
  }
  const mx::Shape shape = to_mlx(graph_[id].type.shape);
  const mx::Dtype dtype = to_mlx(graph_[id].type.dtype);
  const ArrayBuffer* ours = own_input(id);
  return value.emplace(ours != nullptr ? ours->view(shape, dtype)
                                       : copy_to_mlx(inputs_[id]->data(), shape, dtype));
}

Arrays Call::operator[](std::span<const ir::ValueId> ids) {
  Arrays arrays;
  arrays.reserve(ids.size());
  for (const ir::ValueId id : ids) {
    arrays.push_back((*this)[id]);
  }
  return arrays;
}

std::span<const std::int64_t> Call::read(ir::ValueId id) {
  const auto count = static_cast<std::size_t>(graph_[id].type.count());
  if (const std::optional<Place> place = find_place(graph_, id)) {
    return {static_cast<const std::int64_t*>(inputs_[place->input]->data()) + place->offset, count};
  }
  return shared({id}, [&] {
    mx::array dense = mx::contiguous((*this)[id]);
    dense.eval();
    const std::int64_t* first = dense.data<std::int64_t>();
    return std::vector<std::int64_t>(first, first + count);
  });
}

}  // namespace envoi::mlx_device
