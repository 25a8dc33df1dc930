#pragma once

// What a drafter does in a step, after the model has sampled.
//
// The host lists the rows of its passes before it knows what was accepted. So they take their tokens from slots, which
// the step writes as it goes: first the outputs' own, then two for each sequence that drafts, and then its drafts.
//
// A launch that is stuck half-way runs on whatever a broadcast has left in the slots. Positions decide where keys are
// written, so they never come from a slot that ranks exchange.

#include <vector>

#include "backend/step.hpp"

namespace shardwise {

struct DraftRow {
  /// What `offset` counts from: 0, the position of one of the model's rows, or that of one of Acceptance's slots.
  enum class Base : int32_t { Start, Row, Slot };

  int32_t token = 0;  // An id, or ~i for that of slot i.
  Base base = Base::Start;
  int32_t index = 0;  // Of that row or slot.
  int32_t offset = 0;
  int32_t page_table = 0;
  int32_t state_pages = 0;

  SHARDWISE_SHARED BatchRow placed(const Step& step) const {
    const SequenceSlot* slots = step.slots;
    int32_t position = offset;
    if (base == Base::Row) position += step.rows[index].position;
    if (base == Base::Slot) position += slots[index].position;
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

  /// The pass as a step within `step`, given where a back end keeps the lists of all passes.
  Step within(Step step, const BatchRow* rows, const Range* sequences, const Output* outputs) const {
    static_cast<StepShape&>(step) = shape;
    step.rows = rows + first_row;
    step.sequences = sequences + first_sequence;
    step.outputs = outputs + first_output;
    return step;
  }
};

/// Where each drafting sequence stands, once the drafts that the step has checked are accepted or rejected.
struct Acceptance {
  int sequences = 0;
  int last_row_slot = 0;  // The first of their slots for the last row that holds.
  int token_slot = 0;     // The first of those for the token that was sampled after it.

  /// Fills in both for a sequence with these `outputs`, and returns that row. Only with `writes` does it write.
  SHARDWISE_SHARED int settle(const Step& step, int sequence, Range outputs, bool writes) const {
    int last = outputs.begin;
    while (last + 1 < outputs.end && step.slots[last].token == step.rows[step.outputs[last + 1].row].token) ++last;
    const int row = step.outputs[last].row;
    if (writes) {
      step.slots[last_row_slot + sequence] = {step.rows[row].token, step.rows[row].position};
      step.slots[token_slot + sequence] = {step.slots[last].token, step.rows[row].position + 1};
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
