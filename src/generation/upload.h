#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "envoi/generation.h"
#include "runtime/executor.h"

namespace envoi::generation {

/// Part of a buffer, which the caller keeps alive.
runtime::BufferPtr part_of(const runtime::Buffer& buffer, std::size_t offset, std::size_t bytes);

/// Mapped memory for each of the two steps that can be in flight.
class MappedRing {
 public:
  /// So many bytes of the buffer that the step before the last one had.
  runtime::BufferPtr next(runtime::Device& device, std::size_t bytes);

 private:
  std::array<runtime::BufferPtr, 2> buffers_;
  std::size_t turn_ = 0;
};

/// The small arrays that describe a step, on their way to the device.
///
/// The device fills in the pending tokens, so the host queues a step without waiting for the one
/// before it. On a GPU with memory of its own, the same kernel fetches all from mapped memory.
class Upload {
 public:
  struct Handle {
    DType dtype;
    ir::Dims dims;
    bool has_tokens;
    std::size_t offset;
  };

  explicit Upload(runtime::Executor& executor) : executor_(executor) {}

  void clear();
  /// They may be pending.
  Handle add_tokens(std::span<const Token> tokens, ir::Dims dims);

  template <class Number>
  Handle add(DType dtype, const std::vector<Number>& numbers, ir::Dims dims) {
    return {dtype, std::move(dims), false, append(others_, std::as_bytes(std::span(numbers)))};
  }

  /// `chosen` holds the tokens of the latest step that chose any, or has no buffer.
  void send(const runtime::Array& chosen);

  /// Valid until the next `clear`.
  [[nodiscard]] runtime::Array operator[](const Handle& handle) const;

 private:
  static std::size_t append(std::vector<std::int64_t>& words, std::span<const std::byte> bytes);
  const runtime::Stage& fetch_stage();
  void fill_in_tokens(const runtime::Array& chosen);

  runtime::Executor& executor_;
  std::vector<std::int64_t> tokens_;
  std::vector<std::int64_t> others_;
  std::vector<Handle> token_handles_;
  /// Made when it is first needed.
  std::optional<runtime::Stage> fetch_;
  /// In the host's space: the lists that had pending tokens, by their offsets.
  std::map<std::size_t, runtime::BufferPtr> filled_in_;
  /// These are for any other space.
  MappedRing mapped_;
  runtime::BufferPtr fetched_;
};

}  // namespace envoi::generation
