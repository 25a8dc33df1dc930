#pragma once

#include "backend/ops.hpp"

namespace shardwise::cpu {

/// Fills in one token's experts and weights. `scratch` takes a float for each expert.
void choose_experts(const Routing& routing, int token, float* scratch);

/// Once all have chosen: fills in the slots, and the tiles, of up to `tile_rows` each.
ExpertTiles sort_choices(const Routing& routing, int tile_rows);

/// Copies a token to the slot of one of its choices.
void permute_pick(const Routing& routing, int pick, Rows in, Rows sorted);

/// One row of one part of Backend::combine_experts.
void combine_row(const Choices& choices, const ExpertResults& from, int part, int row, Rows to);

}  // namespace shardwise::cpu
