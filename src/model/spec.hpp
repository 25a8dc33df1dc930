#pragma once

#include <cstdint>
#include <vector>

#include "backend/op_kinds.hpp"
#include "quant/format.hpp"

namespace shardwise {

/// Where a block's norms stand.
enum class NormPlacement : uint8_t {
  Before,      // x + f(norm(x))
  BeforeKept,  // n + f(n), where n = norm(x)
  After,       // norm(x + f(x))
};

/// How a block joins attention and the MLP.
enum class BlockLayout : uint8_t {
  Sequential,
  Parallel,           // Both read the same residual, each through its own norm.
  ParallelSharedNorm  // Both read the same normed residual.
};

struct LayerSpec {
  float attention_scale = 1;  // Multiplies query . key.
  int window = 0;             // Keys that a query sees, its own included; 0 for all.
  bool has_experts = false;
};

/// Everything that decides a model's arithmetic. The forward pass knows nothing else about a family.
struct ModelSpec {
  int vocabulary = 0;
  int context = 0;  // The longest sequence.
  int hidden = 0;
  int embedding = 0;  // Width of the token table; projected to and from `hidden` if they differ.
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int mlp = 0;
  std::vector<LayerSpec> layers;

  bool causal = true;  // Otherwise each token sees its whole sequence, and there is no head.
  BlockLayout block = BlockLayout::Sequential;
  Activation activation = Activation::None;
  bool gated_mlp = false;  // activation(gate(x)) * up(x)

  NormKind norm = NormKind::Layer;
  NormPlacement norm_placement = NormPlacement::Before;
  float norm_epsilon = 1e-5F;
  bool norm_weight = true;
  bool norm_bias = true;
  bool embedding_norm = false;
  bool final_norm = true;
  float norm_offset = 0;      // Added to the weights of every norm.
  bool head_norms = false;    // Each query and key is normed before it is rotated.
  bool output_norms = false;  // So is what attention and the MLP add to the residual.

  float embedding_scale = 1;  // Of the token table's rows.
  float qkv_limit = 0;        // Queries, keys and values are clamped to it, unless it is 0.
  float score_cap = 0;        // Scores become cap * tanh(score / cap), unless it is 0.
  float logit_cap = 0;        // The same for logits.

  int experts = 0;  // Gated MLPs that stand in for a layer's own.
  int top_k_experts = 0;
  int expert_mlp = 0;
  bool normalizes_choices = false;  // The chosen experts' weights add up to 1.

  bool qkv_bias = false;
  bool attention_out_bias = false;
  bool mlp_bias = false;
  bool head_bias = false;
  bool tied_head = false;

  bool learned_positions = false;
  std::vector<float> alibi_slopes;        // One a query head, or none.
  std::vector<float> rotary_frequencies;  // Radians a position, one a rotated pair, or none.
  RotaryLayout rotary_layout = RotaryLayout::Halves;
  int token_types = 0;          // Rows of a table that is added like the positions.
  bool bfloat16_alibi = false;  // ALiBi is slope times the key's position, in bfloat16, and is scaled with the scores.
  float rotary_gain = 1;        // Multiplies the rotated dimensions.
  RotaryScaling rotary_scaling = RotaryScaling::Fixed;
  int rotary_threshold = 0;
  float rotary_factor = 1;                      // Of dynamic NTK scaling.
  std::vector<float> long_rotary_frequencies;   // LongRoPE's, beyond the original context.
  std::vector<float> local_rotary_frequencies;  // If any, for layers with a window, with no gain or scaling.

  WeightFormat quantization = WeightFormat::Dense;  // Of the layers. The token table and the head then take 8 bits.

  /// Throws if the fields contradict each other.
  void validate() const;
};

}  // namespace shardwise
