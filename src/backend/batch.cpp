#include "backend/batch.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace shardwise {

int Batch::whole_rows() const {
  const auto needed = static_cast<size_t>(
      std::ranges::count_if(outputs, [](const Output& output) { return output.needs_whole_row(); }));
  return needed == 0 ? 0 : static_cast<int>(std::min(std::bit_ceil(needed), outputs.size()));
}

std::vector<AdapterTile> Batch::adapter_tiles() const {
  constexpr size_t kRounding = 4;
  if (adapted.empty()) return {};
  std::vector<std::pair<int32_t, int32_t>> sorted(rows.size());  // Adapters and rows.
  for (int row = 0; row < std::ssize(rows); ++row) sorted[row] = {kNoAdapter, row};
  for (const auto& [range, adapter] : adapted) {
    for (int row = range.begin; row < range.end; ++row) sorted[row].first = adapter;
  }
  std::ranges::sort(sorted);
  std::vector<AdapterTile> tiles;
  for (const auto& [adapter, row] : sorted) {
    if (tiles.empty() || tiles.back().adapter != adapter || tiles.back().count == AdapterTile::kRows)
      tiles.push_back({.adapter = adapter});
    tiles.back().rows[tiles.back().count++] = row;
  }
  tiles.resize(std::min(round_up(tiles.size(), kRounding), rows.size()));
  return tiles;
}

StepSize Batch::size() const {
  StepSize size{.rows = static_cast<int>(rows.size()),
                .outputs = static_cast<int>(outputs.size()),
                .whole_rows = whole_rows(),
                .copies = copies,
                .top_logits = top_logits,
                .pages = static_cast<int>(pages.size()),
                .rule_words = static_cast<int>(rule_words.size()),
                .mask_words = mask_words,
                .embedded = embeddings.empty() ? 0 : static_cast<int>(rows.size()),
                .slots = drafting.slots,
                .draft_rows = static_cast<int>(drafting.rows.size()),
                .adapter_tiles = static_cast<int>(adapter_tiles().size())};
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
                 .whole_rows = batch.whole_rows(),
                 .has_masks = batch.mask_words > 0,
                 .adapter_tile_count = static_cast<int>(batch.adapter_tiles().size())};
  step.lists_top_k =
      step.whole_rows < step.output_count &&
      std::ranges::any_of(
          batch.outputs, [](const Output& output) { return !output.needs_whole_row() && output.options.has_top_k(); });
  bool leads = true;
  int64_t decode_keys = 0;
  for (const Range& sequence : batch.sequences) {
    step.max_query_len = std::max(step.max_query_len, sequence.size());
    step.max_context = std::max(step.max_context, batch.rows[sequence.end - 1].position + 1);
    // The decode kernel always lets a token attend to itself.
    leads = leads && (step.decode_sequences < batch.checking ||
                      (sequence.size() == 1 && batch.rows[sequence.begin].key_limit == kNoKeyLimit));
    if (!leads) continue;
    ++step.decode_sequences;
    step.decode_rows = sequence.end;
    step.max_decode_run = std::max(step.max_decode_run, sequence.size());
    step.max_decode_context = std::max(step.max_decode_context, batch.rows[sequence.end - 1].position + 1);
    decode_keys += batch.rows[sequence.end - 1].position + 1;
  }
  step.mean_decode_context = static_cast<int>(decode_keys / std::max(step.decode_sequences, 1));
  return step;
}

}  // namespace shardwise
