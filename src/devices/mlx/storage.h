#pragma once

#include <mlx/array.h>

#include <memory>
#include <optional>
#include <vector>

#include "ir/weight.h"
#include "runtime/device.h"
#include "runtime/weight_cache.h"

/// Types and memory, between Envoi and MLX. Any thread may call these.
namespace envoi::mlx_device {

namespace mx = ::mlx::core;
using Arrays = std::vector<mx::array>;

mx::Dtype to_mlx(DType dtype);

/// These throw UnsupportedError for a number beyond int32, in which MLX counts along an axis.
int to_int(std::int64_t number);
std::vector<int> to_ints(const ir::Dims& numbers);
mx::Shape to_mlx(const ir::Shape& shape);

/// A copy, in MLX's memory, of dense data.
mx::array copy_to_mlx(const void* data, const mx::Shape& shape, mx::Dtype dtype);

/// The memory of a dense, evaluated array. The host can reach it, even where a GPU computed it.
class ArrayBuffer final : public runtime::Buffer {
 public:
  ArrayBuffer(mx::array array, std::size_t bytes);
  static std::shared_ptr<ArrayBuffer> allocate(std::size_t bytes);

  /// The same memory as an array of `type`.
  [[nodiscard]] mx::array view(const ir::Type& type) const;

  /// Lets go of the memory, since MLX updates in place only what nothing else refers to.
  void donate() { array_.reset(); }

  /// Throws DeviceError if the memory was donated to a call that then failed.
  void require_contents() const;

 private:
  std::optional<mx::array> array_;
};

/// How MLX wants the groups of a quantized weight: as a scale and a bias of `dtype`, for each of
/// `repeats` smaller groups.
struct AffineForm {
  std::int64_t bits;
  std::int64_t repeats;
  DType dtype;

  [[nodiscard]] ir::Dims numbers() const { return {bits, repeats, static_cast<int>(dtype)}; }
};

using WeightCache = runtime::WeightCache<Arrays>;

/// The weight as it is, copied once for all the plans that use it.
mx::array stored(const ir::WeightPtr& weight, WeightCache& cache);

}  // namespace envoi::mlx_device
