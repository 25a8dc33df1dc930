#pragma once

#include "model/block.hpp"

namespace shardwise {

/// Stands in the embedding's place in every pipeline stage but the first. A rank receives the rows of the residual that
/// it owns, from the rank of its number in the stage before.
class StageInput {
 public:
  explicit StageInput(Declarations& out);

  /// Where those rows must lie before a step of `rows` tokens starts.
  Rows received(const Workspace& workspace, int rows) const;

  /// Each row is on one rank and zero on the others, so an all-reduce restores the residual exactly.
  BlockOutput forward(const StepContext& step) const;

 private:
  const Shard& shard_;
  Scratch received_;
};

}  // namespace shardwise
