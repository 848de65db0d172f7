#pragma once

#include <cstdint>
#include <map>
#include <sstream>
#include <string>
#include <string_view>

#include "devices/cuda/generate/launch.h"
#include "devices/cuda/gpu.h"
#include "fusion/schedule.h"

namespace envoi::cuda {

struct Grid {
  std::int64_t blocks = 1;
  int threads = 1;
  std::int64_t shared_bytes = 0;
  /// The compiler leaves registers for so many blocks on one multiprocessor.
  int resident_blocks = 1;
  int cluster_blocks = 1;
};

/// Collects the definitions that a file in kernels/ expects before it.
class KernelWriter {
 public:
  KernelWriter(const fusion::Schedule& schedule, const Gpu& gpu) : schedule_(schedule), gpu_(gpu) {}

  [[nodiscard]] const fusion::Schedule& schedule() const { return schedule_; }

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }

  template <class... Parts>
  void line(const Parts&... parts) {
    (definitions_ << ... << parts) << '\n';
  }

  // Constants, at namespace or class scope. A size has the type of an index.
  void number(std::string_view name, std::int64_t value);
  void size(std::string_view name, std::int64_t value);
  void flag(std::string_view name, bool value);
  void real(std::string_view name, double value);
  void alias(std::string_view name, DType dtype);
  /// A macro for `#if`.
  void condition(std::string_view name, bool value);

  /// An expression that reads the size from a new argument, so that it is no part of the source.
  std::string passed(std::int64_t value);
  /// An expression for a size. With Gpu::any_size it reads a new argument, so it is not a constant
  /// and needs `arguments` in scope.
  std::string varying(std::int64_t value);
  /// Defines a macro for such an expression.
  void extent(std::string_view name, std::int64_t value);

  /// Defines the type Number, and `identity()` and `combine(a, b)` for a reduction of it.
  void reduction(ir::Reduction kind, DType dtype);

  /// Indices are 32 bits wide unless one may reach a magnitude that needs more.
  void reach(std::int64_t magnitude);

  /// Adds the argument `name`, which points to the first element of `view`.
  void operand(std::string_view name, const fusion::View& view);
  /// Adds an entry to the kernel's second parameter, `maps`, for the latest operand.
  void map(TensorMap map);
  /// Adds the arguments `workspace` and `counters`.
  void scratch(std::size_t bytes);
  /// These give an expression for a pointer, and add its argument if that is new.
  std::string buffer(fusion::BufferId id);
  std::string faults();
  std::string failed();

  /// The kernel `name`, which calls the `run` of kernels/`file`.
  [[nodiscard]] Launch finish(std::string_view name, std::string_view file, const Grid& grid) const;

 private:
  void argument(std::string_view type, std::string_view name, const Address& address);

  const fusion::Schedule& schedule_;
  const Gpu& gpu_;
  std::ostringstream members_;
  std::ostringstream definitions_;
  std::vector<Address> addresses_;
  std::vector<TensorMap> maps_;
  std::map<fusion::BufferId, std::string> buffer_names_;
  bool has_faults_ = false;
  bool has_failed_ = false;
  std::size_t workspace_bytes_ = 0;
  std::int64_t reach_ = 0;
};

/// An expression for the value with these bits.
std::string literal_text(DType dtype, std::uint64_t bits);

constexpr std::int64_t divide_up(std::int64_t count, std::int64_t divisor) {
  return (count + divisor - 1) / divisor;
}

constexpr std::int64_t round_up(std::int64_t count, std::int64_t multiple) {
  return divide_up(count, multiple) * multiple;
}

}  // namespace envoi::cuda
