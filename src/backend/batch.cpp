#include "backend/batch.hpp"

#include <algorithm>
#include <bit>

namespace shardwise {

int Batch::whole_rows() const {
  const auto needed = static_cast<size_t>(
      std::ranges::count_if(outputs, [](const Output& output) { return output.needs_whole_row(); }));
  return needed == 0 ? 0 : static_cast<int>(std::min(std::bit_ceil(needed), outputs.size()));
}

StepSize Batch::size() const {
  StepSize size{.rows = static_cast<int>(rows.size()),
                .outputs = static_cast<int>(outputs.size()),
                .whole_rows = whole_rows(),
                .copies = copies,
                .top_logits = top_logits,
                .pages = static_cast<int>(pages.size()),
                .rule_words = static_cast<int>(rule_words.size()),
                .embedded = embeddings.empty() ? 0 : static_cast<int>(rows.size()),
                .slots = drafting.slots,
                .draft_rows = static_cast<int>(drafting.rows.size())};
  int longest_run = 1;
  for (const Range& run : std::span(sequences).first(checking)) longest_run = std::max(longest_run, run.size());
  for (const DraftPass& pass : drafting.passes) {
    size.rows = std::max(size.rows, pass.shape.row_count);
    size.outputs = std::max(size.outputs, pass.shape.output_count);
    longest_run = std::max(longest_run, pass.shape.max_decode_run);
  }
  if (longest_run > 1) size.run_pages = longest_run * size.pages;
  return size;
}

StepShape describe(const Batch& batch) {
  StepShape step{.row_count = static_cast<int>(batch.rows.size()),
                 .sequence_count = static_cast<int>(batch.sequences.size()),
                 .output_count = static_cast<int>(batch.outputs.size()),
                 .whole_rows = batch.whole_rows()};
  step.lists_top_k =
      step.whole_rows < step.output_count &&
      std::ranges::any_of(
          batch.outputs, [](const Output& output) { return !output.needs_whole_row() && output.options.has_top_k(); });
  bool leads = true;
  for (const Range& sequence : batch.sequences) {
    step.max_query_len = std::max(step.max_query_len, sequence.size());
    // The decode kernel always lets a token attend to itself.
    leads = leads && (step.decode_sequences < batch.checking ||
                      (sequence.size() == 1 && batch.rows[sequence.begin].key_limit == kNoKeyLimit));
    if (!leads) continue;
    ++step.decode_sequences;
    step.decode_rows = sequence.end;
    step.max_decode_run = std::max(step.max_decode_run, sequence.size());
    step.max_decode_context = std::max(step.max_decode_context, batch.rows[sequence.end - 1].position + 1);
  }
  return step;
}

}  // namespace shardwise
