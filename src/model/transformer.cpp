#include "model/transformer.hpp"

#include <algorithm>
#include <utility>

namespace shardwise {
namespace {

/// Tells each product which weights come after its own. Those of experts are not known in time.
void link_products(Weights& weights) {
  Linear* previous = nullptr;
  const auto link = [&](Linear& layer) {
    if (layer.weight.outputs == 0) return;
    if (previous != nullptr && !layer.has_experts()) {
      previous->following = layer.weight.data;
      previous->following_bytes = layer.weight.row_bytes() * layer.weight.outputs;
    }
    previous = &layer;
  };
  for (LayerWeights& layer : weights.layers) {
    for (Linear* product : {&layer.qkv, &layer.attention_out, &layer.router, &layer.up, &layer.down}) link(*product);
  }
  link(weights.head);
}

}  // namespace

Transformer::Transformer(const ModelSpec& spec, const Shard& shard, DType dtype, Arithmetic arithmetic, Weights weights,
                         Backend& backend, Collective& collective)
    : spec_(spec),
      shard_(shard),
      arithmetic_(arithmetic),
      weights_(std::move(weights)),
      backend_(backend),
      collective_(collective),
      attention_{.heads = shard.heads,
                 .kv_heads = shard.kv_heads,
                 .group = spec.heads / spec.kv_heads,
                 .head_stride = shard.head_stride,
                 .cache_type = dtype,
                 .cap = spec.score_cap,
                 .causal = spec.causal,
                 .bfloat16_alibi = spec.bfloat16_alibi,
                 .alibi_slopes = weights_.alibi_slopes,
                 .rotary_pairs = static_cast<int>(spec.rotary_frequencies.size()),
                 .rotary_layout = spec.rotary_layout} {
  link_products(weights_);
}

void Transformer::reserve(const StepSize& size) {
  // The old buffers are freed first, so that they never count together with the new.
  activations_ = {spec_, shard_, collective_.rank(), backend_.traits().activations, size};
  activations_.allocate(backend_);
  if (shard_.inner_width() > shard_.attention_width() + shard_.mlp.width())
    backend_.clear(activations_.inner.all.data, activations_.inner.bytes());
  if (shard_.expert.inputs.size() > shard_.expert.width())
    backend_.clear(activations_.expert_inner.all.data, activations_.expert_inner.bytes());
  backend_.reserve(size, scratch_shape(spec_, shard_, collective_.rank()));
  collective_.reserve(size, padded(spec_.hidden));
}

void Transformer::forward(const Step& step, const Batch& batch, std::span<float> hidden) {
  const Pass pass{step, batch, hidden};
  embed(pass);
  for (int layer = 0; layer < std::ssize(weights_.layers); ++layer) run_layer(pass, layer);
  if (step.output_count > 0) produce_outputs(step);
}

ResidualUpdate Transformer::update(const Step& step, const Norm& norm, Vector bias, Vector other_bias) const {
  return {.residual = activations_.residual.first(step.row_count),
          .normed = activations_.normed.first(step.row_count),
          .norm = norm,
          .biases = {bias, other_bias}};
}

// Each table row lives on one rank and is zero on the others, so the all-reduce gives everyone the lookup.
void Transformer::embed(const Pass& step) {
  if (attention_.rotary_pairs > 0) {
    backend_.rotary_angles(step, weights_.rotary, activations_.angles.first(step.row_count));
  }
  if (!spec_.local_rotary_frequencies.empty())
    backend_.rotary_angles(step, weights_.local_rotary, activations_.local_angles.first(step.row_count));
  Rows given;
  if (collective_.rank() == 0 && !step.batch.embeddings.empty()) {
    given = activations_.given.first(step.row_count);
    backend_.upload(std::as_bytes(std::span(step.batch.embeddings)), given.data);
  }
  const Partials partials = collective_.partials(step.row_count);
  const Rows all_parts = partials.first.rows(0, partials.count * step.row_count);
  if (projects_embeddings()) {
    const Rows narrow = activations_.narrow.first(step.row_count);
    Tables wide = weights_.tables;
    backend_.embed(step, {.tokens = std::exchange(wide.tokens, {}), .token_scale = wide.token_scale}, given, narrow);
    backend_.linear(narrow, weights_.project_in, partials.first);
    backend_.embed(step, wide, partials.first, all_parts);
  } else if (spec_.token_types > 0) {
    // Of three terms, the two that always share a rank come first. The sum is then the same wherever the token is.
    Tables small = weights_.tables;
    const Tables tokens{.tokens = std::exchange(small.tokens, {}), .token_scale = small.token_scale};
    backend_.embed(step, small, given, partials.first);
    backend_.embed(step, tokens, partials.first, all_parts);
  } else {
    backend_.embed(step, weights_.tables, given, all_parts);
  }

  const Norm& first_norm = weights_.layers.front().attention_norm;
  ResidualUpdate start = update(step, spec_.embedding_norm ? weights_.embedding_norm : first_norm);
  start.starts_residual = true;
  if (!spec_.embedding_norm) return reduce_before_layer(step, 0, partials, start);
  collective_.all_reduce_add_norm(partials, start);
  if (step.batch.hidden_states == HiddenStates::All) record(step, 0, start.residual, spec_.hidden);
  backend_.normalize(update(step, first_norm));
}

// On entry and on return, `normed` holds the input of whatever comes next.
void Transformer::run_layer(const Pass& step, int index) {
  const LayerWeights& layer = weights_.layers[index];
  const bool last = index + 1 == std::ssize(weights_.layers);
  const Norm& next_norm = last ? weights_.final_norm : weights_.layers[index + 1].attention_norm;
  const Rows normed = activations_.normed.first(step.row_count);
  const Rows inner = activations_.inner.first(step.row_count);
  const Rows attended = inner.columns(0, shard_.attention_inputs.size());
  const Rows expanded = inner.columns(attended.width, shard_.mlp.inputs.size());
  const Rows own_expanded = expanded.columns(shard_.mlp.lead(), shard_.mlp.width());

  attend(step, index, attended.columns(shard_.attention_lead(), shard_.attention_width()));

  if (spec_.block == BlockLayout::Sequential) {
    ResidualUpdate after_attention = update(step, layer.mlp_norm, layer.attention_out_bias);
    after_attention.sum_norm = layer.attention_out_norm;
    collective_.all_reduce_add_norm(project(attended, layer.attention_out, shard_.attention_order), after_attention);
    ResidualUpdate after_mlp = update(step, next_norm, layer.down_bias);
    after_mlp.sum_norm = layer.down_norm;
    if (spec_.layers[index].has_experts) return run_experts(step, index, after_mlp);
    backend_.linear(normed, layer.up, own_expanded);
    reduce_before_layer(step, index + 1, project(expanded, layer.down, shard_.mlp.order), after_mlp);
  } else {
    if (spec_.block == BlockLayout::Parallel) backend_.normalize(update(step, layer.mlp_norm));
    backend_.linear(normed, layer.up, own_expanded);
    reduce_before_layer(step, index + 1, project(inner, layer.down, shard_.parallel_order),
                        update(step, next_norm, layer.attention_out_bias, layer.down_bias));
  }
}

void Transformer::attend(const Pass& step, int index, Rows out) {
  const LayerWeights& layer = weights_.layers[index];
  Attention attention = attention_;
  attention.layer_offset = index * attention.layer_bytes();
  attention.scale = spec_.layers[index].attention_scale;
  attention.window = spec_.layers[index].window;
  const bool is_local = attention.window > 0 && !spec_.local_rotary_frequencies.empty();
  attention.rotary = (is_local ? activations_.local_angles : activations_.angles).buffer.data<float>();

  const Rows qkv = activations_.qkv.first(step.row_count);
  backend_.linear(activations_.normed.first(step.row_count), layer.qkv, qkv);
  if (spec_.head_norms || spec_.qkv_limit > 0) {
    backend_.adjust_heads({shard_.heads.size(), shard_.kv_heads.size(), shard_.head_stride, spec_.qkv_limit,
                           layer.query_norm, layer.key_norm},
                          qkv);
  }
  backend_.attention(step, attention, qkv, out);
}

void Transformer::run_experts(const Pass& step, int index, ResidualUpdate update) {
  const LayerWeights& layer = weights_.layers[index];
  const int slots = step.row_count * spec_.top_k_experts;
  const Rows words = activations_.routing.all;
  const Choices choices{spec_.top_k_experts, words.row<int32_t>(0), words.row<int32_t>(1), words.row<float>(2)};
  const Rows logits = activations_.router_logits.first(step.row_count);
  const Rows sorted = activations_.sorted.first(slots);
  const Rows inner = activations_.expert_inner.first(slots);
  const Partials outputs{activations_.expert_outputs.first(slots), shard_.expert.order.part_count};

  backend_.linear(update.normed, layer.router, logits);
  if (arithmetic_ == Arithmetic::Unlike) adopt_from_rank_0(logits);  // Or a near tie could split the ranks' choices.
  Linear up = layer.up;
  Linear down = layer.down;
  up.tiles = down.tiles = backend_.route({logits.columns(0, spec_.experts), spec_.normalizes_choices, choices,
                                          reinterpret_cast<ExpertTile*>(words.at(3, 0))},
                                         update.normed, sorted);
  backend_.linear(sorted, up, inner.columns(shard_.expert.lead(), shard_.expert.width()));
  backend_.linear_partials(inner, down, shard_.expert.order, outputs);

  // Weighing a rank's part rounds otherwise than weighing the whole, so the same bits take an all-reduce a choice.
  const bool reproducible = arithmetic_ == Arithmetic::Reproducible;
  const int rounds = reproducible ? choices.top_k : 1;
  for (int round = 0; round < rounds; ++round) {
    const Partials partials = collective_.partials(step.row_count);
    backend_.combine_experts(choices, reproducible ? std::optional(round) : std::nullopt, outputs, partials);
    update.scales = reproducible ? choices.weights + round : nullptr;
    update.scale_stride = choices.top_k;
    if (round + 1 == rounds) return reduce_before_layer(step, index + 1, partials, update);
    ResidualUpdate without_norm = update;
    without_norm.norm = {};
    collective_.all_reduce_add_norm(partials, without_norm);
  }
}

void Transformer::adopt_from_rank_0(Rows dense) {
  const int total = dense.count * dense.width;
  const int most = dense.count * padded(spec_.hidden);
  for (int first = 0; first < total; first += most)
    collective_.broadcast(dense.row<int32_t>(0) + first, std::min(most, total - first));
}

Partials Transformer::project(Rows in, const Linear& layer, const SumOrder& order) {
  const Partials partials = collective_.partials(in.count);
  backend_.linear_partials(in, layer, order, partials);
  return partials;
}

void Transformer::reduce_before_layer(const Pass& step, int index, Partials partials, ResidualUpdate update) {
  const bool recorded = step.batch.hidden_states == HiddenStates::All && index < std::ssize(weights_.layers);
  // A layer's own norm may overwrite its input, and must then wait until that is recorded.
  const bool norm_waits = recorded && spec_.norm_placement == NormPlacement::BeforeKept;
  const Norm norm = norm_waits ? std::exchange(update.norm, {}) : Norm{};
  collective_.all_reduce_add_norm(partials, update);
  if (recorded) record(step, index, update.residual, spec_.hidden);
  if (norm_waits) backend_.normalize(this->update(step, norm));
}

void Transformer::record_last_state(const Batch& batch, std::span<float> hidden) {
  const Pass step{describe(batch), batch, hidden};
  Rows last = activations_.normed.first(step.row_count);
  if (projects_embeddings()) {
    backend_.linear(last, weights_.project_out, activations_.narrow.first(step.row_count));
    last = activations_.narrow.first(step.row_count);
  }
  record(step, HiddenLayout(spec_, step.batch.hidden_states).states - 1, last, spec_.embedding);
}

void Transformer::record(const Pass& step, int state, Rows from, int width) {
  if (step.hidden.empty()) return;
  const size_t bytes = size_of(from.dtype) * from.count * from.width;
  if (downloaded_.size() < bytes) downloaded_.resize(bytes);
  backend_.download(from.data, std::span(downloaded_).first(bytes));
  from.data = downloaded_.data();
  const HiddenLayout layout(spec_, step.batch.hidden_states);
  for (int row = 0; row < from.count; ++row) {
    convert(from.at(row, 0), from.dtype, &step.hidden[layout.offset(state, row, from.count)], DType::Float32, width);
  }
}

// Rank 0 alone samples and tells the others, so ranks cannot disagree about a token.
void Transformer::produce_outputs(const Step& step) {
  Rows hidden = activations_.normed.first(step.row_count);
  if (step.output_count < step.row_count) {
    const Rows selected = activations_.selected.first(step.output_count);
    backend_.select_outputs(step, hidden, selected);
    hidden = selected;
  }
  if (projects_embeddings()) {
    const Rows narrow = activations_.narrow.first(step.output_count);
    backend_.linear(hidden, weights_.project_out, narrow);
    hidden = narrow;
  }
  const Rows logits = activations_.logits.first(step.output_count);
  const Rows own_logits = logits.columns(0, weights_.head.weight.outputs);
  backend_.linear(hidden, weights_.head, own_logits);
  if (spec_.logit_cap > 0 && !own_logits.empty()) backend_.cap_logits(own_logits, spec_.logit_cap);
  collective_.gather_logits(logits);
  if (collective_.rank() == 0) backend_.sample(step, logits.columns(0, spec_.vocabulary));
  collective_.broadcast(step.sampled, step.output_count);
}

}  // namespace shardwise
