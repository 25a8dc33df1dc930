#pragma once

// What describes each kind of block. A spec lists its fields once, in `fields`. Saved folders and Python take the names
// from there.

#include <variant>
#include <vector>

#include "backend/op_kinds.hpp"
#include "quant/format.hpp"

namespace shardwise {

struct RotarySpec {
  std::vector<float> frequencies;  // Radians a position, one a rotated pair, or none.
  RotaryLayout layout = RotaryLayout::Halves;
  float gain = 1;  // Multiplies the rotated dimensions.
  RotaryScaling scaling = RotaryScaling::Fixed;
  int threshold = 0;                    // The length from which scaling starts.
  float factor = 1;                     // Of dynamic NTK scaling.
  std::vector<float> long_frequencies;  // LongRoPE's, beyond the threshold.

  bool operator==(const RotarySpec&) const = default;

  static void fields(auto visit) {
    visit("frequencies", &RotarySpec::frequencies);
    visit("layout", &RotarySpec::layout);
    visit("gain", &RotarySpec::gain);
    visit("scaling", &RotarySpec::scaling);
    visit("threshold", &RotarySpec::threshold);
    visit("factor", &RotarySpec::factor);
    visit("long_frequencies", &RotarySpec::long_frequencies);
  }
};

/// Queries are multiplied by 1 + gain * ln(1 + floor((position + lead) / period)).
struct TemperatureSpec {
  float gain = 0;
  int period = 1;
  int lead = 0;

  bool operator==(const TemperatureSpec&) const = default;

  static void fields(auto visit) {
    visit("gain", &TemperatureSpec::gain);
    visit("period", &TemperatureSpec::period);
    visit("lead", &TemperatureSpec::lead);
  }
};

/// Chooses the keys that each row of a block attends to. It has one key for each group of `ratio` tokens, and rotates
/// by the block's angles. It is never quantised at load, since its errors would change the choices.
struct IndexerSpec {
  int top_k = 0;  // Groups. With 0 there is no indexer.
  int ratio = 1;
  bool reuses_choice = false;  // It has no weights, and takes the choice of the indexer before it.
  int heads = 0;
  int head_dim = 0;
  KeyPooling pooling = KeyPooling::Mean;
  float layer_norm_epsilon = 0;  // Unless it is 0, keys get a layer norm with a bias, and not the model's norm.
  bool norms_queries = false;
  bool weighs_heads = false;
  RotaryLayout rotary_layout = RotaryLayout::Halves;
  bool rotates_last = false;  // Of a head's dimensions.

  bool operator==(const IndexerSpec&) const = default;

  static void fields(auto visit) {
    visit("top_k", &IndexerSpec::top_k);
    visit("ratio", &IndexerSpec::ratio);
    visit("reuses_choice", &IndexerSpec::reuses_choice);
    visit("heads", &IndexerSpec::heads);
    visit("head_dim", &IndexerSpec::head_dim);
    visit("pooling", &IndexerSpec::pooling);
    visit("layer_norm_epsilon", &IndexerSpec::layer_norm_epsilon);
    visit("norms_queries", &IndexerSpec::norms_queries);
    visit("weighs_heads", &IndexerSpec::weighs_heads);
    visit("rotary_layout", &IndexerSpec::rotary_layout);
    visit("rotates_last", &IndexerSpec::rotates_last);
  }
};

struct AttentionSpec {
  static constexpr const char* kKind = "attention";

  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  float scale = 1;          // Multiplies query . key.
  int window = 0;           // Keys that a query sees, its own included; 0 for all.
  bool head_norms = false;  // Each query and key is normed before it is rotated.
  float qkv_limit = 0;      // Queries, keys and values are clamped to it, unless it is 0.
  float score_cap = 0;      // Scores become cap * tanh(score / cap), unless it is 0.
  RotarySpec rotary;
  std::vector<float> alibi_slopes;  // One a query head, or none.
  bool bfloat16_alibi = false;  // ALiBi is slope times the key's position, in bfloat16, and is scaled with the scores.
  bool chunked = false;         // The window starts at the last multiple of its size, and so does not slide.
  bool head_norm_weights = true;  // Whether the head norms have any.
  bool norms_span_heads = false;  // One RMS norm covers all query heads, and one all key heads.
  bool value_norm = false;        // Each value is normed too, without weights.
  bool values_from_keys = false;  // There is no value matrix. Values are the keys before their norm and rotation.
  int kv_distance = 0;            // Unless it is 0, the block reads the keys and values of the layer so far back.
  bool sinks = false;             // Each head has a logit that joins the softmax's denominator.
  bool gated = false;             // The heads' outputs are multiplied by the sigmoid of a gate.
  TemperatureSpec temperature;
  IndexerSpec indexer;
  bool qkv_bias = false;
  bool out_bias = false;
  WeightFormat qkv_format = WeightFormat::Dense;
  WeightFormat out_format = WeightFormat::Dense;

  bool operator==(const AttentionSpec&) const = default;

  static void fields(auto visit) {
    visit("heads", &AttentionSpec::heads);
    visit("kv_heads", &AttentionSpec::kv_heads);
    visit("head_dim", &AttentionSpec::head_dim);
    visit("scale", &AttentionSpec::scale);
    visit("window", &AttentionSpec::window);
    visit("head_norms", &AttentionSpec::head_norms);
    visit("qkv_limit", &AttentionSpec::qkv_limit);
    visit("score_cap", &AttentionSpec::score_cap);
    visit("rotary", &AttentionSpec::rotary);
    visit("alibi_slopes", &AttentionSpec::alibi_slopes);
    visit("bfloat16_alibi", &AttentionSpec::bfloat16_alibi);
    visit("chunked", &AttentionSpec::chunked);
    visit("head_norm_weights", &AttentionSpec::head_norm_weights);
    visit("norms_span_heads", &AttentionSpec::norms_span_heads);
    visit("value_norm", &AttentionSpec::value_norm);
    visit("values_from_keys", &AttentionSpec::values_from_keys);
    visit("kv_distance", &AttentionSpec::kv_distance);
    visit("sinks", &AttentionSpec::sinks);
    visit("gated", &AttentionSpec::gated);
    visit("temperature", &AttentionSpec::temperature);
    visit("indexer", &AttentionSpec::indexer);
    visit("qkv_bias", &AttentionSpec::qkv_bias);
    visit("out_bias", &AttentionSpec::out_bias);
    visit("qkv_format", &AttentionSpec::qkv_format);
    visit("out_format", &AttentionSpec::out_format);
  }
};

/// Multi-head latent attention. The cache holds one latent and one rotary key for all heads.
struct LatentAttentionSpec {
  static constexpr const char* kKind = "latent_attention";

  int heads = 0;
  int query_rank = 0;  // Of the normed projection that queries come from; 0 if they come from the residual.
  int latent = 0;
  int key_dim = 0;  // Without the rotary dimensions, which follow in each query head.
  int value_dim = 0;
  float scale = 1;
  RotarySpec rotary;
  IndexerSpec indexer;                           // Its queries come from the normed projection.
  float norm_epsilon = 1e-6F;                    // Of the two inner norms.
  bool bias = false;                             // On the projections down, and on the output.
  WeightFormat in_format = WeightFormat::Dense;  // The latent's expansion is never quantised.
  WeightFormat out_format = WeightFormat::Dense;

  bool operator==(const LatentAttentionSpec&) const = default;

  static void fields(auto visit) {
    visit("heads", &LatentAttentionSpec::heads);
    visit("query_rank", &LatentAttentionSpec::query_rank);
    visit("latent", &LatentAttentionSpec::latent);
    visit("key_dim", &LatentAttentionSpec::key_dim);
    visit("value_dim", &LatentAttentionSpec::value_dim);
    visit("scale", &LatentAttentionSpec::scale);
    visit("rotary", &LatentAttentionSpec::rotary);
    visit("indexer", &LatentAttentionSpec::indexer);
    visit("norm_epsilon", &LatentAttentionSpec::norm_epsilon);
    visit("bias", &LatentAttentionSpec::bias);
    visit("in_format", &LatentAttentionSpec::in_format);
    visit("out_format", &LatentAttentionSpec::out_format);
  }
};

/// Attention with one head as key and value, to a window of tokens and to pooled keys of all before. The rotary
/// embedding turns the last dimensions of a head, and is undone on its output. Groups of heads share a first output
/// product.
struct CompressedAttentionSpec {
  static constexpr const char* kKind = "compressed_attention";

  int heads = 0;
  int head_dim = 0;
  int query_rank = 0;
  int groups = 0;
  int group_rank = 0;  // Outputs of a group's product.
  int window = 0;
  float scale = 1;
  RotarySpec rotary;
  int ratio = 0;  // Tokens of a pooled key. With 0 there are none.
  KeyPooling pooling = KeyPooling::Gated;
  IndexerSpec indexer;  // Without one, a row sees all pooled keys.
  WeightFormat in_format = WeightFormat::Dense;
  WeightFormat out_format = WeightFormat::Dense;

  bool operator==(const CompressedAttentionSpec&) const = default;

  static void fields(auto visit) {
    visit("heads", &CompressedAttentionSpec::heads);
    visit("head_dim", &CompressedAttentionSpec::head_dim);
    visit("query_rank", &CompressedAttentionSpec::query_rank);
    visit("groups", &CompressedAttentionSpec::groups);
    visit("group_rank", &CompressedAttentionSpec::group_rank);
    visit("window", &CompressedAttentionSpec::window);
    visit("scale", &CompressedAttentionSpec::scale);
    visit("rotary", &CompressedAttentionSpec::rotary);
    visit("ratio", &CompressedAttentionSpec::ratio);
    visit("pooling", &CompressedAttentionSpec::pooling);
    visit("indexer", &CompressedAttentionSpec::indexer);
    visit("in_format", &CompressedAttentionSpec::in_format);
    visit("out_format", &CompressedAttentionSpec::out_format);
  }
};

/// A recurrent layer with a matrix of state for each head: Gated DeltaNet or Mamba2. Queries, keys and values, which
/// Mamba2 calls C, B and x, first pass a causal convolution and SiLU.
struct ScanSpec {
  static constexpr const char* kKind = "scan";

  ScanRule rule = ScanRule::GatedDelta;
  int heads = 0;
  int key_heads = 0;  // Mamba2's groups.
  int key_dim = 0;
  int value_dim = 0;
  int taps = 0;
  bool conv_bias = false;
  bool bias = false;   // On both projections.
  float min_step = 0;  // Time steps are clamped to these. A maximum of 0 is none.
  float max_step = 0;
  bool sigmoid_gate = false;  // In place of SiLU, under the delta rule.

  /// Unless it is 0, this is Kimi's delta attention. Each dimension of the keys has a time step of its own, and the
  /// steps and the gate each come through a projection of this width.
  int gate_rank = 0;

  WeightFormat in_format = WeightFormat::Dense;
  WeightFormat out_format = WeightFormat::Dense;

  bool operator==(const ScanSpec&) const = default;

  static void fields(auto visit) {
    visit("rule", &ScanSpec::rule);
    visit("heads", &ScanSpec::heads);
    visit("key_heads", &ScanSpec::key_heads);
    visit("key_dim", &ScanSpec::key_dim);
    visit("value_dim", &ScanSpec::value_dim);
    visit("taps", &ScanSpec::taps);
    visit("conv_bias", &ScanSpec::conv_bias);
    visit("bias", &ScanSpec::bias);
    visit("min_step", &ScanSpec::min_step);
    visit("max_step", &ScanSpec::max_step);
    visit("sigmoid_gate", &ScanSpec::sigmoid_gate);
    visit("gate_rank", &ScanSpec::gate_rank);
    visit("in_format", &ScanSpec::in_format);
    visit("out_format", &ScanSpec::out_format);
  }
};

/// out_gate * convolution(in_gate * x), in as many channels as the residual has.
struct ShortConvSpec {
  static constexpr const char* kKind = "short_conv";

  int taps = 0;
  bool bias = false;  // On the convolution and both projections.
  WeightFormat in_format = WeightFormat::Dense;
  WeightFormat out_format = WeightFormat::Dense;

  bool operator==(const ShortConvSpec&) const = default;

  static void fields(auto visit) {
    visit("taps", &ShortConvSpec::taps);
    visit("bias", &ShortConvSpec::bias);
    visit("in_format", &ShortConvSpec::in_format);
    visit("out_format", &ShortConvSpec::out_format);
  }
};

/// Per-layer embeddings. A layer has a token table of its own, and a projection of the token's embedding. The residual
/// gates the sum of the two.
struct LayerInputSpec {
  static constexpr const char* kKind = "layer_input";

  int width = 0;
  Activation activation = Activation::None;
  WeightFormat in_format = WeightFormat::Dense;  // The table has the format of the model's.
  WeightFormat out_format = WeightFormat::Dense;

  bool operator==(const LayerInputSpec&) const = default;

  static void fields(auto visit) {
    visit("width", &LayerInputSpec::width);
    visit("activation", &LayerInputSpec::activation);
    visit("in_format", &LayerInputSpec::in_format);
    visit("out_format", &LayerInputSpec::out_format);
  }
};

/// Embeddings of hashed n-grams, which go straight into the residual's streams. Each length from 2 on has as many
/// heads. A head's hash is the XOR of the last tokens times their multipliers, modulo its size.
struct NgramSpec {
  static constexpr const char* kKind = "ngrams";

  std::vector<int64_t> multipliers;  // The newest token's first.
  std::vector<int> sizes;            // Rows of each head's part of the table.
  int table_rows = 0;                // With any padding after the last.
  int head_dim = 0;
  int separator = 0;  // The token that stands for all before the sequence, and for all before itself.
  int taps = 0;       // Of a convolution whose dilation is the longest n-gram.
  WeightFormat format = WeightFormat::Dense;  // Of the projections. The table is never quantised.

  bool operator==(const NgramSpec&) const = default;

  static void fields(auto visit) {
    visit("multipliers", &NgramSpec::multipliers);
    visit("sizes", &NgramSpec::sizes);
    visit("table_rows", &NgramSpec::table_rows);
    visit("head_dim", &NgramSpec::head_dim);
    visit("separator", &NgramSpec::separator);
    visit("taps", &NgramSpec::taps);
    visit("format", &NgramSpec::format);
  }
};

struct MlpSpec {
  static constexpr const char* kKind = "mlp";

  int width = 0;
  Activation activation = Activation::None;
  bool gated = false;    // activation(gate(x)) * up(x)
  float gate_limit = 0;  // See Linear.
  float up_offset = 1;
  bool bias = false;
  WeightFormat up_format = WeightFormat::Dense;  // The gate's too.
  WeightFormat down_format = WeightFormat::Dense;

  bool operator==(const MlpSpec&) const = default;

  static void fields(auto visit) {
    visit("width", &MlpSpec::width);
    visit("activation", &MlpSpec::activation);
    visit("gated", &MlpSpec::gated);
    visit("gate_limit", &MlpSpec::gate_limit);
    visit("up_offset", &MlpSpec::up_offset);
    visit("bias", &MlpSpec::bias);
    visit("up_format", &MlpSpec::up_format);
    visit("down_format", &MlpSpec::down_format);
  }
};

struct RouterSpec {
  RouterScore score = RouterScore::Softmax;
  bool bias = false;         // On the logits.
  bool choice_bias = false;  // Added to sigmoid scores for the choice, and not for the weights.
  int groups = 1;            // Experts are chosen from the best `top_groups`. A group scores the sum of its best two.
  int top_groups = 1;
  float epsilon = 0;           // Added to the sum that normalises sigmoid scores.
  float scale = 1;             // Of the weights.
  bool expert_scales = false;  // Each expert's weight has a learned factor too.
  bool weighs_inputs = false;  // The weights multiply the experts' inputs, and not their outputs.
  bool by_token = false;       // A table gives each token id its experts, and the scores only weigh them.

  bool operator==(const RouterSpec&) const = default;

  static void fields(auto visit) {
    visit("score", &RouterSpec::score);
    visit("bias", &RouterSpec::bias);
    visit("choice_bias", &RouterSpec::choice_bias);
    visit("groups", &RouterSpec::groups);
    visit("top_groups", &RouterSpec::top_groups);
    visit("epsilon", &RouterSpec::epsilon);
    visit("scale", &RouterSpec::scale);
    visit("expert_scales", &RouterSpec::expert_scales);
    visit("weighs_inputs", &RouterSpec::weighs_inputs);
    visit("by_token", &RouterSpec::by_token);
  }
};

/// A mixture of experts. The router is never quantised, since its errors would change the choices.
struct MoeSpec {
  static constexpr const char* kKind = "moe";

  int experts = 0;
  int top_k = 0;
  bool normalizes = false;  // The chosen experts' weights add up to 1.
  MlpSpec expert;
  RouterSpec router;
  int shared_width = 0;       // Of an expert that every token passes, if there is one.
  bool gates_shared = false;  // Its output is multiplied by the sigmoid of one more logit.
  int latent = 0;             // Unless it is 0, the routed experts work in this width, between two projections.

  /// The router and the routed experts norm the residual for themselves, and their sum and the shared expert's are
  /// normed before they meet. The router's input is divided by the root of its width.
  bool norms_apart = false;

  bool operator==(const MoeSpec&) const = default;

  static void fields(auto visit) {
    visit("experts", &MoeSpec::experts);
    visit("top_k", &MoeSpec::top_k);
    visit("normalizes", &MoeSpec::normalizes);
    visit("expert", &MoeSpec::expert);
    visit("router", &MoeSpec::router);
    visit("shared_width", &MoeSpec::shared_width);
    visit("gates_shared", &MoeSpec::gates_shared);
    visit("latent", &MoeSpec::latent);
    visit("norms_apart", &MoeSpec::norms_apart);
  }
};

/// Attention and an MLP that read the same residual, and share one output product and one all-reduce.
struct ParallelSpec {
  static constexpr const char* kKind = "parallel";

  AttentionSpec attention;
  MlpSpec mlp;
  bool shares_norm = false;

  bool operator==(const ParallelSpec&) const = default;

  static void fields(auto visit) {
    visit("attention", &ParallelSpec::attention);
    visit("mlp", &ParallelSpec::mlp);
    visit("shares_norm", &ParallelSpec::shares_norm);
  }
};

using BlockSpec = std::variant<AttentionSpec, MlpSpec, MoeSpec, ParallelSpec, LatentAttentionSpec, ScanSpec,
                               ShortConvSpec, LayerInputSpec, CompressedAttentionSpec, NgramSpec>;

/// A struct that lists its fields.
template <class T>
concept HasFields = requires { T::fields([](const char*, auto) {}); };

}  // namespace shardwise
