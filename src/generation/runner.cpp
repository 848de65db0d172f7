#include "generation/runner.h"

#include <unistd.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "runtime/contents.h"
#include "runtime/drivers.h"

namespace envoi::generation {
namespace {

/// Under the default budget, prefixes that no sequence holds may take so much new memory.
constexpr std::size_t kSpareBytes = std::size_t{1} << 30U;

/// A draft model's share of the budget is one in so many.
constexpr std::size_t kDraftShare = 4;
/// That of recurrent states is at most one in so many.
constexpr std::size_t kStateShare = 2;

std::size_t default_budget(const runtime::Device& device, std::size_t weight_bytes) {
  if (const std::optional<std::size_t> free = device.free_bytes()) {
    return (*free - std::min(*free, weight_bytes)) / 4 * 3;
  }
  return sysconf(_SC_PHYS_PAGES) / 4 * sysconf(_SC_PAGESIZE);
}

}  // namespace

Runner::Runner(Program program, const GeneratorOptions& options)
    : program_(std::move(program)),
      step_(program_.contents().program),
      device_name_(runtime::resolve_device(options.load.device)),
      executor_(device_name_, options.load),
      decoder_(make_decoder(options)),
      layout_(divide_budget(options)),
      upload_(executor_),
      sampler_(executor_, step_.vocabulary) {}

std::unique_ptr<Decoder> Runner::make_decoder(const GeneratorOptions& options) {
  try {
    return make_paged_decoder(step_, options.cache_dtype, executor_);
  } catch (const NotPageable& reason) {
    why_not_paged_ = reason.what();
    if (options.cache_dtype) {
      throw UnsupportedError(ir::text(
          "cache_dtype needs a paged cache, which this model cannot have: ", reason.what()));
    }
  }
  return make_dense_decoder(step_, executor_);
}

CacheLayout Runner::divide_budget(const GeneratorOptions& options) {
  CacheLayout layout = decoder_->layout();
  const std::size_t page_bytes = decoder_->page_bytes();
  const std::size_t slot_bytes = decoder_->slot_bytes();
  const std::size_t least = layout.pages_for(1) * page_bytes + slot_bytes;
  const std::size_t cache_bytes = options.cache_bytes;
  const std::size_t weight_bytes =
      program_.bytes().size() + (options.draft ? options.draft->bytes().size() : 0);
  const std::size_t whole =
      cache_bytes > 0 ? cache_bytes
                      : std::max(default_budget(executor_.device(), weight_bytes), 2 * least);
  draft_bytes_ = options.draft ? whole / kDraftShare : 0;
  const std::size_t budget = whole - draft_bytes_;
  if (budget < least) {
    throw InputError(
        ir::text("cache_bytes gives the model ", budget, " bytes, but one sequence needs ", least));
  }
  const auto count = [](std::size_t bytes, std::size_t each) {
    return static_cast<std::int64_t>(
        std::min<std::size_t>(bytes / each, std::numeric_limits<PageId>::max()));
  };
  if (slot_bytes > 0) {
    // A running sequence holds a second state while it speculates.
    const std::int64_t of_use = 2 * options.max_sequences + count(kSpareBytes, slot_bytes);
    layout.slots = 1 + std::min(count((budget - least) / kStateShare, slot_bytes), of_use);
    layout.spare_slots = cache_bytes > 0 ? layout.slots : count(kSpareBytes, slot_bytes);
  }
  layout.pages = count(budget - layout.slots * slot_bytes, page_bytes);
  layout.spare_pages =
      cache_bytes > 0 ? layout.pages : static_cast<std::int64_t>(kSpareBytes / page_bytes);
  return layout;
}

Launched Runner::launch(Batch batch) {
  decoder_->reserve(batch, layout_);
  executor_.begin_call();
  upload_.clear();
  decoder_->describe(batch, upload_);
  if (batch.rows > 0) {
    sampler_.describe(batch, upload_);
  }
  upload_.send(std::exchange(chosen_, {}));
  const runtime::Array logits = decoder_->run(batch, upload_);

  Launched step{.batch = std::move(batch)};
  if (step.batch.rows > 0) {
    chosen_ = step.choice.emplace(sampler_.run(logits, upload_)).tokens;
  }
  const auto wants_logits = [](const Span& span) { return span.request->logits; };
  if (std::ranges::any_of(step.batch.spans, wants_logits)) {
    step.logits = logits;
  }
  step.fence = executor_.device().fence(nullptr);
  return step;
}

std::vector<Output> Runner::collect(const Launched& step) {
  if (step.fence != nullptr) {
    step.fence->wait();
  }
  std::vector<Output> outputs = step.choice ? step.choice->read(step.batch) : std::vector<Output>();
  const std::size_t bytes = step_.vocabulary * sizeof(float);
  std::size_t row = 0;
  for (const Span& span : step.batch.spans) {
    for (const std::size_t end = row + span.rows; row < end; ++row) {
      if (span.request->logits) {
        outputs[row].logits.resize(step_.vocabulary);
        runtime::Buffer target(outputs[row].logits.data(), bytes, Space::Host);
        executor_.device().copy(target, *part_of(*step.logits.buffer, row * bytes, bytes), nullptr);
      }
    }
  }
  return outputs;
}

}  // namespace envoi::generation
