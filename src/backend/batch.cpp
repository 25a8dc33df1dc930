#include "backend/batch.hpp"

#include <algorithm>

namespace shardwise {

Step describe(const Batch& batch) {
  Step step{.row_count = static_cast<int>(batch.rows.size()),
            .sequence_count = static_cast<int>(batch.sequences.size()),
            .output_count = static_cast<int>(batch.outputs.size())};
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
