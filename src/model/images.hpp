#pragma once

// How the rows of a vision tower enter the residual. Rank 0 brings them and the others zeros, so their all-reduce is
// exact on any ranks.

#include "model/block.hpp"

namespace shardwise {

/// Puts the step's images in the place of their tokens' embeddings.
void place_images(const StepContext& step, Partials embeddings);

/// Whether any of them adds to the result of `layer`.
bool images_add_to(const Batch& batch, int layer);

/// What they add.
BlockOutput image_features(const StepContext& step, int layer);

}  // namespace shardwise
