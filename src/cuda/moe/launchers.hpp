#pragma once

#include "backend/ops.hpp"
#include "cuda/stream.hpp"

namespace shardwise::cuda {

/// No tile has more than `most_rows`, which is 128 or more. Beyond a few tokens, the tiles in use come first.
ExpertTiles route(Stream& stream, const Routing& routing, Rows in, Rows sorted, int most_rows);
void combine_experts(Stream& stream, const Choices& choices, const ExpertResults& from, Partials to, bool adds);

}  // namespace shardwise::cuda
