#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "devices/cpu/tile/program.h"

namespace envoi::cpu {

/// Runs a program on one thread, for the length of one step. It keeps the values that do not change
/// from tile to tile.
class TileRunner final : private Computations {
 public:
  TileRunner(const TileProgram& program, Call& call, int thread);

  /// Runs a body on an area of any size. `anchor` holds the area's first element, in memory that
  /// may be read a block too far.
  void store(const Box& area, const void* anchor = nullptr, std::int64_t anchor_stride = 0);

  /// A prologue's values on one tile. They are dense, and valid until the next call.
  const void* evaluate(const Box& tile);

  /// The same on an area of any size, for which `spare` has room. It may stay unused.
  const void* evaluate(const Box& area, void* spare);

 private:
  /// Computes the values of every level but kVarying.
  void begin_tile(const Box& tile);
  /// The result is computed in `place`, if that is given and it can be.
  const void* compute(const Box& tile, void* place);
  void run_section(Level level, const Box& box, void* place = nullptr);
  Operand run(const Operation& operation, const Box& box, std::byte* out);
  const void* load(const Operation& operation, const Box& box, std::byte* out);
  Operand spread(const Operation& operation, const Box& box, std::byte* out);
  void mark_range(const Operation& operation, const Box& box, std::byte* out);
  std::int64_t* locate(const Address& address, const Box& box, std::int64_t* out) const;
  /// Where each row starts, for an address with a `column_stride`.
  std::span<const std::int64_t> locate_rows(const Address& address, const Box& box,
                                            std::int64_t* out) const;
  const void* load_rows(const Operation& operation, const Box& box, std::byte* out);
  void store_rows(const TileProgram::Store& store, const Box& tile);
  void store_tile(const Box& tile);
  std::int64_t value(int instruction, Box& box) const override;

  /// Notes that a tile reads or writes `start`, and that the next will likely go on from there.
  void expect_sequel(const std::byte* start, std::int64_t bytes);
  void prefetch_some();

  struct Stream {
    std::uintptr_t next;
    /// How much of it is fetched before each operation.
    std::int64_t bytes;
  };

  const TileProgram& program_;
  Call& call_;
  std::byte* scratch_;
  Operand* operands_;
  std::int64_t* addresses_;
  bool started_ = false;
  Box tile_;
  /// The tile on which the values of the level kByColumn were computed.
  Box columns_tile_ = {.rows = 0};
  const std::byte* anchor_ = nullptr;
  std::int64_t anchor_stride_ = 0;
  Box anchor_area_;
  std::array<Stream, 4> streams_{};
  std::size_t stream_count_ = 0;
};

}  // namespace envoi::cpu
