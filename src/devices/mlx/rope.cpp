#include "devices/mlx/rope.h"

#include <mlx/fast.h>

#include <algorithm>
#include <span>
#include <vector>

#include "devices/mlx/operators.h"
#include "passes/matching.h"

namespace envoi::mlx_device {
namespace {

using ir::ElementOp;
using ir::Value;

/// The reshapes of a Broadcast's operand keep the order of its elements, so it is enough to know
/// along which axes that operand varies.
std::optional<Value> source_of(Value value, bool by_token, bool by_element) {
  const Value source = passes::beneath<ir::Broadcast>(value);
  ir::Shape shape(value.rank(), 1);
  shape.front() = by_token ? value.shape().front() : 1;
  shape.back() = by_element ? value.shape().back() : 1;
  const bool fits = value.rank() > 1 && source.shape() == shape;
  return fits ? std::optional(passes::beneath<ir::Reshape>(source)) : std::nullopt;
}

/// The operand of a table's cosine or sine. The table is rounded, and may have a factor of 1.
std::optional<Value> angles_of(Value table, ElementOp function) {
  table = passes::beneath<ir::Reshape, ir::Cast>(table);
  if (const auto scaled = passes::split_scale(table); scaled && scaled->factor == 1) {
    table = passes::beneath<ir::Reshape>(scaled->value);
  }
  return table.node().is(function) ? std::optional(table.input(0)) : std::nullopt;
}

bool marks_lower_half(Value flags) {
  const std::optional<Value> source = source_of(flags, false, true);
  const auto* constant = source ? source->node().as<ir::Constant>() : nullptr;
  if (constant == nullptr) {
    return false;
  }
  std::vector<std::byte> expected(constant->weight->type.count());
  std::fill_n(expected.begin(), expected.size() / 2, std::byte{1});
  const ir::Bytes bytes = constant->weight->read();
  return std::ranges::equal(expected, std::span(bytes.get(), expected.size()));
}

/// The same for sines whose lower half is negated.
std::optional<Value> angles_of_signed_sines(Value table) {
  const bool is_signed =
      table.node().is(ElementOp::Select) && table.input(1).node().is(ElementOp::Negate) &&
      table.input(1).input(0).id() == table.input(2).id() && marks_lower_half(table.input(0));
  return is_signed ? angles_of(table.input(2), ElementOp::Sin) : std::nullopt;
}

/// Whether `swapped` is x with the two halves of each row exchanged.
bool swaps_halves(Value swapped, Value x) {
  const Value flipped = passes::beneath<ir::Reshape>(swapped);
  const auto* slice = flipped.node().as<ir::Slice>();
  if (slice == nullptr || slice->step != -1 || slice->axis != flipped.rank() - 2) {
    return false;
  }
  const Value halves = flipped.input(0);
  return halves.shape() == flipped.shape() && halves.shape().end()[-2] == 2 &&
         halves.shape().back() * 2 == x.shape().back() &&
         passes::beneath<ir::Reshape>(halves).id() == passes::beneath<ir::Reshape>(x).id();
}

mx::array periods_of(const ir::Weight& frequencies) {
  const ir::Bytes bytes = frequencies.read();
  const auto* first = reinterpret_cast<const float*>(bytes.get());
  std::vector<float> periods(first, first + frequencies.type.count());
  for (float& period : periods) {
    period = 1 / period;
  }
  return copy_to_mlx(periods.data(), {to_int(std::ssize(periods))}, mx::float32);
}

/// Both tables must be of position * frequency, once for each half.
std::optional<Angles> match_angles(Value cosines, Value sines, const ir::Shape& shape) {
  const std::optional<Value> angles = angles_of(cosines, ElementOp::Cos);
  const std::optional<Value> same = angles_of_signed_sines(sines);
  if (!angles || !same || angles->id() != same->id() || angles->dtype() != DType::Float32) {
    return std::nullopt;
  }
  const Value both = passes::beneath<ir::Reshape>(*angles);
  const ir::Node& node = both.node();
  const bool is_doubled = node.is<ir::Concat>() && node.as<ir::Concat>()->axis == both.rank() - 1 &&
                          node.inputs.size() == 2 && node.inputs[0] == node.inputs[1];
  if (!is_doubled || both.shape().front() != shape.front() || both.shape().back() != shape.back()) {
    return std::nullopt;
  }
  // Written as a matmul, the product has further axes of size 1.
  const Value product = passes::beneath<ir::Reshape>(both.input(0));
  for (const auto& [left, right] : passes::operand_orders(product, ElementOp::Multiply)) {
    const std::optional<Value> positions = source_of(left, true, false);
    const Value row = passes::beneath<ir::Broadcast>(right);
    const auto* frequencies = passes::beneath<ir::Reshape>(row).node().as<ir::Constant>();
    if (positions && frequencies != nullptr && product.shape().front() == shape.front() &&
        row.shape().front() == 1 && row.node().type.elements() * 2 == shape.back() &&
        positions->node().is<ir::Cast>() && positions->input(0).dtype() == DType::Int64) {
      return Angles{cast(passes::beneath<ir::Reshape>(positions->input(0)), DType::Int32).id(),
                    periods_of(*frequencies->weight)};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Rope> RopeMatcher::match(Value value) {
  if (!value.node().is(ElementOp::Add) || !ir::is_half(value.dtype())) {
    return std::nullopt;
  }
  for (const auto& [x, cosines] : passes::operand_orders(value.input(0), ElementOp::Multiply)) {
    for (const auto& [swapped, sines] :
         passes::operand_orders(value.input(1), ElementOp::Multiply)) {
      const std::optional<Value> cosine_table = source_of(cosines, true, true);
      const std::optional<Value> sine_table = source_of(sines, true, true);
      if (!cosine_table || !sine_table || !swaps_halves(swapped, x)) {
        continue;
      }
      const auto [known, is_new] =
          angles_.try_emplace({cosine_table->id(), sine_table->id(), x.shape().back().value()});
      std::optional<Angles>& angles = known->second;
      if (is_new) {
        angles = match_angles(*cosine_table, *sine_table, x.shape());
      }
      if (angles) {
        return Rope{passes::beneath<ir::Reshape>(x).id(), *angles};
      }
    }
  }
  return std::nullopt;
}

mx::array rope(const mx::array& x, const mx::array& positions, const mx::array& periods) {
  const int tokens = to_int(static_cast<std::int64_t>(positions.size()));
  const int size = 2 * periods.shape(0);
  return mx::fast::rope(mx::reshape(to_kernel_type(x), {tokens, -1, 1, size}), size,
                        /*traditional=*/false, /*base=*/std::nullopt, /*scale=*/1,
                        mx::reshape(positions, {tokens}), periods);
}

}  // namespace envoi::mlx_device
