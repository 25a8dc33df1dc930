#pragma once

#include "backend/ops.hpp"
#include "cuda/stream.hpp"

namespace shardwise::cuda {

ExpertTiles route(Stream& stream, const Routing& routing, Rows in, Rows sorted);
void combine_experts(Stream& stream, const Choices& choices, const ExpertResults& from, Partials to);

}  // namespace shardwise::cuda
