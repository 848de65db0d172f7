#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <map>
#include <sstream>
#include <string>
#include <string_view>
#include <unordered_map>

#include "devices/cuda/generate/launch.h"
#include "devices/cuda/gpu.h"
#include "fusion/schedule.h"
#include "ir/bounds.h"
#include "ir/conditions.h"
#include "ir/division.h"

namespace envoi::cuda {

struct Grid {
  ir::Size blocks = 1;
  int threads = 1;
  std::int64_t shared_bytes = 0;
  /// The compiler leaves registers for so many blocks on one multiprocessor.
  int resident_blocks = 1;
  int cluster_blocks = 1;
};

/// Collects the definitions that a file in kernels/ expects before it.
class KernelWriter {
 public:
  KernelWriter(const fusion::Schedule& schedule, const Gpu& gpu, ir::Conditions& conditions)
      : schedule_(schedule), gpu_(gpu), conditions_(conditions) {}

  [[nodiscard]] const fusion::Schedule& schedule() const { return schedule_; }

  [[nodiscard]] const Gpu& gpu() const { return gpu_; }

  template <class... Parts>
  void line(const Parts&... parts) {
    (definitions_ << ... << parts) << '\n';
  }

  // Constants, at namespace or class scope.
  void number(std::string_view name, std::int64_t value);
  void flag(std::string_view name, bool value);
  void real(std::string_view name, double value);
  void alias(std::string_view name, DType dtype);
  /// A macro for `#if`.
  void condition(std::string_view name, bool value);

  /// An expression for a size as an index. Unless that is a literal it reads an argument, and so
  /// needs `arguments` in scope.
  std::string size_text(const ir::Size& value);
  /// The same for a positive size that is only divided by, which then takes no division.
  std::string divisor_text(const ir::Size& value);
  /// An expression that reads even a literal from an argument, so that it is no part of the source.
  std::string passed(const ir::Size& value);
  std::string passed_divisor(const ir::Size& value);
  /// From here on, literal sizes are passed too, so that steps which differ only in them have one
  /// source, and are compiled once.
  void pass_sizes() { passes_sizes_ = true; }
  /// The same for only where a prologue or body finds its rows: in a Concat, or by themselves.
  void pass_pitches() { passes_pitches_ = true; }
  [[nodiscard]] bool passes_pitches() const { return passes_pitches_; }

  /// These name such expressions at namespace scope.
  void size(std::string_view name, const ir::Size& value);
  void divisor(std::string_view name, const ir::Size& value);
  /// Defines the static function `name(arguments)`, which gives an expression, at class scope.
  void accessor(std::string_view name, const std::string& expression);

  /// Defines the type Number, and `identity()` and `combine(a, b)` for a reduction of it.
  void reduction(ir::Reduction kind, DType dtype);

  /// Indices are 32 bits wide unless one may reach a magnitude that needs more.
  void reach(const ir::Size& magnitude);

  /// Adds the argument `name`, which points to the first element of `view`.
  void operand(std::string_view name, const fusion::View& view);
  /// Adds an entry to the kernel's second parameter, `maps`, for the latest operand.
  void map(TensorMap map);
  /// Adds the arguments `workspace` and `counters`.
  void scratch(const ir::Size& bytes);
  /// These give an expression for a pointer, and add its argument if that is new.
  std::string buffer(fusion::BufferId id);
  std::string faults();
  std::string failed();

  /// The kernel `name`, which calls the `run` of kernels/`file`.
  [[nodiscard]] Launch finish(std::string_view name, std::string_view file, const Grid& grid) const;

 private:
  [[nodiscard]] bool is_passed(std::int64_t literal) const;
  void argument(std::string_view type, std::string_view name, const Address& address);

  const fusion::Schedule& schedule_;
  const Gpu& gpu_;
  ir::Conditions& conditions_;
  std::ostringstream members_;
  std::ostringstream definitions_;
  std::vector<Address> addresses_;
  std::vector<TensorMap> maps_;
  std::map<fusion::BufferId, std::string> buffer_names_;
  bool passes_sizes_ = false;
  bool passes_pitches_ = false;
  bool has_faults_ = false;
  bool has_failed_ = false;
  std::unordered_map<ir::Size, std::string, ir::SizeHash> size_texts_;
  std::unordered_map<ir::Size, std::string, ir::SizeHash> divisor_texts_;
  ir::Size workspace_bytes_ = 0;
  bool needs_wide_indices_ = false;
};

/// An expression for the value with these bits.
std::string literal_text(DType dtype, std::uint64_t bits);

constexpr std::int64_t divide_up(std::int64_t count, std::int64_t divisor) {
  return (count + divisor - 1) / divisor;
}

inline ir::Size divide_up(const ir::Size& count, std::int64_t divisor) {
  return floor_divide(count + (divisor - 1), divisor);
}

/// The first power of two from `count`, within bounds that are powers of two.
inline int power_of_two(std::int64_t count, std::int64_t low, std::int64_t high) {
  return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(std::clamp(count, low, high))));
}

/// A number for a heuristic to go by, of a size that is never 0.
inline std::int64_t typical(const ir::Size& size) {
  return std::max<std::int64_t>(estimate(size), 1);
}

constexpr std::int64_t round_up(std::int64_t count, std::int64_t multiple) {
  return divide_up(count, multiple) * multiple;
}

}  // namespace envoi::cuda
