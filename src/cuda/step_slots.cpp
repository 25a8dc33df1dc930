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

StepSlots::StepSlots(Stream& stream, MemoryLedger& ledger)
    : ledger_(ledger), tokens_(device_memory(sizeof(int32_t) * kMaxOutputs, Use::Workspace, ledger)) {
  stream.clear(tokens_.data(), sizeof(int32_t) * kMaxOutputs);  // Ranks exchange them four at a time.
  for (Slot& slot : slots_) {
    slot.sampled = pinned_memory(sizeof(Sampled) * kMaxOutputs);
    slot.done = make_event();
  }
}

void StepSlots::reserve(const StepSize& size, int vocabulary) {
  const size_t bytes = Sections(size, size.rows).end;
  description_ = device_memory(bytes, Use::Workspace, ledger_);
  for (Slot& slot : slots_) {
    slot.description = pinned_memory(bytes);
    slot.logits = {};
    slot.logits = pinned_memory(sizeof(float) * size.copies * vocabulary);
  }
}

Step StepSlots::begin(Stream& stream, const Batch& batch, std::span<std::byte* const> page_addresses) {
  Slot& slot = slots_[begun_ % kSlots];
  slot.outputs = batch.outputs.size();
  const Sections at(batch.size(), batch.sequences.size());
  const Buffer& host = slot.description;
  std::ranges::copy(batch.rows, host.data<BatchRow>());
  std::ranges::copy(batch.sequences, section<Range>(host, at.sequences));
  *section<StepHeader>(host, at.header) = {number(), slot.sampled.data<Sampled>(), slot.logits.data<float>()};
  std::ranges::transform(batch.pages, section<std::byte*>(host, at.pages),
                         [&](int32_t page) { return page == kNoPage ? nullptr : page_addresses[page]; });
  std::ranges::copy(batch.rule_words, section<int32_t>(host, at.rule_words));
  // Marked tokens move with the number of pages, so outputs count them from the start of the pages.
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
  step.sampled = tokens_.data<int32_t>();
  header_ = section<StepHeader>(description_, at.header);
  stage_step(stream, host.data(), description_.data(), at.end, step.row_count, step.sampled);
  return step;
}

void StepSlots::end(Stream& stream) {
  check(cudaEventRecord(slots_[begun_++ % kSlots].done.get(), stream.handle()), "mark the end of a step");
}

StepResult StepSlots::wait() {
  const Slot& slot = slots_[finished_++ % kSlots];
  check(cudaEventSynchronize(slot.done.get()), "run a step");
  return {{slot.sampled.data<Sampled>(), slot.outputs}, slot.logits.data<float>()};
}

}  // namespace shardwise::cuda
