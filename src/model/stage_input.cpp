#include "model/stage_input.hpp"

namespace shardwise {

StageInput::StageInput(Declarations& out)
    : shard_(out.shard), received_(out.scratch(DType::Float32, out.hidden, 1, Arena::Kept)) {}

Rows StageInput::received(const Workspace& workspace, int rows) const {
  return workspace.rows(received_, owned_rows(rows, shard_.ranks, shard_.rank).size());
}

// Without tables, `embed` copies its addend and zeroes the rows beyond. Unlike `copy` and `clear`, it can be captured.
BlockOutput StageInput::forward(const StepContext& step) const {
  const Partials partials = step.collective.partials(step.row_count);
  const int first = owned_rows(step.row_count, shard_.ranks, shard_.rank).begin;
  if (first > 0) step.backend.embed(step, {}, {}, partials.first.rows(0, first));
  step.backend.embed(step, {}, received(step.workspace, step.row_count),
                     partials.first.rows(first, partials.count * step.row_count - first));
  return {partials};
}

}  // namespace shardwise
