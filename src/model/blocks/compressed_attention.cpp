#include "model/blocks/compressed_attention.hpp"

#include "model/blocks/indexer.hpp"

namespace shardwise {
namespace {

/// The window's keys are a latent cache. A rank takes whole groups of heads, and holds all keys.
class CompressedAttentionBlock final : public Block {
 public:
  CompressedAttentionBlock(const CompressedAttentionSpec& spec, Declarations& out)
      : spec_(spec), split_(out.split_heads("attention_out", spec.out_format, spec.groups, spec.group_rank)) {
    const int size = spec.head_dim;
    const Range heads{split_.own.begin * group_heads(), split_.own.end * group_heads()};
    entry_.layer = {.heads = heads,
                    .kv_heads = {0, 1},
                    .group = spec.heads,
                    .head_stride = size,
                    .scale = spec.scale,
                    .window = spec.window,
                    .sinks = out.parameter("sinks", select_range(spec.heads, heads)),
                    .appends = false,
                    .latent = size};
    out.kv_cache(entry_.layer, 1);
    angles_ = out.rotary_angles(spec.rotary);
    turn_ = rotary_turn(spec.rotary, size, spec.rotary.layout, true);
    declare_keys(out);

    query_norm_ = out.weightless_norm(size);
    query_up_.add(out.name("query"), select_heads(spec.heads, heads, size), out.format("query", spec.in_format), false);
    query_up_.declare(out, heads.size() * size, spec.query_rank);
    queries_ = out.scratch(heads.size() * size);
    attended_ = out.scratch(heads.size() * size);

    const MatrixFormat format = out.format("group_out", spec.out_format);
    group_out_.weight =
        out.matrix({.outputs = split_.width,
                    .inputs = group_heads() * size,
                    .format = format,
                    .pieces = {{out.name("group_out"), select_heads(spec.groups, split_.own, spec.group_rank),
                                all_inputs(group_heads() * size, format)}}});
    out.product(group_out_);
    output_.declare(out, split_, split_.output_matrix(out.name("attention_out"), out.spec.hidden), false, edges_);
  }

  void append(const StepContext& step) const override {
    const Rows projected = step.scratch(projected_);
    down_.forward(step, step.normed, projected);
    step.backend.turn_heads(turning(step, key_norm_), projected.columns(0, spec_.head_dim));
    step.backend.append_latents(step, entry_, projected);
    if (pooled_) pooled_->append(step, projected, step.scratch(angles_).row<float>(0));
    if (indexer_) indexer_->append(step);
  }

  BlockOutput forward(const StepContext& step) const override {
    append(step);
    Backend& backend = step.backend;
    const Rows narrow = step.scratch(projected_).columns(spec_.head_dim, padded(spec_.query_rank));
    const Rows queries = step.scratch(queries_);
    const Rows attended = step.scratch(attended_);
    SparseKeys keys = keys_;
    if (indexer_) keys.chosen = indexer_->choose(step, narrow).chosen;
    query_up_.forward(step, narrow, queries);
    backend.turn_heads(turning(step, query_norm_), queries);
    pooled_ ? backend.sparse_attention(step, entry_.layer, keys, queries, attended)
            : backend.attention(step, entry_.layer, queries, attended);
    HeadTurn back = turning(step, {});
    back.turns_back = true;
    backend.turn_heads(back, attended);
    multiply_groups(step, attended, output_.inputs(step));
    return output_.forward(step);
  }

 private:
  int group_heads() const { return spec_.heads / spec_.groups; }

  HeadTurn turning(const StepContext& step, const Norm& norm) const {
    HeadTurn turn = turn_;
    turn.norm = norm;
    turn.rotary = step.scratch(angles_).row<float>(0);
    return turn;
  }

  /// One product gives the token's key, the queries' narrow projection, and what is pooled.
  void declare_keys(Declarations& out) {
    const int size = spec_.head_dim;
    down_.add(out.name("key"), select_all(size), out.format("key", spec_.in_format), false);
    down_.add(out.name("query_down"), select_all(spec_.query_rank, size), out.format("query_down", spec_.in_format),
              false);
    key_norm_ = out.norm("key_norm", size);
    entry_.query_norm = out.norm("query_down_norm", spec_.query_rank);
    int outputs = size + padded(spec_.query_rank);
    if (spec_.ratio > 0) {
      KeyPool pool{.pooling = spec_.pooling, .turn = turn_, .keys = out.pooled_keys(size, spec_.ratio, true)};
      pool.turn.norm = out.norm("pool_key_norm", size);
      outputs = pooled_.emplace(out, "pool_", pool, size, down_, outputs).end();
      keys_ = {.ratio = spec_.ratio,
               .top_k = spec_.indexer.top_k > 0 ? spec_.indexer.top_k : INT32_MAX,
               .pooled = pool.keys};
      out.sparse_attention(entry_.layer, keys_);
    }
    down_.declare(out, outputs, out.spec.hidden);
    projected_ = out.scratch(outputs);
    if (spec_.indexer.top_k > 0) indexer_.emplace(spec_.indexer, out, spec_.rotary, spec_.query_rank);
  }

  void multiply_groups(const StepContext& step, Rows in, Rows out) const {
    const int inputs = group_out_.weight.inputs;
    const int outputs = padded(spec_.group_rank);
    for (int group = 0; group < split_.own.size(); ++group) {
      step.backend.linear(in.columns(group * inputs, inputs),
                          {.weight = group_out_.weight.rows(group * outputs, outputs)},
                          out.columns(group * outputs, outputs));
    }
  }

  const CompressedAttentionSpec& spec_;
  Split split_;
  LatentEntry entry_;
  HeadTurn turn_;
  Norm key_norm_;
  Norm query_norm_;
  SparseKeys keys_;
  Projection down_;
  std::optional<PooledKeyMaker> pooled_;
  std::optional<Indexer> indexer_;
  Projection query_up_;
  Linear group_out_;
  MixerOutput output_;
  Scratch angles_;
  Scratch projected_;
  Scratch queries_;
  Scratch attended_;
};

}  // namespace

std::unique_ptr<Block> make_block(const CompressedAttentionSpec& spec, Declarations& out) {
  return std::make_unique<CompressedAttentionBlock>(spec, out);
}

}  // namespace shardwise
