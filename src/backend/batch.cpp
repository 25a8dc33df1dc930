#include "backend/batch.hpp"

#include <algorithm>
#include <bit>

namespace shardwise {

int Batch::whole_rows() const {
  const auto needed = static_cast<size_t>(
      std::ranges::count_if(outputs, [](const Output& output) { return output.needs_whole_row(); }));
  return needed == 0 ? 0 : static_cast<int>(std::min(std::bit_ceil(needed), outputs.size()));
}

Step describe(const Batch& batch) {
  Step step{.row_count = static_cast<int>(batch.rows.size()),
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
    leads = leads && sequence.size() == 1 && batch.rows[sequence.begin].key_limit == kNoKeyLimit;
    if (!leads) continue;
    ++step.decode_rows;
    step.max_decode_context = std::max(step.max_decode_context, batch.rows[sequence.begin].position + 1);
  }
  return step;
}

}  // namespace shardwise
