#pragma once

// What a drafter does in a step, after the model has sampled.
//
// The host lists the rows of its passes before it knows what was accepted. So they take their tokens and positions from
// slots, and the step writes those as it goes: first the outputs' own, then two for each sequence that drafts, and then
// its drafts.

#include <vector>

#include "backend/step.hpp"

namespace shardwise {

inline constexpr int32_t kNoSlot = -1;

struct DraftRow {
  int32_t token = 0;       // An id, or ~i for that of slot i.
  int32_t slot = kNoSlot;  // The one from whose position `offset` counts.
  int32_t offset = 0;
  int32_t page_table = 0;
  int32_t state_pages = 0;

  SHARDWISE_SHARED BatchRow placed(const SequenceSlot* slots) const {
    const int32_t position = offset + (slot == kNoSlot ? 0 : slots[slot].position);
    return {{token >= 0 ? token : slots[~token].token, position, position, position + 1},
            page_table,
            0,
            kNoKeyLimit,
            state_pages};
  }
};

/// One pass through the drafter. Its sequences and outputs count rows from its own first.
struct DraftPass {
  StepShape shape;
  int first_row = 0;
  int first_sequence = 0;
  int first_output = 0;

  auto operator<=>(const DraftPass&) const = default;
};

/// Where each drafting sequence stands, once the drafts that the step has checked are accepted or rejected.
struct Acceptance {
  int sequences = 0;
  int last_row_slot = 0;  // The first of their slots for the last row that holds.
  int token_slot = 0;     // The first of those for the token that was sampled after it.

  auto operator<=>(const Acceptance&) const = default;

  /// Fills in both for a sequence with these `outputs`, and returns that row. Only with `writes` does it write.
  SHARDWISE_SHARED int settle(const Step& step, int sequence, Range outputs, bool writes) const {
    int last = outputs.begin;
    while (last + 1 < outputs.end && step.slots[last].token == step.rows[step.outputs[last + 1].row].token) ++last;
    const int row = step.outputs[last].row;
    if (writes) {
      step.slots[last_row_slot + sequence] = {step.rows[row].token, step.rows[row].position};
      step.slots[token_slot + sequence] = step.slots[last];
    }
    return row;
  }
};

struct Drafting {
  /// The first brings the drafter's cache up to date, and the others draft. A draft model may have no need of the
  /// first.
  std::vector<DraftPass> passes;
  Acceptance acceptance;
  std::vector<Range> checked;  // The step's outputs, for each sequence that drafts.
  int slots = 0;               // Of the whole step.

  std::vector<DraftRow> rows;
  std::vector<Range> sequences;
  std::vector<Output> outputs;
};

}  // namespace shardwise
