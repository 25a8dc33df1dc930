#include "cuda/step_slots.hpp"

#include <algorithm>

namespace shardwise::cuda {
namespace {

/// Byte offsets of the sections of a step's description. Rows come first, as stage_step expects.
struct Sections {
  size_t sequences, header, outputs, checked, draft_rows, draft_sequences, draft_outputs, adapter_tiles, pages,
      rule_words, end;

  Sections(size_t rows, size_t sequence_count, size_t output_count, const StepSize& size) {
    const auto after = [](size_t start, size_t bytes) { return round_up<size_t>(start + bytes, 16); };
    sequences = after(0, sizeof(BatchRow) * rows);
    header = after(sequences, sizeof(Range) * sequence_count);
    outputs = after(header, sizeof(StepHeader));
    checked = after(outputs, sizeof(Output) * output_count);
    // A drafter has no more sequences than rows, and at most two outputs for each slot.
    draft_rows = after(checked, sizeof(Range) * size.draft_rows);
    draft_sequences = after(draft_rows, sizeof(DraftRow) * size.draft_rows);
    draft_outputs = after(draft_sequences, sizeof(Range) * size.draft_rows);
    adapter_tiles = after(draft_outputs, sizeof(Output) * 2 * size.slots);
    pages = after(adapter_tiles, sizeof(AdapterTile) * size.adapter_tiles);
    rule_words = after(pages, sizeof(std::byte*) * size.pages);
    end = after(rule_words, sizeof(int32_t) * size.rule_words);
  }
};

template <class T>
T* section(const Buffer& buffer, size_t offset) {
  return reinterpret_cast<T*>(buffer.data() + offset);
}

}  // namespace

StepSlots::StepSlots(MemoryLedger& ledger) : ledger_(ledger) {
  for (Slot& slot : slots_) slot.done = make_event();
}

void StepSlots::reserve(Stream& stream, const StepSize& size, int vocabulary) {
  const int slot_count = std::max(size.outputs, size.slots);
  if (const size_t bytes = round_up<size_t>(sizeof(SequenceSlot) * slot_count, 4096); bytes > sequence_bytes_) {
    Buffer grown = device_memory(bytes, Use::Workspace, ledger_);
    stream.clear(grown.data(), bytes);  // Ranks exchange them 16 bytes at a time.
    if (sequence_bytes_ > 0) {
      check(
          cudaMemcpyAsync(grown.data(), sequences_.data(), sequence_bytes_, cudaMemcpyDeviceToDevice, stream.handle()),
          "copy within the GPU");
      stream.synchronize();
    }
    sequences_ = std::move(grown);
    sequence_bytes_ = bytes;
  }
  const Sections largest(size.rows, size.rows, size.outputs, size);
  const size_t bytes = largest.end;
  raw_logits_ = device_memory(largest.end - largest.pages, Use::Workspace, ledger_);
  placed_rows_ = device_memory(sizeof(BatchRow) * size.draft_rows, Use::Workspace, ledger_);
  description_ = device_memory(bytes, Use::Workspace, ledger_);
  const size_t mask_bytes = sizeof(uint32_t) * size.mask_words;
  masks_ = device_memory(mask_bytes, Use::Workspace, ledger_);
  const size_t top_at = sizeof(Sampled) * slot_count;
  const size_t logits_at = round_up<size_t>(top_at + sizeof(TopLogit) * size.top_logits, 256);
  for (Slot& slot : slots_) {
    slot.description = pinned_memory(bytes);
    slot.masks = pinned_memory(mask_bytes);
    slot.results = {};
    slot.results = pinned_memory(logits_at + sizeof(float) * size.copies * vocabulary);
    slot.header = {.sampled = slot.results.data<Sampled>(),
                   .top_logits = section<TopLogit>(slot.results, top_at),
                   .logits = section<float>(slot.results, logits_at)};
  }
}

Step StepSlots::begin(Stream& stream, const Batch& batch, std::span<std::byte* const> page_addresses) {
  Slot& slot = slots_[begun_ % kSlots];
  slot.outputs = batch.slots();
  slot.top_logits = batch.top_logits;
  slot.header.number = number();
  const Sections at(batch.rows.size(), batch.sequences.size(), batch.outputs.size(), batch.size());
  const Buffer& host = slot.description;
  std::ranges::copy(batch.rows, host.data<BatchRow>());
  std::ranges::copy(batch.sequences, section<Range>(host, at.sequences));
  *section<StepHeader>(host, at.header) = slot.header;
  std::ranges::transform(batch.pages, section<std::byte*>(host, at.pages),
                         [&](int32_t page) { return page == kNoPage ? nullptr : page_addresses[page]; });
  std::ranges::copy(batch.rule_words, section<int32_t>(host, at.rule_words));
  std::ranges::copy(batch.adapter_tiles(), section<AdapterTile>(host, at.adapter_tiles));
  // Rule words move with the number of pages, so outputs count them from the start of the pages.
  const auto shift = static_cast<int>((at.rule_words - at.pages) / sizeof(int32_t));
  const auto shifted = [&](Output output) {
    for (Range* words : {&output.biased, &output.penalised, &output.banned, &output.additive}) {
      *words = {words->begin + shift, words->end + shift};
    }
    return output;
  };
  std::ranges::transform(batch.outputs, section<Output>(host, at.outputs), shifted);

  const Drafting& drafting = batch.drafting;
  std::ranges::copy(drafting.checked, section<Range>(host, at.checked));
  std::ranges::copy(drafting.rows, section<DraftRow>(host, at.draft_rows));
  std::ranges::copy(drafting.sequences, section<Range>(host, at.draft_sequences));
  std::ranges::transform(drafting.outputs, section<Output>(host, at.draft_outputs), shifted);
  drafting_ = {.checked = section<Range>(description_, at.checked),
               .rows = section<DraftRow>(description_, at.draft_rows),
               .sequences = section<Range>(description_, at.draft_sequences),
               .outputs = section<Output>(description_, at.draft_outputs),
               .placed = placed_rows_.data<BatchRow>()};

  Step step{describe(batch)};
  step.rows = description_.data<BatchRow>();
  step.sequences = section<Range>(description_, at.sequences);
  step.outputs = section<Output>(description_, at.outputs);
  step.pages = section<std::byte*>(description_, at.pages);
  step.rule_words = section<int32_t>(description_, at.pages);
  step.raw_logits = raw_logits_.data<float>();
  step.adapter_tiles = section<AdapterTile>(description_, at.adapter_tiles);
  step.masks = masks_.data<uint32_t>();
  step.slots = sequences_.data<SequenceSlot>();
  header_ = section<StepHeader>(description_, at.header);
  stage_step(stream, host.data(), description_.data(), at.end, step.row_count, step.slots);
  return step_ = step;
}

const Step& StepSlots::resume(Stream& stream, std::span<const uint32_t> masks) {
  const Buffer& host = slots_[--begun_ % kSlots].masks;
  std::ranges::copy(masks, host.data<uint32_t>());
  check(cudaMemcpyAsync(masks_.data(), host.data(), masks.size_bytes(), cudaMemcpyHostToDevice, stream.handle()),
        "copy to the GPU");
  stream.fence();
  return step_;
}

void StepSlots::end(Stream& stream) {
  check(cudaEventRecord(slots_[begun_++ % kSlots].done.get(), stream.handle()), "mark the end of a step");
}

StepResult StepSlots::wait() {
  const Slot& slot = slots_[finished_++ % kSlots];
  check(cudaEventSynchronize(slot.done.get()), "run a step");
  return {{slot.header.sampled, slot.outputs}, {slot.header.top_logits, slot.top_logits}, slot.header.logits};
}

}  // namespace shardwise::cuda
