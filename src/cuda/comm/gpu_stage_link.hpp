#pragma once

#include <memory>
#include <vector>

#include "backend/stage_link.hpp"
#include "cuda/comm/gpu_link.hpp"

namespace shardwise::cuda {

/// Joins the stages of one host, for this process's ranks of the model. A stage has `ranks_each`.
///
/// A rank that receives has a mailbox for kStageMessages, into which the rank before copies. Each waits in its stream
/// for the other to have filled or emptied a place: threads on events, and processes in a kernel of one thread.
std::vector<std::unique_ptr<StageLink>> make_stage_links(const Members& members, int ranks_each, Medium medium);

}  // namespace shardwise::cuda
