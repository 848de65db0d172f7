#pragma once

#include <optional>

#include "devices/mlx/call.h"

/// Attention by MLX's fused kernels, and in float32 where it has none.
namespace envoi::mlx_device {

/// Which keys each query sees.
struct Sight {
  /// The last query lines up with the last key.
  bool is_causal = false;
  /// With `is_causal`, a query sees only the last so many. 0 is no limit.
  int window = 0;
  /// It broadcasts to [B, H, L, S].
  std::optional<mx::array> mask = std::nullopt;
};

/// For the last `queries` of `keys` positions, the first of which is in the first query's window.
Sight causal_sight(int queries, int keys, std::int64_t window);

/// The same as a mask, which is what attention with a soft cap needs.
Sight as_mask(const Sight& sight, int queries, int keys);

/// (q [B, H, L, D], k [B, G, S, D], v [B, G, S, E], optional sinks [H]) gives [B, H, L, E], maybe
/// in float32.
mx::array attend(const Arrays& operands, double scale, const Sight& sight, double soft_cap = 0);

/// The mask may have size 1 along the axes where it repeats.
mx::array attention(const ir::Attention& op, const Arrays& operands);

/// It reads the positions on the host, and gives MLX only the keys that they reach.
mx::array cached_attention(const ir::Node& node, Call& call);

}  // namespace envoi::mlx_device
