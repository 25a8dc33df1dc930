#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/sampling.hpp"

namespace shardwise {

inline constexpr int kPageTokens = 64;
inline constexpr int32_t kNoPage = -1;   // In place of a page that has left its window. Nothing reads it.
inline constexpr int kMaxOutputs = 256;  // Rows of logits in one step.
inline constexpr int32_t kNoKeyLimit = INT32_MAX;

/// One token of a step.
struct BatchRow {
  /// An id, or ~i for the token that output i of the previous step sampled. The second form lets a step
  /// be queued before the host has seen the last one's result.
  int32_t token = 0;
  int32_t position = 0;       // In its sequence, and so in the cache.
  int32_t page_table = 0;     // The entry of the step's page list at which its sequence starts.
  int32_t position_id = 0;    // What learned and rotary embeddings take for the position.
  int32_t rotary_length = 0;  // The length that rotary scaling goes by.
  int32_t token_type = 0;
  int32_t key_limit = kNoKeyLimit;  // Positions from here on are padding, which no row of the sequence attends to.
};

/// The sizes that a rank's buffers must cover to run a step.
struct StepSize {
  int rows = 0;
  int outputs = 0;
  int copies = 0;  // Outputs whose logits go to the host.
  int pages = 0;
  int rule_words = 0;
  int embedded = 0;  // Rows, if the step brings embeddings.

  bool operator==(const StepSize&) const = default;
};

/// Which hidden states are wanted on the host. All are the input of every layer, and then the last.
enum class HiddenStates : uint8_t { None, Last, All };

struct PageCopy {
  int32_t from = 0;
  int32_t to = 0;
};

/// The work of one step: runs of tokens from any number of sequences, packed with no padding.
struct Batch {
  std::vector<BatchRow> rows;
  std::vector<Range> sequences;     // Ranges of rows. Those of one row come first.
  std::vector<int32_t> pages;       // [entry][cache group]. An entry serves kPageTokens positions of one sequence.
  std::vector<Output> outputs;      // In the order of their rows.
  std::vector<int32_t> rule_words;  // The lists of the outputs' biases, penalties and bans.
  int copies = 0;

  std::vector<PageCopy> page_copies;  // Made before the step.
  std::vector<float> embeddings;      // Added to the token table's: [rows, padded embedding width], or none.
  HiddenStates hidden_states = HiddenStates::None;

  /// Whether the host takes part in the middle of the step, which therefore cannot be captured.
  bool involves_host() const { return !embeddings.empty() || hidden_states == HiddenStates::All; }

  StepSize size() const {
    return {static_cast<int>(rows.size()),
            static_cast<int>(outputs.size()),
            copies,
            static_cast<int>(pages.size()),
            static_cast<int>(rule_words.size()),
            embeddings.empty() ? 0 : static_cast<int>(rows.size())};
  }
};

/// A batch as kernels see it. The pointers lead to the back end's own memory, and every token is an id.
struct Step {
  int row_count = 0;
  int sequence_count = 0;
  int output_count = 0;
  int decode_rows = 0;         // Leading sequences that have one row, and no padding.
  int max_decode_context = 0;  // No decode row sees more keys than this.
  int max_query_len = 0;       // Rows of the longest sequence.

  const BatchRow* rows = nullptr;
  const Range* sequences = nullptr;
  std::byte* const* pages = nullptr;
  const Output* outputs = nullptr;
  const int32_t* rule_words = nullptr;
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
