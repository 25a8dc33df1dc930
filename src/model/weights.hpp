#pragma once

#include <vector>

#include "backend/ops.hpp"

namespace shardwise {

struct LayerWeights {
  Norm attention_norm;  // Prepares attention's input.
  Linear qkv;
  Norm query_norm;
  Norm key_norm;
  Linear attention_out;  // Empty in a parallel block, where `down` holds its columns first.
  Vector attention_out_bias = nullptr;
  Norm attention_out_norm;
  Norm mlp_norm;  // Prepares the MLP's input. Passes through if a parallel block shares attention's.
  Linear router;  // Empty without experts.
  Linear up;
  Linear down;
  Vector down_bias = nullptr;
  Norm down_norm;
};

/// One rank's slice of a model, in its back end's memory. It owns nothing.
///
/// Norms are named for the input they prepare. A model with norms after its blocks is stored the same way:
/// each norm moves to whatever reads it next, and replaces the residual.
struct Weights {
  Tables tables;
  Linear project_in;  // Both projections are empty unless the embedding is narrower or wider than the model.
  Linear project_out;
  Norm embedding_norm;
  std::vector<LayerWeights> layers;
  Norm final_norm;
  Linear head;  // Shares the token table's memory if tied.
  Rotary rotary;
  Rotary local_rotary;
  const float* alibi_slopes = nullptr;
};

}  // namespace shardwise
