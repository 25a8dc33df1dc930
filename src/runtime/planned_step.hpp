#pragma once

#include <memory>
#include <vector>

#include "backend/batch.hpp"
#include "runtime/sequence.hpp"

namespace shardwise {

/// A batch, and whom its results belong to.
struct PlannedStep {
  Batch batch;
  std::vector<std::shared_ptr<Sequence>> members;  // One for each of the batch's sequences.
  std::vector<Sequence*> output_owners;
  std::vector<std::pair<Sequence*, DraftSlots>> draft_owners;
  std::vector<float> hidden;  // For the forward pass to fill, if the batch asks for hidden states.
};

/// A sequence's part in the step that is being planned.
struct Turn {
  std::shared_ptr<Sequence> sequence;
  int rows = 0;       // Of tokens that are certain.
  int checked = 0;    // Drafts after them.
  int drafts = 0;     // That the drafter makes for the next step.
  int lookahead = 0;  // Positions beyond all rows that it writes meanwhile.
  int catch_up = 0;   // Earlier tokens that a draft model runs.
};

}  // namespace shardwise
