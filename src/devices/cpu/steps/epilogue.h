#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>

#include "devices/cpu/step.h"
#include "devices/cpu/tile/runner.h"

namespace envoi::cpu {

/// The body of a step whose anchor is computed in blocks of float32. The kernel does as much of it
/// as it can in registers, and a tile program does the rest while the block is still in the cache.
class Epilogue {
 public:
  /// What the kernel's Destination may hold. Each includes those before it.
  enum class Support : std::uint8_t { Store, Clamp, Bias, Addend };

  /// `narrows` says that the kernel heeds the parts of a Destination that are for bfloat16.
  Epilogue(const bound::Kernel& body, Support support, Planner& planner, bool narrows = false);

  /// Makes room for blocks of up to so many elements.
  void reserve(std::int64_t count, Planner& planner);

  [[nodiscard]] double cycles_per_element() const { return rest_ ? rest_->cycles_per_element : 0; }

  /// One thread's use of it.
  class Writer {
   public:
    Writer(const Epilogue& epilogue, Call& call, int thread);

    /// Where the kernel is to put a block of the body's grid. Blocks that are open at the same
    /// time each have their own `place`, in elements, in the room that was reserved.
    [[nodiscard]] Destination open(const Box& block, std::int64_t place = 0) const;
    /// Follows the kernel.
    void close(const Box& block, std::int64_t place = 0);

   private:
    const Epilogue& epilogue_;
    Call& call_;
    float* staged_;
    std::optional<TileRunner> rest_;
  };

 private:
  /// Rows of neighbouring elements in a buffer, which are float32 or else bfloat16.
  struct Rows {
    fusion::BufferId buffer;
    std::int64_t offset;
    std::int64_t stride;
    bool is_narrow;

    /// Null unless T is their type.
    template <class T>
    [[nodiscard]] T* at(const Call& call, const Box& block) const {
      if (is_narrow == std::is_same_v<T, float>) {
        return nullptr;
      }
      return call.buffer<T>(buffer) + offset + block.row * stride + block.column;
    }
  };

  static std::optional<Rows> rows_of(const bound::Instruction& access, std::int64_t columns);
  [[nodiscard]] bool can_access(const bound::Instruction& access) const;
  bool absorb(const bound::Kernel& body, int value, const bound::Instruction& user, Support support,
              Planner& planner);

  const Kernels* kernels_;
  bool narrows_;
  const float* bias_ = nullptr;
  bool rounds_before_addend_ = false;
  std::optional<Rows> addend_;
  float low_ = -kInfinity;
  float high_ = kInfinity;
  /// Exactly one of these two is set.
  std::optional<Rows> target_;
  std::optional<TileProgram> rest_;
  /// The type to whose values the target is rounded.
  DType rounding_ = DType::Float32;
  std::size_t staged_ = 0;
};

}  // namespace envoi::cpu
