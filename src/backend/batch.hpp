#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/sampling.hpp"

namespace shardwise {

inline constexpr int kPageTokens = 64;
inline constexpr int32_t kNoPage = -1;  // In place of a page that has left its window. Nothing reads it.
inline constexpr int32_t kNoKeyLimit = INT32_MAX;

/// Where a sequence stands once a step has sampled for it. Slots stay on the device, one for each output, so that the
/// next step can be queued before the host has seen this one's result.
struct SequenceSlot {
  int32_t token = 0;
  int32_t position = 0;  // Of that token.
};

/// After sampling for the row at `position`. The next step may be queued already, and needs a valid id in any case.
SHARDWISE_SHARED SequenceSlot slot_after(const Sampled& sampled, int position) {
  return {max_of(sampled.token, 0), position + 1};
}

/// What `propose` decides for a row.
struct alignas(16) RowToken {
  int32_t token = 0;          // An id, or ~i for what slot i of the previous step proposes.
  int32_t position = 0;       // In its sequence, and so in the cache.
  int32_t position_id = 0;    // What learned and rotary embeddings take for the position.
  int32_t rotary_length = 0;  // The length that rotary scaling goes by.
};

/// The first stage of a step. It runs outside any graph, so a graph that is launched again sees the same rows.
SHARDWISE_SHARED RowToken propose(RowToken row, const SequenceSlot* slots) {
  if (row.token >= 0) return row;
  const SequenceSlot slot = slots[~row.token];
  return {slot.token, slot.position, slot.position, max_of(row.rotary_length, slot.position + 1)};
}

/// One token of a step.
struct BatchRow : RowToken {
  int32_t page_table = 0;  // The entry of the step's page list at which its sequence starts.
  int32_t token_type = 0;
  int32_t key_limit = kNoKeyLimit;  // Positions from here on are padding, which no row of the sequence attends to.
  int32_t state_pages = 0;          // Where the pages of its sequence's recurrent state start in the step's list.
};

/// The sizes that a rank's buffers must cover to run a step.
struct StepSize {
  int rows = 0;
  int outputs = 0;
  int whole_rows = 0;  // Rows of logits that several ranks gather whole.
  int copies = 0;      // Outputs whose logits go to the host.
  int top_logits = 0;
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
  std::vector<int32_t> pages;       // [entry][cache group]. An entry serves kPageTokens positions of one sequence,
                                    // or lists pages of its recurrent state.
  std::vector<Output> outputs;      // In the order of their rows.
  std::vector<int32_t> rule_words;  // The lists of the outputs' biases, penalties and bans.
  int copies = 0;
  int top_logits = 0;

  std::vector<PageCopy> page_copies;  // Made before the step.
  std::vector<float> embeddings;      // Added to the token table's: [rows, padded embedding width], or none.
  HiddenStates hidden_states = HiddenStates::None;

  /// Whether the host takes part in the middle of the step, which therefore cannot be captured.
  bool involves_host() const { return !embeddings.empty() || hidden_states == HiddenStates::All; }

  /// How many rows of logits several ranks gather whole. The count is rounded up to a power of two, so that few graphs
  /// serve every mix of outputs. If that reaches the number of outputs, all are gathered and none has shortlists.
  int whole_rows() const;

  StepSize size() const {
    return {static_cast<int>(rows.size()),
            static_cast<int>(outputs.size()),
            whole_rows(),
            copies,
            top_logits,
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
  int whole_rows = 0;          // See Batch::whole_rows.
  bool lists_top_k = false;    // Whether shortlists need room for top-k.
  int decode_rows = 0;         // Leading sequences that have one row, and no padding.
  int max_decode_context = 0;  // No decode row sees more keys than this.
  int max_query_len = 0;       // Rows of the longest sequence.

  const BatchRow* rows = nullptr;
  const Range* sequences = nullptr;
  std::byte* const* pages = nullptr;
  const Output* outputs = nullptr;
  const int32_t* rule_words = nullptr;
  SequenceSlot* slots = nullptr;  // One for each output.

  /// The key of the noise with which an output samples.
  SHARDWISE_SHARED uint64_t noise_key(const Output& output) const {
    return derive_key(output.seed, rows[output.row].position + 1);
  }
};

/// A Step with its counts filled in and its pointers null.
Step describe(const Batch& batch);

/// What the host gets back from a step.
struct StepResult {
  std::span<const Sampled> sampled;  // One for each output.
  std::span<const TopLogit> top_logits;
  const float* logits = nullptr;  // [copies, vocabulary]
};

}  // namespace shardwise
