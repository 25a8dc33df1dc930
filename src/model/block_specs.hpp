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
    visit("qkv_bias", &AttentionSpec::qkv_bias);
    visit("out_bias", &AttentionSpec::out_bias);
    visit("qkv_format", &AttentionSpec::qkv_format);
    visit("out_format", &AttentionSpec::out_format);
  }
};

struct MlpSpec {
  static constexpr const char* kKind = "mlp";

  int width = 0;
  Activation activation = Activation::None;
  bool gated = false;  // activation(gate(x)) * up(x)
  bool bias = false;
  WeightFormat up_format = WeightFormat::Dense;  // The gate's too.
  WeightFormat down_format = WeightFormat::Dense;

  bool operator==(const MlpSpec&) const = default;

  static void fields(auto visit) {
    visit("width", &MlpSpec::width);
    visit("activation", &MlpSpec::activation);
    visit("gated", &MlpSpec::gated);
    visit("bias", &MlpSpec::bias);
    visit("up_format", &MlpSpec::up_format);
    visit("down_format", &MlpSpec::down_format);
  }
};

/// A mixture of experts. The router is never quantised, since its errors would change the choices.
struct MoeSpec {
  static constexpr const char* kKind = "moe";

  int experts = 0;
  int top_k = 0;
  bool normalizes = false;  // The chosen experts' weights add up to 1.
  MlpSpec expert;

  bool operator==(const MoeSpec&) const = default;

  static void fields(auto visit) {
    visit("experts", &MoeSpec::experts);
    visit("top_k", &MoeSpec::top_k);
    visit("normalizes", &MoeSpec::normalizes);
    visit("expert", &MoeSpec::expert);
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

using BlockSpec = std::variant<AttentionSpec, MlpSpec, MoeSpec, ParallelSpec>;

/// A struct that lists its fields.
template <class T>
concept HasFields = requires { T::fields([](const char*, auto) {}); };

}  // namespace shardwise
