// Which specs the engine can run.

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <numeric>
#include <utility>

#include "backend/ngrams.hpp"
#include "backend/streams.hpp"
#include "core/errors.hpp"
#include "model/spec.hpp"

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

void validate_rotary(const RotarySpec& rotary) {
  require(std::ssize(rotary.long_frequencies) ==
              (rotary.scaling == RotaryScaling::Switched ? std::ssize(rotary.frequencies) : 0),
          "has rotary frequencies of unequal number");
  require(rotary.scaling == RotaryScaling::Fixed || rotary.threshold > 0, "scales its rotary from no length");
}

bool has_rms_norms(const ModelSpec& model) {
  return model.norm == NormKind::Rms && model.norm_weight && !model.norm_bias;
}

void validate_head_rules(const AttentionSpec& block, const ModelSpec& model) {
  require(!block.norms_span_heads || (block.head_norms && block.head_norm_weights && has_rms_norms(model) &&
                                      block.qkv_limit == 0 && block.kv_distance == 0 && !block.values_from_keys),
          "has norms over all heads, which must be plain RMS norms of its own queries and keys");
  require(!block.norms_span_heads || block.heads + block.kv_heads <= padded(model.hidden),
          "has more heads under one norm than its residual has columns");
  require(std::isfinite(block.temperature.gain) && block.temperature.period >= 1 && block.temperature.lead >= 0 &&
              block.temperature.lead <= model.context,
          "has an attention temperature that is infinite, or has no period");
}

void validate_indexer(const IndexerSpec& indexer, const RotarySpec& rotary, const ModelSpec& model) {
  if (indexer == IndexerSpec{}) return;
  require_sizes({{"count of chosen keys", indexer.top_k},
                 {"count of tokens for an index key", indexer.ratio},
                 {"budget of tokens", int64_t{indexer.top_k} * indexer.ratio}});
  require(model.causal && has_rms_norms(model), "has an indexer, which needs a causal model with RMS norms");
  if (indexer.reuses_choice) return;
  require_sizes({{"count of index heads", indexer.heads},
                 {"size of an index head", indexer.head_dim},
                 {"indexer's width", int64_t{indexer.heads} * indexer.head_dim}});
  require(2 * std::ssize(rotary.frequencies) <= indexer.head_dim, "rotates more dimensions than its index heads have");
  require(indexer.pooling == KeyPooling::Mean || (indexer.head_dim % kTile == 0 && indexer.ratio > 1),
          "gates its index keys, which needs groups of several tokens and heads that are multiples of 16");
  require_cap(indexer.layer_norm_epsilon);
}

void validate_block(const AttentionSpec& block, const ModelSpec& model) {
  validate_indexer(block.indexer, block.rotary, model);
  require(block.indexer.top_k == 0 || (block.window == 0 && block.score_cap == 0 && block.alibi_slopes.empty() &&
                                       model.images.two_way != TwoWayLayers::All),
          "has an indexer beside a window, a cap on scores, ALiBi or two-way attention");
  require_sizes({{"head count", block.heads},
                 {"key/value head count", block.kv_heads},
                 {"head size", block.head_dim},
                 {"attention width", int64_t{block.heads} * block.head_dim}});
  if (block.heads % block.kv_heads != 0) {
    fail(ErrorKind::Config, "the model's ", block.heads, " query heads are no multiple of its ", block.kv_heads,
         " key/value heads; correct the config");
  }
  const auto pairs = std::ssize(block.rotary.frequencies);
  if (2 * pairs > block.head_dim) {
    fail(ErrorKind::Config, "the model rotates ", 2 * pairs, " dimensions of heads that have ", block.head_dim,
         "; correct the config");
  }
  validate_rotary(block.rotary);
  validate_head_rules(block, model);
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

void validate_block(const LatentAttentionSpec& block, const ModelSpec& model) {
  const int64_t widest = std::max({block.key_dim, block.value_dim, block.latent});
  require_sizes({{"head count", block.heads},
                 {"latent size", block.latent},
                 {"key size", block.key_dim},
                 {"value size", block.value_dim},
                 {"count of rotary pairs", std::ssize(block.rotary.frequencies)},
                 {"query rank", std::max(block.query_rank, 1)},
                 {"attention width", block.heads * (widest + 2 * std::ssize(block.rotary.frequencies))}});
  validate_rotary(block.rotary);
  validate_indexer(block.indexer, block.rotary, model);
  require(block.indexer.top_k == 0 || block.query_rank > 0, "has an indexer, and no query rank for it to read");
  require_cap(block.norm_epsilon);
  require(block.query_rank >= 0 && model.causal && has_rms_norms(model),
          "has latent attention, which needs a causal model with RMS norms");
}

void validate_block(const CompressedAttentionSpec& block, const ModelSpec& model) {
  require_sizes({{"head count", block.heads},
                 {"head size", block.head_dim},
                 {"query rank", block.query_rank},
                 {"count of output groups", block.groups},
                 {"rank of an output group", block.group_rank},
                 {"window", block.window},
                 {"attention width", int64_t{block.heads} * block.head_dim},
                 {"output width", int64_t{block.groups} * block.group_rank}});
  if (block.heads % block.groups != 0 || block.head_dim % kTile != 0) {
    fail(ErrorKind::Config, "the model has ", block.heads, " heads of ", block.head_dim, " in ", block.groups,
         " output groups; it needs equal groups, and heads that are multiples of ", kTile);
  }
  require(2 * std::ssize(block.rotary.frequencies) <= block.head_dim, "rotates more dimensions than its heads have");
  validate_rotary(block.rotary);
  validate_indexer(block.indexer, block.rotary, model);
  if (block.ratio != 0) require_sizes({{"count of tokens for a pooled key", block.ratio}});
  require(block.ratio != 1 && (block.indexer.top_k == 0 || block.indexer.ratio == block.ratio),
          "pools the keys of single tokens, or indexes other groups than it pools");
  require(model.causal && has_rms_norms(model), "has compressed attention, which needs a causal model with RMS norms");
}

void validate_taps(int taps, const ModelSpec& model) {
  if (taps < 1 || taps > kTaps)
    fail(ErrorKind::Config, "the model's convolutions span ", taps, " tokens; they must span 1 to ", kTaps);
  require(model.causal, "is an encoder, and so cannot be recurrent");
}

void validate_block(const ScanSpec& block, const ModelSpec& model) {
  require_sizes({{"count of recurrent heads", block.heads},
                 {"count of recurrent key heads", block.key_heads},
                 {"recurrent key size", block.key_dim},
                 {"recurrent value size", block.value_dim},
                 {"recurrent width", int64_t{block.heads} * std::max(block.key_dim, block.value_dim)},
                 {"state of a recurrent head", int64_t{block.key_dim} * block.value_dim}});
  if (block.heads % block.key_heads != 0) {
    fail(ErrorKind::Config, "the model's ", block.heads, " recurrent heads are no multiple of its ", block.key_heads,
         " key heads or groups; correct the config");
  }
  validate_taps(block.taps, model);
  if (block.gate_rank != 0) require_sizes({{"rank of the recurrent gates", block.gate_rank}});
  require(block.rule == ScanRule::GatedDelta || (block.gate_rank == 0 && !block.sigmoid_gate),
          "has Mamba2 layers with the gates of the delta rule");
  require_cap(block.min_step);
  require_cap(block.max_step);
  require(has_rms_norms(model), "has recurrent layers, which need RMS norms");
}

void validate_block(const ShortConvSpec& block, const ModelSpec& model) { validate_taps(block.taps, model); }

void validate_block(const NgramSpec& block, const ModelSpec& model) {
  const auto longest = std::ssize(block.multipliers);
  const auto heads = std::ssize(block.sizes);
  if (longest < 2 || longest > kMaxNgram || heads < 1 || heads > kMaxNgramHeads || heads % (longest - 1) != 0) {
    fail(ErrorKind::Config, "the model has ", heads, " heads for n-grams of up to ", longest,
         " tokens; it may have up to ", kMaxNgramHeads, ", as many for each length, and a longest of 2 to ", kMaxNgram);
  }
  require_sizes({{"size of an n-gram head", block.head_dim}, {"n-gram width", heads * block.head_dim}});
  require(std::ranges::min(block.sizes) > 0 &&
              std::accumulate(block.sizes.begin(), block.sizes.end(), int64_t{0}) <= block.table_rows &&
              block.table_rows <= 1 << 30,
          "has n-gram heads that are empty or that its table cannot hold, or a table of more than 2^30 rows");
  require(block.separator >= 0 && block.separator < model.vocabulary, "separates n-grams by a token that it lacks");
  validate_taps(block.taps, model);
  require(model.has_streams() && model.streams.mixing == StreamMixing::Gated,
          "has n-gram embeddings, which need gated residual streams");
}

void validate_block(const LayerInputSpec& block, const ModelSpec& model) {
  require_sizes({{"width of per-layer inputs", block.width}});
  require(has_rms_norms(model) && model.norm_placement == NormPlacement::Before && model.embedding == model.hidden,
          "has per-layer inputs, which need RMS norms before the blocks, and embeddings as wide as the model");
}

void validate_block(const MlpSpec& block, const ModelSpec&) {
  require_sizes({{"MLP width", block.width}});
  require_cap(block.gate_limit);
  require_cap(block.up_offset);
  require(block.gated || block.gate_limit == 0, "limits a gate that it lacks");
}

void validate_router(const RouterSpec& router, const MoeSpec& block) {
  require(router.score != RouterScore::Softmax ||
              (!router.choice_bias && !router.by_token && router.top_groups == router.groups),
          "has a softmax router with a correction bias, groups or a table of experts");
  const bool limits = router.top_groups != router.groups;
  if (router.top_groups < 1 || router.top_groups > router.groups ||
      (limits &&
       (router.groups > kMaxExpertGroups || block.experts % router.groups != 0 || block.experts < 2 * router.groups ||
        block.experts / router.groups * router.top_groups < block.top_k))) {
    fail(ErrorKind::Config, "the model chooses ", block.top_k, " of ", block.experts, " experts from ",
         router.top_groups, " of ", router.groups, " groups; it needs up to ", kMaxExpertGroups,
         " equal groups of 2 or more, and enough experts in those chosen");
  }
  require(std::isfinite(router.scale), "scales its experts by no number");
  require_cap(router.epsilon);
}

void validate_block(const MoeSpec& block, const ModelSpec& model) {
  constexpr int64_t kMaxRows = 1 << 30;  // Of all experts together.
  if (block.experts > kMaxExperts || block.top_k < 1 || block.top_k > block.experts) {
    fail(ErrorKind::Config, "the model chooses ", block.top_k, " of ", block.experts,
         " experts; it must choose from 1 to all, of at most ", kMaxExperts);
  }
  require(block.expert.width > 0 && int64_t{block.experts} * std::max(block.expert.width, model.hidden) < kMaxRows / 2,
          "has experts that are empty or too large");
  validate_block(block.expert, model);
  validate_router(block.router, block);
  if (block.shared_width != 0) require_sizes({{"width of the shared expert", block.shared_width}});
  require(block.shared_width > 0 || (!block.gates_shared && block.latent == 0 && !block.norms_apart),
          "lacks the shared expert that its other settings need");
  require(!block.expert.bias || (block.shared_width == 0 && !block.router.weighs_inputs),
          "has experts with biases, which allow neither a shared expert nor weights on their inputs");
  require(block.latent >= 0 && block.latent <= model.hidden, "has latent experts that are wider than itself");
  require(int{block.gates_shared} + int{block.latent > 0} + int{block.norms_apart} <= 1,
          "has a gated shared expert, latent experts or experts with norms of their own, more than one at once");
  require(block.norms_apart == model.output_norms && (!block.norms_apart || has_rms_norms(model)),
          "has experts, which take output norms only together with RMS norms of their own");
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

void validate_layer(const ModelSpec& model, int index) {
  const std::vector<BlockSpec>& layer = model.layers[index];
  for (const BlockSpec& block : layer) std::visit([&](const auto& kind) { validate_block(kind, model); }, block);
  const int mixers = count_parts<AttentionSpec>(layer) + count_parts<LatentAttentionSpec>(layer) +
                     count_parts<CompressedAttentionSpec>(layer) + count_parts<ScanSpec>(layer) +
                     count_parts<ShortConvSpec>(layer);
  require(!layer.empty() && mixers <= 1 && count_parts<MlpSpec>(layer) <= 1 &&
              count_parts<LayerInputSpec>(layer) <= 1 && count_parts<NgramSpec>(layer) <= 1,
          "has a layer that is empty, or whose blocks would share the names of their tensors");
  for_each_part<AttentionSpec>(layer, [&](const AttentionSpec& block) {
    if (block.kv_distance == 0) return;
    bool has_source = false;
    if (block.kv_distance > 0 && block.kv_distance <= index) {
      for_each_part<AttentionSpec>(model.layers[index - block.kv_distance], [&](const AttentionSpec& source) {
        has_source = source.kv_distance == 0 && source.heads == block.heads && source.kv_heads == block.kv_heads &&
                     source.head_dim == block.head_dim && source.window == block.window;
      });
    }
    require(has_source, "has a layer that reads keys and values which no earlier layer of its shape keeps");
  });
}

// The limit on all ranks together keeps every count of rows far within an int.
void validate_adapters(const std::vector<AdapterSpec>& adapters) {
  constexpr int kMaxRankSum = 1 << 13;
  if (std::ssize(adapters) > kMaxAdapters)
    fail(ErrorKind::Config, adapters.size(), " adapters are too many; load at most ", kMaxAdapters);
  std::map<std::string, int> rank_sums;
  for (const AdapterSpec& adapter : adapters) {
    for (const auto& [module, factors] : adapter.modules) {
      if (factors.rank < 1 || factors.rank > kMaxAdapterRank || !std::isfinite(factors.scale)) {
        fail(ErrorKind::Config, "adapter ", adapter.name, " gives ", module, " a rank of ", factors.rank,
             " and a scale of ", factors.scale, "; use a rank from 1 to ", kMaxAdapterRank, " and a finite scale");
      }
      rank_sums[module] += factors.rank;
      if (rank_sums[module] > kMaxRankSum)
        fail(ErrorKind::Config, "the adapters' ranks for ", module, " add up to more than ", kMaxRankSum,
             "; load fewer");
    }
  }
}

void validate_streams(const ModelSpec& model) {
  const StreamsSpec& streams = model.streams;
  if (streams.count == 1) return;
  if (streams.count < 1 || streams.count > kMaxStreams || model.hidden % kTile != 0) {
    fail(ErrorKind::Config, "the model has ", streams.count, " residual streams of ", model.hidden,
         "; it may have up to ", kMaxStreams, ", of a multiple of ", kTile);
  }
  const bool is_gated = streams.mixing == StreamMixing::Gated;
  require_sizes({is_gated ? std::pair("rank of the streams' gates", streams.gate_rank)
                          : std::pair("count of Sinkhorn iterations", streams.iterations)});
  require_cap(streams.epsilon);
  require(model.causal && has_rms_norms(model) && model.norm_placement == NormPlacement::Before &&
              model.input_norms != is_gated && model.final_norm != is_gated && !model.output_norms &&
              !model.embedding_norm && !model.layer_scales && model.embedding == model.hidden &&
              model.all<ParallelSpec>().empty() && model.all<LayerInputSpec>().empty() &&
              std::ranges::all_of(model.all<MoeSpec>(), [](const MoeSpec* block) { return block->latent == 0; }),
          "has several residual streams, and norms or blocks that need a single one");
}

void validate_choices(const ModelSpec& model) {
  const IndexerSpec* last = nullptr;
  for (const IndexerSpec* indexer : model.all<IndexerSpec>()) {
    require(
        !indexer->reuses_choice || (last != nullptr && last->top_k == indexer->top_k && last->ratio == indexer->ratio),
        "has a layer that reuses keys which no earlier layer of its budget has chosen");
    if (indexer->top_k > 0) last = indexer;
  }
}

void validate_images(const ModelSpec& model) {
  const std::vector<float>& axes = model.images.rotary_axes;
  require(std::ranges::all_of(axes, [](float axis) { return axis == 0 || axis == 1 || axis == 2; }),
          "has a rotary axis other than time, height and width");
  for (const RotarySpec* rotary : model.all<RotarySpec>()) {
    require(axes.empty() || rotary->frequencies.empty() || rotary->frequencies.size() == axes.size(),
            "has M-RoPE sections that do not add up to its rotary pairs");
  }
  require(model.images.table_token < model.vocabulary, "pads images with a token that it lacks");
  require(model.images.two_way == TwoWayLayers::None || !model.is_recurrent(),
          "is recurrent, and so cannot see an image both ways");
}

}  // namespace

void ModelSpec::validate() const {
  require_sizes({{"vocabulary size", vocabulary},
                 {"context length", context},
                 {"hidden size", hidden},
                 {"embedding width", embedding},
                 {"layer count", std::ssize(layers)}});
  for (int layer = 0; layer < std::ssize(layers); ++layer) validate_layer(*this, layer);
  require(!head_counts().empty(), "has no attention");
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
  for (const auto& [module, format] : formats) {
    if (format.is_valid()) continue;
    fail(ErrorKind::Config, module, " has ", name_of(format.codes), " weights in groups of ", format.group,
         format.fp8_inputs ? " with fp8 inputs" : "", ", which no kernel takes; use another checkpoint");
  }
  validate_adapters(adapters);
  validate_streams(*this);
  validate_choices(*this);
  validate_images(*this);
  require_cap(logit_cap);
  require_cap(output_norm_epsilon);
  require(std::isfinite(logit_scale) && std::isfinite(branch_scale), "scales its logits or its blocks by no number");
  require(input_norms || norm_placement == NormPlacement::Before, "places norms that it lacks");
}

}  // namespace shardwise
