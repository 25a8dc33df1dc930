#include "model/spec.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/errors.hpp"

namespace shardwise {

namespace {

void require(bool holds, const char* problem) {
  if (!holds) fail(ErrorKind::Config, "the model ", problem, "; correct the config");
}

void validate_experts(const ModelSpec& spec) {
  constexpr int kMaxExperts = 4096;
  constexpr int64_t kMaxRows = 1 << 30;  // Of all experts together.
  require(std::ranges::any_of(spec.layers, &LayerSpec::has_experts) == (spec.experts > 0),
          "has experts in no layer, or layers without any");
  if (spec.experts == 0) return;
  if (spec.experts > kMaxExperts || spec.top_k_experts < 1 || spec.top_k_experts > spec.experts) {
    fail(ErrorKind::Config, "the model chooses ", spec.top_k_experts, " of ", spec.experts,
         " experts; it must choose from 1 to all, of at most ", kMaxExperts);
  }
  require(spec.expert_mlp > 0 && int64_t{spec.experts} * std::max(spec.expert_mlp, spec.hidden) < kMaxRows / 2,
          "has experts that are empty or too large");
  require(spec.gated_mlp && !spec.mlp_bias && !spec.output_norms && spec.block == BlockLayout::Sequential,
          "has experts, which need gated, sequential blocks without biases or output norms");
}

void validate_extras(const ModelSpec& spec) {
  const size_t pairs = spec.rotary_frequencies.size();
  require(spec.long_rotary_frequencies.size() == (spec.rotary_scaling == RotaryScaling::Switched ? pairs : 0) &&
              (spec.local_rotary_frequencies.empty() || spec.local_rotary_frequencies.size() == pairs),
          "has rotary frequencies of unequal number");
  require(spec.rotary_scaling == RotaryScaling::Fixed || spec.rotary_threshold > 0, "scales its rotary from no length");
  for (const float limit : {spec.qkv_limit, spec.score_cap, spec.logit_cap})
    require(std::isfinite(limit) && limit >= 0, "has a cap or limit that is negative or infinite");
  require(!spec.output_norms || (spec.block == BlockLayout::Sequential && spec.norm_placement == NormPlacement::Before),
          "has output norms, which need sequential blocks with their other norms before");
  require(!spec.bfloat16_alibi || !spec.alibi_slopes.empty(), "rounds ALiBi slopes that it lacks");
  require(spec.token_types >= 0 && spec.token_types <= spec.vocabulary, "has more token types than tokens");
  const bool sees_all = spec.alibi_slopes.empty() && std::ranges::none_of(spec.layers, &LayerSpec::window);
  require(spec.causal || sees_all, "is an encoder, and so can have neither windows nor ALiBi");
}

}  // namespace

void ModelSpec::validate() const {
  // Keeps sums of a few sizes inside an int, and positions exact in a float.
  constexpr int64_t kLargest = 1 << 24;
  const std::pair<const char*, int64_t> sizes[] = {{"vocabulary size", vocabulary},
                                                   {"context length", context},
                                                   {"hidden size", hidden},
                                                   {"embedding width", embedding},
                                                   {"head count", heads},
                                                   {"key/value head count", kv_heads},
                                                   {"head size", head_dim},
                                                   {"attention width", int64_t{heads} * head_dim},
                                                   {"MLP width", mlp},
                                                   {"layer count", std::ssize(layers)}};
  for (const auto& [name, size] : sizes) {
    if (size < 1 || size > kLargest) {
      fail(ErrorKind::Config, "the model's ", name, " is ", size, "; it must be between 1 and ", kLargest);
    }
  }
  if (heads % kv_heads != 0) {
    fail(ErrorKind::Config, "the model's ", heads, " query heads are no multiple of its ", kv_heads,
         " key/value heads; correct the config");
  }
  if (2 * std::ssize(rotary_frequencies) > head_dim) {
    fail(ErrorKind::Config, "the model rotates ", 2 * rotary_frequencies.size(), " dimensions of heads that have ",
         head_dim, "; correct the config");
  }
  if (!alibi_slopes.empty() && std::ssize(alibi_slopes) != heads) {
    fail(ErrorKind::Config, "the model has ", alibi_slopes.size(), " ALiBi slopes for ", heads, " heads");
  }
  if (!std::isfinite(norm_epsilon) || norm_epsilon < 0) {
    fail(ErrorKind::Config, "the model's norm epsilon is ", norm_epsilon, "; it must be 0 or more");
  }
  if (block != BlockLayout::Sequential && norm_placement != NormPlacement::Before) {
    fail(ErrorKind::Config, "parallel blocks need their norms before attention and the MLP");
  }
  if (norm_placement == NormPlacement::After && final_norm) {
    fail(ErrorKind::Config, "a model whose blocks end in a norm cannot have a final norm too");
  }
  for (const LayerSpec& layer : layers) {
    if (layer.window < 0) fail(ErrorKind::Config, "an attention window of ", layer.window, " is negative");
  }
  validate_experts(*this);
  validate_extras(*this);
}

}  // namespace shardwise
