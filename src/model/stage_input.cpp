#include "model/stage_input.hpp"

namespace shardwise {

StageInput::StageInput(Declarations& out)
    : shard_(out.shard), received_(out.scratch(DType::Float32, out.hidden, 1, Arena::Kept)) {}

Rows StageInput::received(const Workspace& workspace, int rows) const {
  return workspace.rows(received_, owned_rows(rows, shard_.ranks, shard_.rank).size());
}

BlockOutput StageInput::forward(const StepContext& step) const {
  return step.from_owners(received(step.workspace, step.row_count));
}

}  // namespace shardwise
