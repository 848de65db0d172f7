#include "generation/upload.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <ranges>

#include "generation/sequence_state.h"
#include "ir/value.h"

namespace envoi::generation {
namespace {

using ir::Value;
using runtime::Array;

/// Kernels want their operands aligned to so many words.
constexpr std::size_t kAlignment = 32;
constexpr std::size_t kWordBytes = sizeof(std::int64_t);

enum Symbol : std::uint8_t { kWords, kTokenWords, kChosen };

/// (mapped words, chosen tokens, memory for the result) gives the words, with their tokens known.
ir::Graph fetch_graph() {
  ir::Graph graph;
  const ir::Shape shape = {ir::Size::symbol(kWords)};
  const Value words = emit(graph, ir::Input{DType::Int64, shape});
  const Value chosen = emit(graph, ir::Input{DType::Int64, {ir::Size::symbol(kChosen)}});
  emit(graph, ir::Input{DType::Int64, shape});
  const Value is_token =
      coordinates(graph, shape, 0) < full_of_size(words, ir::Size::symbol(kTokenWords));
  const Value known = emit(ir::Gather{}, {chosen, full_like(words, -1) - words});
  graph.add_output(select(is_token & (words < full_like(words, 0)), known, words).id());
  return graph;
}

}  // namespace

runtime::BufferPtr part_of(const runtime::Buffer& buffer, std::size_t offset, std::size_t bytes) {
  return std::make_shared<runtime::Buffer>(static_cast<std::byte*>(buffer.data()) + offset, bytes,
                                           buffer.space());
}

runtime::BufferPtr MappedRing::next(runtime::Device& device, std::size_t bytes) {
  // Allocating such memory is slow, so it starts with room for most steps.
  constexpr std::size_t kLeastBytes = 1 << 18;
  runtime::BufferPtr& buffer = buffers_.at(turn_++ % buffers_.size());
  if (buffer == nullptr || buffer->bytes() < bytes) {
    buffer = device.allocate_mapped(std::bit_ceil(std::max(bytes, kLeastBytes)));
  }
  return part_of(*buffer, 0, bytes);
}

const runtime::Stage& Upload::fetch_stage() {
  if (!fetch_) {
    runtime::Device& device = executor_.device();
    const std::vector<runtime::Donation> donations(device.space() == Space::Host ? 0 : 1, {2, 0});
    fetch_.emplace(make_stage(fetch_graph(), donations, device)).specializes = false;
  }
  return *fetch_;
}

void Upload::clear() {
  tokens_.clear();
  others_.clear();
  token_handles_.clear();
  filled_in_.clear();
}

std::size_t Upload::append(std::vector<std::int64_t>& words, std::span<const std::byte> bytes) {
  const std::size_t start = words.size();
  words.resize(start + (bytes.size() / kWordBytes / kAlignment + 1) * kAlignment);
  std::memcpy(&words[start], bytes.data(), bytes.size());
  return start;
}

Upload::Handle Upload::add_tokens(std::span<const Token> tokens, ir::Dims dims) {
  const std::size_t offset = append(tokens_, std::as_bytes(tokens));
  return token_handles_.emplace_back(Handle{DType::Int64, std::move(dims), true, offset});
}

void Upload::fill_in_tokens(const Array& chosen) {
  for (const Handle& handle : token_handles_) {
    const std::int64_t count = ir::product(handle.dims);
    const std::span<const Token> tokens = std::span(tokens_).subspan(handle.offset, count);
    const std::int64_t rows = chosen.layout.dims[0];
    const auto each_row = std::views::iota(std::int64_t{0}, rows);
    if (std::ranges::equal(tokens, each_row, {}, {}, pending_token)) {
      filled_in_[handle.offset] = chosen.buffer;
    } else if (std::ranges::min(tokens) < 0) {
      const Array source{DType::Int64, {{count}}, (*this)[handle].buffer};
      const ir::Bindings sizes = {count, count, rows};
      filled_in_[handle.offset] =
          executor_.run(fetch_stage(), {source, chosen, source}, {sizes}, nullptr).at(0).buffer;
    }
  }
}

void Upload::send(const Array& chosen) {
  runtime::Device& device = executor_.device();
  if (device.space() == Space::Host) {
    if (chosen.buffer != nullptr) {
      fill_in_tokens(chosen);
    }
    return;
  }
  const std::int64_t words = std::ssize(tokens_) + std::ssize(others_);
  const std::size_t bytes = words * kWordBytes;
  const Array source{DType::Int64, {{words}}, mapped_.next(device, bytes)};
  auto* const start = static_cast<std::int64_t*>(source.buffer->data());
  std::ranges::copy(others_, std::ranges::copy(tokens_, start).out);
  // Its address stays, so that no kernel of a recorded graph has to be told of another.
  if (fetched_ == nullptr || fetched_->bytes() < bytes) {
    fetched_ = device.allocate(std::bit_ceil(bytes), nullptr);
  }
  const Array target{DType::Int64, {{words}}, part_of(*fetched_, 0, bytes)};
  const Array& known = chosen.buffer == nullptr ? source : chosen;
  const ir::Bindings sizes = {words, std::ssize(tokens_), known.layout.dims[0]};
  const Array result =
      executor_.run(fetch_stage(), {source, known, target}, {sizes}, nullptr).at(0);
  if (result.buffer != target.buffer) {
    device.copy(*target.buffer, *result.buffer, nullptr);
  }
}

Array Upload::operator[](const Handle& handle) const {
  const std::size_t bytes = ir::product(handle.dims) * dtype_size(handle.dtype);
  if (fetched_ != nullptr) {
    const std::size_t word = handle.offset + (handle.has_tokens ? 0 : tokens_.size());
    return {handle.dtype, {handle.dims}, part_of(*fetched_, word * kWordBytes, bytes)};
  }
  if (const auto known = filled_in_.find(handle.offset);
      handle.has_tokens && known != filled_in_.end()) {
    return {handle.dtype, {handle.dims}, known->second};
  }
  const std::int64_t& first = (handle.has_tokens ? tokens_ : others_)[handle.offset];
  return {handle.dtype,
          {handle.dims},
          std::make_shared<runtime::Buffer>(const_cast<std::int64_t*>(&first), bytes, Space::Host)};
}

}  // namespace envoi::generation
