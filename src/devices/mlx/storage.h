#pragma once

#include <mlx/array.h>

#include <memory>
#include <optional>
#include <utility>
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

/// The end of the work that computes an array. A default one has been reached.
class Completion {
 public:
  Completion() = default;
  /// `result` has been given to `async_eval`.
  explicit Completion(const mx::array& result) : event_(result.event()) {}

  [[nodiscard]] bool is_reached() const;
  /// Throws DeviceError if the work failed.
  void wait() const;
  /// Makes MLX wait for it before another stream reads `x`.
  void attach_to(const mx::array& x) const;

 private:
  mx::Event event_;
};

/// The memory of a dense array, which MLX may still be computing.
class ArrayBuffer final : public runtime::Buffer {
 public:
  ArrayBuffer(mx::array array, std::size_t bytes);
  static std::shared_ptr<ArrayBuffer> allocate(std::size_t bytes);

  /// On MLX's CUDA build this moves the memory to where the host can reach it.
  [[nodiscard]] void* data() const override;

  [[nodiscard]] const Completion& completion() const { return completion_; }
  void set_completion(Completion completion) { completion_ = std::move(completion); }

  /// The same memory as an array.
  [[nodiscard]] mx::array view(const mx::Shape& shape, mx::Dtype dtype) const;

  /// A view that MLX takes for the only one, and so updates in place even while queued work holds
  /// the memory.
  [[nodiscard]] mx::array writable_view(const mx::Shape& shape, mx::Dtype dtype) const;

  /// Tells MLX's buffers apart, without waiting. Null once it has been donated.
  [[nodiscard]] const void* memory() const { return array_ ? array_->buffer().ptr() : nullptr; }

  /// Lets go of the memory, since MLX updates in place only what nothing else refers to.
  void donate() { array_.reset(); }

 private:
  /// Throws DeviceError if the memory was donated to a call that then failed.
  [[nodiscard]] const mx::array& contents() const;

  std::optional<mx::array> array_;
  Completion completion_;
};

using WeightCache = runtime::WeightCache<mx::array>;

/// The weight as it is, copied once for all the plans that use it.
mx::array stored(const ir::WeightPtr& weight, WeightCache& cache);

}  // namespace envoi::mlx_device
