#include "cuda/step_slots.hpp"

#include <algorithm>

namespace shardwise::cuda {
namespace {

/// Byte offsets of the sections of a step's description. Rows come first, as stage_step expects.
struct Sections {
  size_t sequences, header, outputs, pages, rule_words, end;

  Sections(const StepSize& size, size_t sequence_count) {
    const auto after = [](size_t start, size_t bytes) { return round_up<size_t>(start + bytes, 16); };
    sequences = after(0, sizeof(BatchRow) * size.rows);
    header = after(sequences, sizeof(Range) * sequence_count);
    outputs = after(header, sizeof(StepHeader));
    pages = after(outputs, sizeof(Output) * size.outputs);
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
  if (const size_t bytes = round_up<size_t>(sizeof(SequenceSlot) * size.outputs, 4096); bytes > sequence_bytes_) {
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
  const size_t bytes = Sections(size, size.rows).end;
  description_ = device_memory(bytes, Use::Workspace, ledger_);
  const size_t top_at = sizeof(Sampled) * size.outputs;
  const size_t logits_at = round_up<size_t>(top_at + sizeof(TopLogit) * size.top_logits, 256);
  for (Slot& slot : slots_) {
    slot.description = pinned_memory(bytes);
    slot.results = {};
    slot.results = pinned_memory(logits_at + sizeof(float) * size.copies * vocabulary);
    slot.header = {.sampled = slot.results.data<Sampled>(),
                   .top_logits = section<TopLogit>(slot.results, top_at),
                   .logits = section<float>(slot.results, logits_at)};
  }
}

Step StepSlots::begin(Stream& stream, const Batch& batch, std::span<std::byte* const> page_addresses) {
  Slot& slot = slots_[begun_ % kSlots];
  slot.outputs = batch.outputs.size();
  slot.top_logits = batch.top_logits;
  slot.header.number = number();
  const Sections at(batch.size(), batch.sequences.size());
  const Buffer& host = slot.description;
  std::ranges::copy(batch.rows, host.data<BatchRow>());
  std::ranges::copy(batch.sequences, section<Range>(host, at.sequences));
  *section<StepHeader>(host, at.header) = slot.header;
  std::ranges::transform(batch.pages, section<std::byte*>(host, at.pages),
                         [&](int32_t page) { return page == kNoPage ? nullptr : page_addresses[page]; });
  std::ranges::copy(batch.rule_words, section<int32_t>(host, at.rule_words));
  // Rule words move with the number of pages, so outputs count them from the start of the pages.
  const auto shift = static_cast<int>((at.rule_words - at.pages) / sizeof(int32_t));
  std::ranges::transform(batch.outputs, section<Output>(host, at.outputs), [&](Output output) {
    for (Range* words : {&output.biased, &output.penalised, &output.banned, &output.additive}) {
      *words = {words->begin + shift, words->end + shift};
    }
    return output;
  });

  Step step = describe(batch);
  step.rows = description_.data<BatchRow>();
  step.sequences = section<Range>(description_, at.sequences);
  step.outputs = section<Output>(description_, at.outputs);
  step.pages = section<std::byte*>(description_, at.pages);
  step.rule_words = section<int32_t>(description_, at.pages);
  step.slots = sequences_.data<SequenceSlot>();
  header_ = section<StepHeader>(description_, at.header);
  stage_step(stream, host.data(), description_.data(), at.end, step.row_count, step.slots);
  return step;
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
