#pragma once

// A step as kernels see it, and the slots in which it leaves its tokens for the next.

#include <compare>
#include <cstddef>
#include <cstdint>

#include "backend/sampling.hpp"

namespace shardwise {

inline constexpr int kPageTokens = 64;
inline constexpr int32_t kNoKeyLimit = INT32_MAX;
inline constexpr int kMaxDecodeRun = 16;  // A token and the drafts after it.
inline constexpr int kRotaryAxes = 3;

/// A token that a step has sampled or drafted. Slots stay on the device, so that the next step can be queued before the
/// host has seen this one's result.
struct SequenceSlot {
  int32_t token = 0;
  int32_t position = 0;  // Of that token.
};

/// What `propose` decides for a row.
struct alignas(16) RowToken {
  int32_t token = 0;          // An id, or ~i for what slot i of the previous step proposes.
  int32_t position = 0;       // In its sequence, and so in the cache. For a slot's token, the most that it can be.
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

  /// What M-RoPE adds to `position_id` on each of its axes: time, height and width. They are zero up to the first
  /// image.
  int32_t rotary_offsets[kRotaryAxes] = {};
  int32_t rest_of_image = 0;  // The rows of its image that follow it. They are in the same step.
};

inline constexpr int32_t kNoAdapter = -1;

/// Rows of a step that have the same LoRA adapter, or none.
struct AdapterTile {
  static constexpr int kRows = 16;

  int32_t adapter = kNoAdapter;
  int32_t count = 0;
  int32_t rows[kRows] = {};
};

/// Each of a step's rows is in one. The last may be empty.
struct AdapterTiles {
  const AdapterTile* tiles = nullptr;
  int count = 0;
};

/// All that a step's launches depend on.
struct StepShape {
  int row_count = 0;
  int sequence_count = 0;
  int output_count = 0;
  int whole_rows = 0;        // See Batch::whole_rows.
  bool lists_top_k = false;  // Whether shortlists need room for top-k.
  bool has_masks = false;    // If so, sampling and drafting are left to Backend::resume_step.

  /// The leading sequences that decode. Each runs a token and the drafts after it, which may yet be rejected.
  int decode_sequences = 0;
  int decode_rows = 0;
  int max_decode_run = 0;       // Rows of the longest of them.
  int mean_decode_context = 0;  // A guide to how much work they are.
  int max_decode_context = 0;   // No decode row sees more keys than this.
  int max_context = 0;          // Nor does any row see more than this.
  int max_query_len = 0;        // Rows of the longest sequence.

  int adapter_tile_count = 0;  // Zero if no row has an adapter.

  // For a drafter's pass.
  int first_slot = 0;  // That of its first output.
  int lead = 1;        // An output samples the token so many positions after its row.
  int unsettled = 0;   // Tokens before each decode run that may yet be rejected too.

  auto operator<=>(const StepShape&) const = default;
};

/// The pointers lead to the back end's own memory, and every token is an id.
struct Step : StepShape {
  const BatchRow* rows = nullptr;
  const Range* sequences = nullptr;
  std::byte* const* pages = nullptr;
  const Output* outputs = nullptr;
  const int32_t* rule_words = nullptr;
  float* raw_logits = nullptr;  // See LogitProcessor.
  const uint32_t* masks = nullptr;
  SequenceSlot* slots = nullptr;
  TokenMap token_of;
  const AdapterTile* adapter_tiles = nullptr;

  AdapterTiles adapted() const { return {adapter_tiles, adapter_tile_count}; }

  SHARDWISE_SHARED LogitProcessor logit_processor(const Output& output) const {
    return {output, rule_words, raw_logits, masks, rows[output.row].token};
  }

  SHARDWISE_SHARED int sampled_position(const Output& output) const { return rows[output.row].position + lead; }

  SHARDWISE_SHARED NoiseKey noise_key(const Output& output) const {
    return {derive_key(output.seed, sampled_position(output)), token_of};
  }

  /// Gives an output's token, which is for `position`, to its slot and to the host's `results`. The next step may be
  /// queued already, and needs a valid id in any case.
  SHARDWISE_SHARED void record(int output, Sampled sampled, int position, Sampled* results) const {
    if (sampled.token >= 0) sampled.token = token_of(sampled.token);
    results[first_slot + output] = sampled;
    slots[first_slot + output] = {max_of(sampled.token, 0), position};
  }

  /// A sequence's tokens before this position are final. Its run has `count` rows from `position` on.
  SHARDWISE_SHARED int settled(int sequence, int position, int count) const {
    return sequence < decode_sequences ? position - unsettled : position + count - 1;
  }
};

}  // namespace shardwise
