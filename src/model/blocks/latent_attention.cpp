#include "model/blocks/latent_attention.hpp"

#include "model/blocks/indexer.hpp"

namespace shardwise {
namespace {

/// Attention runs on the latents themselves, as on one key/value head. The expansion of keys is applied to each query
/// instead, and that of values to each head's output. A rank takes whole heads, and holds the whole cache.
class LatentAttentionBlock final : public Block {
 public:
  LatentAttentionBlock(const LatentAttentionSpec& spec, Declarations& out)
      : spec_(spec), split_(out.split_heads("attention_out", spec.out_format, spec.heads, spec.value_dim)) {
    const int heads = split_.own.size();
    const auto pairs = static_cast<int>(spec.rotary.frequencies.size());
    Attention& layer = entry_.layer;
    layer = {.heads = split_.own,
             .kv_heads = {0, 1},
             .group = spec.heads,
             .head_stride = padded(2 * pairs) + padded(spec.latent),
             .scale = spec.scale,
             .appends = false,
             .latent = padded(spec.latent),
             .rotary_pairs = pairs,
             .rotary_layout = spec.rotary.layout};
    out.kv_cache(layer, 1);
    angles_ = out.rotary_angles(spec.rotary);
    declare_projections(out);
    key_up_ = {.weight = by_head(out, "key_up", spec.latent, spec.key_dim),
               .heads = heads,
               .turned = padded(2 * pairs),
               .rotary_pairs = pairs,
               .rotary_layout = spec.rotary.layout};
    value_up_ = {.weight = by_head(out, "value_up", spec.value_dim, spec.latent), .heads = heads};
    out.head_product(key_up_);
    out.head_product(value_up_);
    absorbed_ = out.scratch(heads * layer.head_stride);
    attended_ = out.scratch(heads * layer.latent);
    output_.declare(out, split_, split_.output_matrix(out.name("attention_out"), out.spec.hidden), spec.bias, edges_);
  }

  void append(const StepContext& step) const override {
    LatentEntry entry = entry_;
    entry.layer.rotary = step.scratch(angles_).row<float>(0);
    down_.forward(step, step.normed, step.scratch(projected_));
    step.backend.append_latents(step, entry, step.scratch(projected_));
    if (indexer_) indexer_->append(step);
  }

  BlockOutput forward(const StepContext& step) const override {
    append(step);
    Backend& backend = step.backend;
    Attention layer = entry_.layer;
    HeadLinear key_up = key_up_;
    key_up.rotary = layer.rotary = step.scratch(angles_).row<float>(0);
    const Rows projected = step.scratch(projected_);
    Rows queries = projected.columns(layer.head_stride, projected.width - layer.head_stride);
    const SparseKeys keys = indexer_ ? indexer_->choose(step, queries) : SparseKeys{};
    if (spec_.query_rank > 0) {
      query_up_.forward(step, queries, step.scratch(queries_));
      queries = step.scratch(queries_);
    }
    backend.multiply_heads(queries, key_up, step.scratch(absorbed_));
    layer.rotary_pairs = 0;
    indexer_ ? backend.sparse_attention(step, layer, keys, step.scratch(absorbed_), step.scratch(attended_))
             : backend.attention(step, layer, step.scratch(absorbed_), step.scratch(attended_));
    backend.multiply_heads(step.scratch(attended_), value_up_, output_.inputs(step));
    return output_.forward(step);
  }

 private:
  int turned() const { return 2 * entry_.layer.rotary_pairs; }

  /// Adds the rank's query heads from row `to` on, and returns where they end. Both parts of a head are padded.
  int add_queries(const Declarations& out, int to, Projection& projection) const {
    const int size = spec_.key_dim + turned();
    Selection rows{.whole = spec_.heads * size};
    for (int head = split_.own.begin; head < split_.own.end; ++head) {
      const int middle = head * size + spec_.key_dim;
      rows.runs.push_back({{head * size, middle}, to});
      rows.runs.push_back({{middle, middle + turned()}, to + padded(spec_.key_dim)});
      to += padded(spec_.key_dim) + padded(turned());
    }
    projection.add(out.name("latent_query"), rows, out.format("latent_query", spec_.in_format), false);
    return to;
  }

  Norm inner_norm(Declarations& out, const char* module, int width) const {
    Norm norm = out.norm(module, width);
    norm.epsilon = spec_.norm_epsilon;
    return norm;
  }

  void declare_projections(Declarations& out) {
    const int latent = spec_.latent;
    const int rank = spec_.query_rank;
    const auto add = [&](const char* module, const Selection& rows) {
      down_.add(out.name(module), rows, out.format(module, spec_.in_format), spec_.bias);
    };
    add("latent_down", {latent + turned(), {{{0, latent}, padded(turned())}, {{latent, latent + turned()}, 0}}});
    const int first_query = entry_.layer.head_stride;
    if (rank > 0) add("query_down", select_all(rank, first_query));
    const int outputs = rank > 0 ? first_query + padded(rank) : add_queries(out, first_query, down_);
    down_.declare(out, outputs, out.spec.hidden);
    projected_ = out.scratch(outputs);
    entry_.latent_norm = inner_norm(out, "latent_norm", latent);
    if (rank == 0) return;

    entry_.query_norm = inner_norm(out, "query_down_norm", rank);
    if (spec_.indexer.top_k > 0)
      out.sparse_attention(entry_.layer, indexer_.emplace(spec_.indexer, out, spec_.rotary, rank).keys());
    const int queries = add_queries(out, 0, query_up_);
    query_up_.declare(out, queries, rank);
    queries_ = out.scratch(queries);
  }

  Matrix by_head(Declarations& out, const char* module, int outputs, int inputs) const {
    return out.matrix(
        {.outputs = split_.own.size() * padded(outputs),
         .inputs = padded(inputs),
         .pieces = {{out.name(module), select_heads(spec_.heads, split_.own, outputs), all_inputs(inputs)}}});
  }

  const LatentAttentionSpec& spec_;
  Split split_;
  LatentEntry entry_;
  Projection down_;
  std::optional<Indexer> indexer_;
  Projection query_up_;
  HeadLinear key_up_;
  HeadLinear value_up_;
  MixerOutput output_;
  Scratch angles_;
  Scratch projected_;
  Scratch queries_;
  Scratch absorbed_;
  Scratch attended_;
};

}  // namespace

std::unique_ptr<Block> make_block(const LatentAttentionSpec& spec, Declarations& out) {
  return std::make_unique<LatentAttentionBlock>(spec, out);
}

}  // namespace shardwise
