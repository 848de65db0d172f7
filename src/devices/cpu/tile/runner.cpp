#include "devices/cpu/tile/runner.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "devices/cpu/tile/indirect.h"

namespace envoi::cpu {
namespace {

using Kind = Operation::Kind;

bool is_whole_and_dense(const Box& piece, const Box& box, Strides strides) {
  return piece.count() == box.count() && (box.columns == 1 || strides.column == 1) &&
         (box.rows == 1 || strides.row == box.columns);
}

/// Where `piece` starts in a matrix that holds `box`.
std::int64_t position_in(const Box& box, const Box& piece, std::int64_t stride) {
  return (piece.row - box.row) * stride + piece.column - box.column;
}

/// A copy that spares the processor reading the target's cache lines first. arm64 does so unasked.
void copy_past_cache(void* to, const void* from, std::size_t bytes) {
#ifdef __x86_64__
  if ((reinterpret_cast<std::uintptr_t>(to) | bytes) % sizeof(__m128i) == 0) {
    for (std::size_t i = 0; i < bytes / sizeof(__m128i); ++i) {
      _mm_stream_si128(static_cast<__m128i*>(to) + i,
                       _mm_loadu_si128(static_cast<const __m128i*>(from) + i));
    }
    // The locked instruction that ends a thread's part in a step orders these stores.
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

template <class Visit>
void for_each_tile(const TileProgram& program, const Box& area, const Visit& visit) {
  if (area.count() <= program.capacity) {
    visit(area);
    return;
  }
  const Box shape = program.tile_for(area.columns);
  for (std::int64_t row = 0; row < area.rows; row += shape.rows) {
    for (std::int64_t column = 0; column < area.columns; column += shape.columns) {
      visit(Box{area.row + row, area.column + column, std::min(shape.rows, area.rows - row),
                std::min(shape.columns, area.columns - column)});
    }
  }
}

/// Visits rows that lie anywhere. Each may miss the cache, so the next few are kept on their way.
template <class Visit>
void for_each_row(const std::byte* source, std::span<const std::int64_t> starts,
                  std::int64_t element_bytes, std::int64_t dense_bytes, const Visit& visit) {
  constexpr std::int64_t kRowsAhead = 8;
  // The processor follows a longer row by itself.
  const std::int64_t fetched = std::min<std::int64_t>(dense_bytes, 512);
  const std::int64_t rows = std::ssize(starts);
  for (std::int64_t row = 0, ahead = 1; row < rows; ++row) {
    for (; ahead < std::min(row + kRowsAhead, rows); ++ahead) {
      for (std::int64_t offset = 0; offset < fetched; offset += kAlignment) {
        __builtin_prefetch(source + starts[ahead] * element_bytes + offset, 0, 2);
      }
    }
    visit(row, source + starts[row] * element_bytes);
  }
}

}  // namespace

TileRunner::TileRunner(const TileProgram& program, Call& call, int thread)
    : program_(program),
      call_(call),
      scratch_(call.scratch(thread, 0)),
      operands_(call.scratch<Operand>(thread, program.operands_offset)),
      addresses_(call.scratch<std::int64_t>(thread, program.addresses_offset)) {}

void TileRunner::store(const Box& area, const void* anchor, std::int64_t anchor_stride) {
  anchor_ = static_cast<const std::byte*>(anchor);
  anchor_stride_ = anchor_stride;
  anchor_area_ = area;
  for_each_tile(program_, area, [this](const Box& tile) { store_tile(tile); });
}

const void* TileRunner::evaluate(const Box& tile) {
  return compute(tile, nullptr);
}

const void* TileRunner::evaluate(const Box& area, void* spare) {
  if (area.count() <= program_.capacity) {
    return evaluate(area);
  }
  const std::size_t bytes = program_.operations[program_.result].element_bytes;
  for_each_tile(program_, area, [&](const Box& tile) {
    void* place = static_cast<std::byte*>(spare) + position_in(area, tile, area.columns) * bytes;
    if (const void* values = compute(tile, place); values != place) {
      std::memcpy(place, values, tile.count() * bytes);
    }
  });
  return spare;
}

void TileRunner::store_rows(const TileProgram::Store& store, const Box& tile) {
  const Operation& result = program_.operations[program_.result];
  const auto value_bytes = static_cast<std::int64_t>(result.element_bytes);
  const std::int64_t row_bytes = tile.columns * value_bytes;
  std::byte* target = call_.buffer(store.address.buffer);
  const auto bytes = static_cast<std::int64_t>(dtype_size(store.dtype));
  const auto store_row = [&](std::int64_t row, const std::byte* from) {
    std::byte* to = target + addresses_[row] * bytes;
    if (store.combine_row != nullptr) {
      store.combine_row(to, from, tile.columns);
    } else {
      result.copy(to, {0, store.address.column_stride}, from, {0, 1}, 1, tile.columns);
    }
  };

  // Rows that are only looked up, as an embedding bag's are, go straight to the target. Their
  // register then has room for their starts.
  const bool is_lookup = program_.sections[kVarying].size() == 1 && result.level == kVarying &&
                         !result.address.row_lookups.empty() && result.address.column_stride == 1;
  if (is_lookup && row_bytes >= static_cast<std::int64_t>(sizeof(std::int64_t))) {
    begin_tile(tile);
    auto* starts = reinterpret_cast<std::int64_t*>(scratch_ + result.offset);
    locate_rows(store.address, tile, addresses_);
    for_each_row(call_.buffer(result.address.buffer), locate_rows(result.address, tile, starts),
                 value_bytes, row_bytes, store_row);
    return;
  }
  const auto* values = static_cast<const std::byte*>(evaluate(tile));
  locate_rows(store.address, tile, addresses_);
  for (std::int64_t row = 0; row < tile.rows; ++row) {
    store_row(row, values + row * row_bytes);
  }
}

void TileRunner::store_tile(const Box& tile) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): every body has a store.
  const TileProgram::Store& store = *program_.store;
  const Operation& result = program_.operations[program_.result];
  const auto bytes = static_cast<std::int64_t>(result.element_bytes);
  std::byte* target = call_.buffer(store.address.buffer);
  if (store.combine_row != nullptr || !store.address.row_lookups.empty()) {
    store_rows(store, tile);
    return;
  }
  if (store.combine != ir::Combine::Replace || !store.address.lookups.empty()) {
    const void* values = evaluate(tile);
    scatter(*program_.kernels, store.combine, store.dtype, target,
            locate(store.address, tile, addresses_), values, tile.count());
    return;
  }

  void* place = nullptr;
  if (program_.may_compute_in_target) {
    Box piece = tile;
    const Linear at = store.address.linearize(*this, piece);
    place = is_whole_and_dense(piece, tile, at.strides) ? target + at.start * bytes : nullptr;
  }
  if (place != nullptr && program_.bypasses_cache) {
    copy_past_cache(place, evaluate(tile), tile.count() * bytes);
    return;
  }
  const auto* values = static_cast<const std::byte*>(compute(tile, place));
  if (values == place) {
    return;
  }
  cover(tile, [&](Box& piece) {
    const Linear at = store.address.linearize(*this, piece);
    result.copy(target + at.start * bytes, at.strides,
                values + position_in(tile, piece, tile.columns) * bytes, {tile.columns, 1},
                piece.rows, piece.columns);
  });
}

void TileRunner::begin_tile(const Box& tile) {
  tile_ = tile;
  stream_count_ = 0;
  if (!started_) {
    run_section(kUniform, {.columns = kBlock});
    started_ = true;
  }
  if (tile.column != columns_tile_.column || tile.columns != columns_tile_.columns ||
      tile.rows > columns_tile_.rows) {
    run_section(kByColumn, tile);
    columns_tile_ = tile;
  }
  run_section(kByRow, {tile.row, tile.column, tile.rows, 1});
}

const void* TileRunner::compute(const Box& tile, void* place) {
  begin_tile(tile);
  if (place != nullptr) {
    const std::size_t bytes = program_.operations[program_.result].element_bytes;
    expect_sequel(static_cast<const std::byte*>(place), tile.count() * bytes);
  }
  run_section(kVarying, tile, place);
  return operands_[program_.result].data;
}

void TileRunner::run_section(Level level, const Box& box, void* place) {
  for (const int id : program_.sections[level]) {
    const Operation& operation = program_.operations[id];
    const bool in_place = id == program_.result && place != nullptr &&
                          (operation.kind != Kind::Apply || box.count() % kBlock == 0);
    operands_[id] = run(operation, box,
                        in_place ? static_cast<std::byte*>(place) : scratch_ + operation.offset);
    if (level == kUniform) {
      operands_[id].mask = 0;
    }
  }
}

Operand TileRunner::run(const Operation& operation, const Box& box, std::byte* out) {
  switch (operation.kind) {
    case Kind::Apply: {
      std::array<Operand, 3> in;
      for (std::size_t i = 0; i < operation.operands.size(); ++i) {
        in[i] = operands_[operation.operands[i]];
      }
      prefetch_some();
      operation.map(out, in.data(), box.count());
      break;
    }
    case Kind::Load:
      return {load(operation, box, out)};
    case Kind::Anchor: {
      const std::byte* from =
          anchor_ + position_in(anchor_area_, box, anchor_stride_) * operation.element_bytes;
      if (box.rows == 1 || anchor_stride_ == box.columns) {
        return {from};
      }
      operation.copy(out, {box.columns, 1}, from, {anchor_stride_, 1}, box.rows, box.columns);
      break;
    }
    case Kind::Spread:
      return spread(operation, box, out);
    case Kind::Literal:
      operation.copy(out, {0, 1}, &operation.bits, {}, 1, kBlock);
      break;
    case Kind::Position:
      locate(operation.address, box, reinterpret_cast<std::int64_t*>(out));
      break;
    case Kind::InRange:
      mark_range(operation, box, out);
      break;
    case Kind::Check:
      if (std::memchr(operands_[operation.operands[0]].data, 0, box.count()) != nullptr) {
        int none = -1;
        call_.failure.compare_exchange_strong(none, operation.message);
      }
      break;
  }
  return {out};
}

const void* TileRunner::load(const Operation& operation, const Box& box, std::byte* out) {
  const Address& address = operation.address;
  const std::byte* source = call_.buffer(address.buffer);
  const auto bytes = static_cast<std::int64_t>(operation.element_bytes);
  if (!address.lookups.empty()) {
    gather(bytes, out, source, locate(address, box, addresses_), box.count());
    return out;
  }
  if (!address.row_lookups.empty()) {
    return load_rows(operation, box, out);
  }
  if (!address.column_offsets.empty()) {
    cover(box, [&](Box& piece) {
      const Linear at = address.linearize(*this, piece);
      gather_columns(bytes, out + position_in(box, piece, box.columns) * bytes, box.columns, source,
                     at, &address.column_offsets[piece.column], piece);
    });
    return out;
  }
  const void* values = out;
  cover(box, [&](Box& piece) {
    const Linear at = address.linearize(*this, piece);
    if (at.strides.column == 1 && 2 * piece.count() > box.count() &&
        (piece.rows == 1 || at.strides.row == piece.columns)) {
      expect_sequel(source + at.start * bytes, piece.count() * bytes);
    }
    if (is_whole_and_dense(piece, box, at.strides) &&
        at.start + round_up(box.count(), kBlock) <= operation.extent) {
      values = source + at.start * bytes;
    } else {
      operation.copy(out + position_in(box, piece, box.columns) * bytes, {box.columns, 1},
                     source + at.start * bytes, at.strides, piece.rows, piece.columns);
    }
  });
  return values;
}

const void* TileRunner::load_rows(const Operation& operation, const Box& box, std::byte* out) {
  const std::byte* source = call_.buffer(operation.address.buffer);
  const auto bytes = static_cast<std::int64_t>(operation.element_bytes);
  const std::int64_t stride = operation.address.column_stride;
  const std::span starts = locate_rows(operation.address, box, addresses_);
  if (box.rows == 1 && stride == 1 &&
      starts[0] + round_up(box.columns, kBlock) <= operation.extent) {
    return source + starts[0] * bytes;
  }
  const std::int64_t row_bytes = box.columns * bytes;
  for_each_row(source, starts, bytes, stride == 1 ? row_bytes : 0,
               [&](std::int64_t row, const std::byte* from) {
                 operation.copy(out + row * row_bytes, {0, 1}, from, {0, stride}, 1, box.columns);
               });
  return out;
}

Operand TileRunner::spread(const Operation& operation, const Box& box, std::byte* out) {
  const Operand& source = operands_[operation.operands[0]];
  if (box.rows == 1 && &operation != &program_.operations[program_.result]) {
    operation.copy(out, {0, 1}, source.data, {}, 1, kBlock);
    return {out, 0};
  }
  const Strides strides = {source.mask == 0 ? 0 : 1, 0};
  operation.copy(out, {box.columns, 1}, source.data, strides, box.rows, box.columns);
  return {out};
}

void TileRunner::mark_range(const Operation& operation, const Box& box, std::byte* out) {
  cover(box, [&](Box& piece) {
    const Linear at = operation.address.linearize(*this, piece);
    const bool inside = separate(at, 0, operation.extent - 1, piece);
    operation.copy(out + position_in(box, piece, box.columns), {box.columns, 1}, &inside, {},
                   piece.rows, piece.columns);
  });
}

std::int64_t* TileRunner::locate(const Address& address, const Box& box, std::int64_t* out) const {
  const Kernels& kernels = *program_.kernels;
  cover(box, [&](Box& piece) {
    const Linear at = address.linearize(*this, piece);
    for (std::int64_t row = 0; row < piece.rows; ++row) {
      std::int64_t* line = out + position_in(box, piece, box.columns) + row * box.columns;
      kernels.count_from(line, at.start + row * at.strides.row, at.strides.column, piece.columns);
    }
  });
  for (const auto [value, factor, max] : address.lookups) {
    const auto* indices = static_cast<const std::int64_t*>(operands_[value].data);
    kernels.add_lookups(out, indices, factor, max, box.count());
  }
  return out;
}

std::span<const std::int64_t> TileRunner::locate_rows(const Address& address, const Box& box,
                                                      std::int64_t* out) const {
  const Kernels& kernels = *program_.kernels;
  cover({box.row, box.column, box.rows, 1}, [&](Box& piece) {
    const Linear at = address.linearize(*this, piece);
    kernels.count_from(out + (piece.row - box.row), at.start, at.strides.row, piece.rows);
  });
  for (const auto [value, factor, max] : address.row_lookups) {
    const auto* indices = static_cast<const std::int64_t*>(operands_[value].data);
    kernels.add_lookups(out, indices, factor, max, box.rows);
  }
  return {out, static_cast<std::size_t>(box.rows)};
}

void TileRunner::expect_sequel(const std::byte* start, std::int64_t bytes) {
  if (program_.prefetch_steps > 1 && stream_count_ < streams_.size()) {
    streams_[stream_count_++] = {reinterpret_cast<std::uintptr_t>(start) + bytes,
                                 round_up(bytes / program_.prefetch_steps, kAlignment)};
  }
}

void TileRunner::prefetch_some() {
  for (Stream& stream : std::span(streams_).first(stream_count_)) {
    for (const std::uintptr_t end = stream.next + stream.bytes; stream.next < end;
         stream.next += kAlignment) {
      __builtin_prefetch(reinterpret_cast<const void*>(stream.next), 0, 2);
    }
  }
}

std::int64_t TileRunner::value(int instruction, Box& box) const {
  const int id = program_.values[instruction];
  const auto* values = static_cast<const std::int64_t*>(operands_[id].data);
  const Level level = program_.operations[id].level;
  if (level == kUniform) {
    return values[0];
  }
  box.rows = 1;
  if (level == kByRow) {
    return values[box.row - tile_.row];
  }
  box.columns = 1;
  return values[position_in(tile_, box, tile_.columns)];
}

}  // namespace envoi::cpu
