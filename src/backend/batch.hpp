#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/drafting.hpp"

namespace shardwise {

inline constexpr int32_t kNoPage = -1;  // In place of a page that has left its window. Nothing reads it.

/// The sizes that a rank's buffers must cover to run a step.
struct StepSize {
  int rows = 0;
  int outputs = 0;
  int whole_rows = 0;  // Rows of logits that several ranks gather whole.
  int copies = 0;      // Outputs whose logits go to the host.
  int top_logits = 0;
  int pages = 0;
  int rule_words = 0;
  int mask_words = 0;
  int embedded = 0;    // Rows, if the step brings embeddings.
  int slots = 0;       // If there are more than outputs.
  int draft_rows = 0;  // Of all of a drafter's passes together.
  int run_pages = 0;   // The pages times the longest decode run, if that has several rows.
  int adapter_tiles = 0;

  bool operator==(const StepSize&) const = default;
};

/// Which hidden states are wanted on the host. All are the input of every layer, and then the last.
enum class HiddenStates : uint8_t { None, Last, All };

struct PageCopy {
  int32_t from = 0;
  int32_t to = 0;
};

struct AdaptedRows {
  Range rows;
  int32_t adapter = 0;
};

/// Rows that a vision tower has made. Its first plane takes the place of their embeddings, and plane n + 1 is added to
/// the result of layer n.
struct ImageRows {
  Range rows;
  int planes = 1;
  std::shared_ptr<const float> features;  // The first row's, in the first plane. Rows have the padded hidden size.
  size_t plane_floats = 0;                // From one plane to the next.
};

/// The work of one step: runs of tokens from any number of sequences, packed with no padding.
struct Batch {
  std::vector<BatchRow> rows;
  std::vector<Range> sequences;     // Ranges of rows. Those that check drafts come first, and then those of one row.
  int checking = 0;                 // The number of the former.
  std::vector<int32_t> pages;       // [entry][cache group]. An entry serves kPageTokens positions of one sequence,
                                    // or lists pages of its recurrent state.
  std::vector<Output> outputs;      // In the order of their rows.
  std::vector<int32_t> rule_words;  // The lists of the outputs' biases, penalties and bans.
  int copies = 0;
  int top_logits = 0;
  int mask_words = 0;
  std::vector<uint32_t> masks;  // Those words, which may be filled in after the step has started.
  Drafting drafting;
  std::vector<AdaptedRows> adapted;  // The rows that have an adapter.

  std::vector<PageCopy> page_copies;  // Made before the step.
  std::vector<float> embeddings;      // Added to the token table's: [rows, padded embedding width], or none.
  std::vector<ImageRows> images;
  HiddenStates hidden_states = HiddenStates::None;

  /// Whether the host takes part in the middle of the step, which therefore cannot be captured.
  bool involves_host() const { return !embeddings.empty() || !images.empty() || hidden_states == HiddenStates::All; }

  /// How many rows of logits several ranks gather whole. The count is rounded up to a power of two, so that few graphs
  /// serve every mix of outputs. If that reaches the number of outputs, all are gathered and none has shortlists.
  int whole_rows() const;

  /// Groups the rows by adapter, unless none has one. Empty tiles round the count up, so that few graphs serve every
  /// mix.
  std::vector<AdapterTile> adapter_tiles() const;

  /// Claims room in the step's result.
  Range add_top_logits(int count) {
    top_logits += count;
    return {top_logits - count, top_logits};
  }

  int slots() const { return max_of(static_cast<int>(outputs.size()), drafting.slots); }
  StepSize size() const;
};

StepShape describe(const Batch& batch);

/// What the host gets back from a step.
struct StepResult {
  std::span<const Sampled> sampled;  // By slot, for the outputs and the drafts.
  std::span<const TopLogit> top_logits;
  const float* logits = nullptr;  // [copies, vocabulary]
};

}  // namespace shardwise
