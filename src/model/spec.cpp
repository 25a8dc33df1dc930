#include "model/spec.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <utility>

#include "core/errors.hpp"

namespace shardwise {
namespace {

void require(bool holds, const char* problem) {
  if (!holds) fail(ErrorKind::Config, "the model ", problem, "; correct the config");
}

void require_sizes(std::initializer_list<std::pair<const char*, int64_t>> sizes) {
  // Keeps sums of a few sizes inside an int, and positions exact in a float.
  constexpr int64_t kLargest = 1 << 24;
  for (const auto& [name, size] : sizes) {
    if (size < 1 || size > kLargest) {
      fail(ErrorKind::Config, "the model's ", name, " is ", size, "; it must be between 1 and ", kLargest);
    }
  }
}

void require_cap(float cap) {
  require(std::isfinite(cap) && cap >= 0, "has a cap or limit that is negative or infinite");
}

void validate_block(const AttentionSpec& block, const ModelSpec& model) {
  require_sizes({{"head count", block.heads},
                 {"key/value head count", block.kv_heads},
                 {"head size", block.head_dim},
                 {"attention width", int64_t{block.heads} * block.head_dim}});
  if (block.heads % block.kv_heads != 0) {
    fail(ErrorKind::Config, "the model's ", block.heads, " query heads are no multiple of its ", block.kv_heads,
         " key/value heads; correct the config");
  }
  const RotarySpec& rotary = block.rotary;
  const auto pairs = std::ssize(rotary.frequencies);
  if (2 * pairs > block.head_dim) {
    fail(ErrorKind::Config, "the model rotates ", 2 * pairs, " dimensions of heads that have ", block.head_dim,
         "; correct the config");
  }
  require(std::ssize(rotary.long_frequencies) == (rotary.scaling == RotaryScaling::Switched ? pairs : 0),
          "has rotary frequencies of unequal number");
  require(rotary.scaling == RotaryScaling::Fixed || rotary.threshold > 0, "scales its rotary from no length");
  if (!block.alibi_slopes.empty() && std::ssize(block.alibi_slopes) != block.heads) {
    fail(ErrorKind::Config, "the model has ", block.alibi_slopes.size(), " ALiBi slopes for ", block.heads, " heads");
  }
  require(!block.bfloat16_alibi || !block.alibi_slopes.empty(), "rounds ALiBi slopes that it lacks");
  if (block.window < 0) fail(ErrorKind::Config, "an attention window of ", block.window, " is negative");
  require(model.causal || (block.alibi_slopes.empty() && block.window == 0),
          "is an encoder, and so can have neither windows nor ALiBi");
  require_cap(block.qkv_limit);
  require_cap(block.score_cap);
}

void validate_block(const MlpSpec& block, const ModelSpec&) { require_sizes({{"MLP width", block.width}}); }

void validate_block(const MoeSpec& block, const ModelSpec& model) {
  constexpr int kMaxExperts = 4096;
  constexpr int64_t kMaxRows = 1 << 30;  // Of all experts together.
  if (block.experts > kMaxExperts || block.top_k < 1 || block.top_k > block.experts) {
    fail(ErrorKind::Config, "the model chooses ", block.top_k, " of ", block.experts,
         " experts; it must choose from 1 to all, of at most ", kMaxExperts);
  }
  require(block.expert.width > 0 && int64_t{block.experts} * std::max(block.expert.width, model.hidden) < kMaxRows / 2,
          "has experts that are empty or too large");
  require(block.expert.gated && !block.expert.bias && !model.output_norms,
          "has experts, which must be gated, without biases or output norms");
}

void validate_block(const ParallelSpec& block, const ModelSpec& model) {
  validate_block(block.attention, model);
  validate_block(block.mlp, model);
  require(model.norm_placement == NormPlacement::Before && !model.output_norms,
          "has parallel blocks, which need their norms before attention and the MLP");
  require(block.attention.out_format == block.mlp.down_format, "has two formats in a parallel block's output matrix");
}

template <class Part>
int count_parts(const std::vector<BlockSpec>& layer) {
  int count = 0;
  for_each_part<Part>(layer, [&](const Part&) { ++count; });
  return count;
}

}  // namespace

void ModelSpec::validate() const {
  require_sizes({{"vocabulary size", vocabulary},
                 {"context length", context},
                 {"hidden size", hidden},
                 {"embedding width", embedding},
                 {"layer count", std::ssize(layers)}});
  for (const std::vector<BlockSpec>& layer : layers) {
    for (const BlockSpec& block : layer) std::visit([&](const auto& kind) { validate_block(kind, *this); }, block);
    require(!layer.empty() && count_parts<AttentionSpec>(layer) <= 1 && count_parts<MlpSpec>(layer) <= 1,
            "has a layer that is empty, or whose blocks would share the names of their tensors");
  }
  require(!all<AttentionSpec>().empty(), "has no attention");
  const RotarySpec* scaled = nullptr;
  for (const RotarySpec* rotary : all<RotarySpec>()) {
    if (rotary->scaling == RotaryScaling::Fixed) continue;
    require(scaled == nullptr || (scaled->scaling == rotary->scaling && scaled->threshold == rotary->threshold),
            "scales its rotary in two ways");
    scaled = rotary;
  }
  if (!std::isfinite(norm_epsilon) || norm_epsilon < 0) {
    fail(ErrorKind::Config, "the model's norm epsilon is ", norm_epsilon, "; it must be 0 or more");
  }
  require(norm_placement != NormPlacement::After || !final_norm, "has blocks that end in a norm, and a final norm too");
  require(!output_norms || norm_placement == NormPlacement::Before,
          "has output norms, which need its other norms before the blocks");
  require(token_types >= 0 && token_types <= vocabulary, "has more token types than tokens");
  require(token_format == WeightFormat::Dense || token_format == WeightFormat::Int8,
          "has a token table that is neither dense nor in int8");
  require_cap(logit_cap);
}

void ModelSpec::quantize(WeightFormat format) {
  for_each_part<WeightFormat>(layers, [&](WeightFormat& own) { own = format; });
  token_format = head_format = format == WeightFormat::Dense ? format : WeightFormat::Int8;
}

void ModelSpec::copy_formats(const ModelSpec& from) {
  const std::vector<const WeightFormat*> formats = from.all<WeightFormat>();
  auto next = formats.begin();
  for_each_part<WeightFormat>(*this, [&](WeightFormat& own) {
    if (next != formats.end()) own = **next++;
  });
}

WeightFormat ModelSpec::narrowest_format() const {
  return *std::ranges::min(all<WeightFormat>(), [](auto* one, auto* other) { return is_narrower(*one, *other); });
}

}  // namespace shardwise
