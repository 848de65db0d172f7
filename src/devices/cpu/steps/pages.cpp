#include "devices/cpu/steps/pages.h"

#include <cstring>

namespace envoi::cpu {

Span::Span(const bound::Step& step, const Call& call, std::int64_t number) {
  const auto row = [&](ir::PagedAttention::Operand operand) {
    const bound::View& view = step.operands[operand];
    return call.buffer<std::int64_t>(view.buffer) + view.offset + number * view.strides[0];
  };
  const std::int64_t* numbers = row(ir::PagedAttention::kSpans);
  first_token = numbers[0];
  count = numbers[1];
  first_position = numbers[2];
  pages = row(ir::PagedAttention::kTable);
}

PagedRows::PagedRows(const bound::Step& step, Operand rows, Operand scales, const Kernels& kernels)
    : kernels_(kernels),
      rows_(step.operands[rows]),
      scales_(rows_.dtype == DType::Int8 ? &step.operands[scales] : nullptr) {}

std::int64_t PagedRows::row_of(const Span& span, std::int64_t group, std::int64_t position) const {
  const std::int64_t page_size = rows_.dims[2];
  return (span.pages[position / page_size] * rows_.dims[1] + group) * page_size +
         position % page_size;
}

const std::byte* PagedRows::address(const Call& call, std::int64_t row) const {
  return call.buffer(rows_.buffer) + (rows_.offset + row * size()) * dtype_size(rows_.dtype);
}

FloatRows PagedRows::read(const Call& call, const Span& span, std::int64_t group, Range positions,
                          float* spare) const {
  const std::int64_t row = row_of(span, group, positions.begin);
  const void* stored = address(call, row);
  if (rows_.dtype == DType::Float32) {
    return {static_cast<const float*>(stored), size(), positions.size(), size()};
  }
  if (scales_ == nullptr) {
    widen(kernels_, spare, stored, rows_.dtype, positions.size() * size());
  } else {
    const cpu::Operand codes{stored};
    kernels_.cast(rows_.dtype, DType::Float32)(spare, &codes, positions.size() * size());
    kernels_.scale_rows({spare, size()},
                        call.buffer<float>(scales_->buffer) + scales_->offset + row,
                        positions.size(), size());
  }
  return {spare, size(), positions.size(), size()};
}

void PagedRows::copy(const Call& call, const Span& span, std::int64_t group, Range positions,
                     float* to) const {
  while (positions.size() > 0) {
    const Range part = in_first_page(positions);
    if (const float* rows = read(call, span, group, part, to).data; rows != to) {
      std::memcpy(to, rows, part.size() * size() * sizeof(float));
    }
    to += part.size() * size();
    positions.begin = part.end;
  }
}

void PagedRows::announce(const Call& call, const Span& span, std::int64_t group,
                         std::int64_t position) const {
  constexpr int kLineBytes = 64;
  constexpr int kBytes = 1024;
  const std::byte* start = address(call, row_of(span, group, position));
  for (int offset = 0; offset < kBytes; offset += kLineBytes) {
    __builtin_prefetch(start + offset);
  }
}

}  // namespace envoi::cpu
