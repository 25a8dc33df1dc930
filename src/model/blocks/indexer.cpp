#include "model/blocks/indexer.hpp"

namespace shardwise {

HeadTurn rotary_turn(const RotarySpec& rotary, int head_dim, RotaryLayout layout, bool rotates_last) {
  const auto pairs = static_cast<int>(rotary.frequencies.size());
  return {.head_stride = padded(head_dim),
          .first_turned = rotates_last ? head_dim - 2 * pairs : 0,
          .rotary_pairs = pairs,
          .rotary_layout = layout};
}

PooledKeyMaker::PooledKeyMaker(Declarations& out, const std::string& prefix, const KeyPool& pool, int head_dim,
                               Projection& projection, int first)
    : pool_(pool), first_(first) {
  const int ratio = pool.keys.rows.ratio;
  const int width = (pool.overlaps() ? 2 : 1) * head_dim;
  const auto add = [&](const std::string& module, int to) {
    projection.add(out.name(module), select_all(width, to), out.format(module), false);
  };
  add(prefix + "key", first);
  if (pool.pooling != KeyPooling::Mean) {
    add(prefix + "gate", first + pool.width());
    pool_.position_bias =
        out.parameter({.outputs = ratio,
                       .inputs = width,
                       .pieces = {{out.name(prefix + "positions"), select_all(ratio), all_inputs(width)}}});
  }
  if (ratio > 1) pool_.history = out.paged_rows(pool.history_bytes(out.activations), 1, pool.reach());
}

void PooledKeyMaker::append(const StepContext& step, Rows projected, const float* angles) const {
  KeyPool pool = pool_;
  pool.turn.rotary = angles;
  step.backend.pool_keys(step, pool, projected.columns(first_, pool.inputs()));
}

Indexer::Indexer(const IndexerSpec& spec, Declarations& out, const RotarySpec& rotary, int query_rank)
    : spec_(spec), chosen_(out.chosen_keys(spec)) {
  if (spec.reuses_choice) return;
  const int size = spec.head_dim;
  angles_ = out.rotary_angles(rotary);
  HeadTurn key_turn = query_turn_ = rotary_turn(rotary, size, spec.rotary_layout, spec.rotates_last);
  key_turn.norm = spec.layer_norm_epsilon > 0 ? out.layer_norm("index_key_norm", size, spec.layer_norm_epsilon)
                                              : out.norm("index_key_norm", size);
  if (spec.norms_queries) query_turn_.norm = out.norm("index_query_norm", size);
  const KeyPool pool{
      .pooling = spec.pooling, .turn = key_turn, .keys = out.pooled_keys(padded(size), spec.ratio, false)};
  first_query_ = maker_.emplace(out, "index_", pool, size, from_input_, 0).end();
  if (spec.weighs_heads) {
    from_input_.add(out.name("index_weights"), select_all(spec.heads, first_query_), out.format("index_weights"),
                    false);
    first_query_ += padded(spec.heads);
  }
  const int queries = spec.heads * padded(size);
  (query_rank > 0 ? from_rank_ : from_input_)
      .add(out.name("index_query"), select_heads(spec.heads, {0, spec.heads}, size, query_rank > 0 ? 0 : first_query_),
           out.format("index_query"), false);
  from_input_.declare(out, first_query_ + (query_rank > 0 ? 0 : queries), out.spec.hidden);
  from_rank_.declare(out, queries, query_rank);
  projected_ = out.scratch(first_query_ + queries);
}

void Indexer::append(const StepContext& step) const {
  if (!maker_) return;
  from_input_.forward(step, step.normed, step.scratch(projected_));
  maker_->append(step, step.scratch(projected_), step.scratch(angles_).row<float>(0));
}

SparseKeys Indexer::choose(const StepContext& step, Rows query_inputs) const {
  const Rows chosen = step.scratch(chosen_);
  SparseKeys sparse = keys();
  sparse.chosen = chosen.row<int32_t>(0);
  if (!maker_ || sparse.are_all(step.max_context)) return sparse;
  const Rows projected = step.scratch(projected_);
  const Rows queries = projected.columns(first_query_, projected.width - first_query_);
  HeadTurn turn = query_turn_;
  turn.rotary = step.scratch(angles_).row<float>(0);
  from_rank_.forward(step, query_inputs, queries);
  step.backend.turn_heads(turn, queries);
  step.backend.choose_keys(step, {.keys = maker_->keys(),
                                  .heads = spec_.heads,
                                  .top_k = spec_.top_k,
                                  .queries = queries,
                                  .weights = projected.columns(maker_->end(), first_query_ - maker_->end()),
                                  .chosen = chosen.row<int32_t>(0)});
  step.agree_on(chosen);
  return sparse;
}

}  // namespace shardwise
