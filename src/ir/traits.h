#pragma once

#include <cstdint>
#include <variant>

#include "ir/ops.h"

/// What passes, fusion and devices need to know of each operator, in one table.
namespace envoi::ir {

enum class Role : std::uint8_t {
  Source,
  /// Fusion computes one element at a time, inside the kernel that needs it.
  Inlined,
  /// As Inlined, and each element is one of the only operand's.
  View,
  /// An operator that needs a kernel of its own, and reads its operands from memory.
  Anchor,
  /// An anchor whose kernel also computes its first operand.
  AnchorWithPrologue,
  /// Replaced by its recipe before any device sees it.
  Expanded,
  /// Done by the runtime, between the plans of a device.
  Host,
};

struct Traits {
  Role role;
  /// A composite: a device that has no kernel for it gets its recipe.
  bool has_recipe = false;
  /// A sum of products, which is not rounded before a bias is added.
  bool is_product = false;
  /// The first file format that can hold it.
  std::uint32_t format = 1;

  [[nodiscard]] constexpr bool is_anchor() const {
    return role == Role::Anchor || role == Role::AnchorWithPrologue;
  }
};

template <class Kind>
inline constexpr Traits kTraits = Kind::kNeedsARowInTheTableOfTraits;

// clang-format off
template <> inline constexpr Traits kTraits<Input> = {Role::Source};
template <> inline constexpr Traits kTraits<Constant> = {Role::Source};
template <> inline constexpr Traits kTraits<Literal> = {Role::Source};
template <> inline constexpr Traits kTraits<SizeValue> = {Role::Source};
template <> inline constexpr Traits kTraits<Iota> = {Role::Source};

template <> inline constexpr Traits kTraits<Elementwise> = {Role::Inlined};
template <> inline constexpr Traits kTraits<Cast> = {Role::Inlined};
template <> inline constexpr Traits kTraits<Bitcast> = {Role::Inlined};
template <> inline constexpr Traits kTraits<Check> = {Role::Inlined};
template <> inline constexpr Traits kTraits<Pad> = {Role::Inlined};
template <> inline constexpr Traits kTraits<Concat> = {Role::Inlined};
template <> inline constexpr Traits kTraits<Gather> = {Role::Inlined};
template <> inline constexpr Traits kTraits<Scatter> = {Role::Inlined};

template <> inline constexpr Traits kTraits<Reshape> = {Role::View};
template <> inline constexpr Traits kTraits<Permute> = {Role::View};
template <> inline constexpr Traits kTraits<Broadcast> = {Role::View};
template <> inline constexpr Traits kTraits<Slice> = {Role::View};
template <> inline constexpr Traits kTraits<Strided> = {Role::View};
template <> inline constexpr Traits kTraits<Roll> = {Role::View};

template <> inline constexpr Traits kTraits<Reduce> = {Role::AnchorWithPrologue};
template <> inline constexpr Traits kTraits<Scan> = {Role::AnchorWithPrologue};
template <> inline constexpr Traits kTraits<ArgSort> = {Role::AnchorWithPrologue};
template <> inline constexpr Traits kTraits<Softmax> =
    {.role = Role::AnchorWithPrologue, .has_recipe = true};
template <> inline constexpr Traits kTraits<LayerNorm> =
    {.role = Role::AnchorWithPrologue, .has_recipe = true};
template <> inline constexpr Traits kTraits<RmsNorm> =
    {.role = Role::AnchorWithPrologue, .has_recipe = true};
template <> inline constexpr Traits kTraits<TopK> =
    {.role = Role::AnchorWithPrologue, .has_recipe = true, .format = 2};
template <> inline constexpr Traits kTraits<Eliminate> =
    {.role = Role::AnchorWithPrologue, .has_recipe = true, .format = 2};

template <> inline constexpr Traits kTraits<Matmul> =
    {.role = Role::Anchor, .has_recipe = true, .is_product = true};
template <> inline constexpr Traits kTraits<QuantizedMatmul> =
    {.role = Role::Anchor, .has_recipe = true, .is_product = true};
template <> inline constexpr Traits kTraits<Convolution> =
    {.role = Role::Anchor, .has_recipe = true, .is_product = true};
template <> inline constexpr Traits kTraits<Pool> =
    {.role = Role::Anchor, .has_recipe = true};
template <> inline constexpr Traits kTraits<Attention> =
    {.role = Role::Anchor, .has_recipe = true};
template <> inline constexpr Traits kTraits<CachedAttention> =
    {.role = Role::Anchor, .has_recipe = true};
template <> inline constexpr Traits kTraits<PagedAttention> =
    {.role = Role::Anchor, .has_recipe = true};
template <> inline constexpr Traits kTraits<Distance> =
    {.role = Role::Anchor, .has_recipe = true, .format = 2};
template <> inline constexpr Traits kTraits<Fft> =
    {.role = Role::Anchor, .has_recipe = true, .format = 2};
template <> inline constexpr Traits kTraits<GatherMatmul> =
    {.role = Role::Anchor, .has_recipe = true, .is_product = true, .format = 3};
template <> inline constexpr Traits kTraits<Recurrence> = {.role = Role::Anchor, .format = 3};
template <> inline constexpr Traits kTraits<PagedRecurrence> = {Role::Anchor};

template <> inline constexpr Traits kTraits<Dequantize> = {Role::Expanded};

template <> inline constexpr Traits kTraits<ReadSize> = {Role::Host};
template <> inline constexpr Traits kTraits<Branch> = {Role::Host};
template <> inline constexpr Traits kTraits<Loop> = {Role::Host};
template <> inline constexpr Traits kTraits<Result> = {Role::Host};
// clang-format on

inline Traits traits_of(const Op& op) {
  return std::visit([]<class Kind>(const Kind& /*kind*/) { return kTraits<Kind>; }, op);
}

// A visitor names each operator that concerns it, and takes the others by one of these. It then
// fails to compile when an operator is added, until it says what to do with that one.

template <class Kind>
concept NotAnchor = !kTraits<Kind>.is_anchor();

template <class Kind>
concept NotComposite = !kTraits<Kind>.has_recipe;

}  // namespace envoi::ir
