#pragma once

#include "backend/experts.hpp"

namespace shardwise::cpu {

/// Fills in one token's experts and weights.
void choose_experts(const Routing& routing, int token);

/// Once all have chosen: fills in the slots, and the tiles, of up to `tile_rows` each.
ExpertTiles sort_choices(const Routing& routing, int tile_rows);

/// As Backend::combine_experts, for one token and one part.
void combine_token(const Choices& choices, int token, Rows from, Rows to);

}  // namespace shardwise::cpu
