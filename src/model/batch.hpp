#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "model/sampling.hpp"

namespace shardwise {

inline constexpr int kPageTokens = 64;
inline constexpr int kMaxOutputs = 256;  // Rows of logits in one step.

/// One token of a step.
struct BatchRow {
  /// An id, or ~i for the token that output i of the previous step sampled. The second form lets a step
  /// be queued before the host has seen the last one's result.
  int32_t token = 0;
  int32_t position = 0;
  int32_t page_table = 0;  // Where the pages of its sequence start in the step's list.
};

/// The sizes that a rank's buffers must cover to run a step.
struct StepSize {
  int rows = 0;
  int outputs = 0;
  int copies = 0;  // Outputs whose logits go to the host.
  int pages = 0;
  int marked = 0;

  bool operator==(const StepSize&) const = default;
};

/// The work of one step: runs of tokens from any number of sequences, packed with no padding.
struct Batch {
  std::vector<BatchRow> rows;
  std::vector<Range> sequences;  // Ranges of rows. Those of one row come first.
  std::vector<int32_t> pages;
  std::vector<Output> outputs;  // In the order of their rows.
  std::vector<int32_t> marked;  // Token ids that outputs penalise or ban.
  int copies = 0;

  StepSize size() const {
    return {static_cast<int>(rows.size()), static_cast<int>(outputs.size()), copies, static_cast<int>(pages.size()),
            static_cast<int>(marked.size())};
  }
};

/// A batch as kernels see it. The pointers lead to the back end's own memory, and every token is an id.
struct Step {
  int row_count = 0;
  int sequence_count = 0;
  int output_count = 0;
  int single_count = 0;    // Leading sequences that have one row.
  int single_context = 0;  // No single row sees more keys than this.
  int longest_run = 0;     // Rows of the longest sequence.

  const BatchRow* rows = nullptr;
  const Range* sequences = nullptr;
  std::byte* const* pages = nullptr;
  const Output* outputs = nullptr;
  const int32_t* marked = nullptr;
  int32_t* sampled = nullptr;  // [kMaxOutputs], kept for the next step.
};

/// A Step with its counts filled in and its pointers null.
Step describe(const Batch& batch);

/// What the host gets back from a step.
struct StepResult {
  std::span<const Sampled> sampled;  // One for each output.
  const float* logits = nullptr;     // [copies, vocabulary]
};

}  // namespace shardwise
