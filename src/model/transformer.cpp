#include "model/transformer.hpp"

#include <utility>

namespace shardwise {

Transformer::Transformer(const ModelSpec& spec, const Shard& shard, DType dtype, Weights weights, Backend& backend,
                         Collective& collective)
    : spec_(spec),
      shard_(shard),
      weights_(std::move(weights)),
      backend_(backend),
      collective_(collective),
      attention_{.heads = shard.heads,
                 .kv_heads = shard.kv_heads,
                 .group = spec.heads / spec.kv_heads,
                 .head_stride = shard.head_stride,
                 .cache_type = dtype,
                 .alibi_slopes = weights_.alibi_slopes,
                 .rotary_pairs = static_cast<int>(spec.rotary_frequencies.size()),
                 .rotary_layout = spec.rotary_layout} {}

void Transformer::reserve(const StepSize& size) {
  // The old planes are freed first, so that they never count together with the new.
  activations_ = {spec_, shard_, collective_.rank(), backend_.traits().activations, size};
  activations_.allocate(backend_);
  if (shard_.inner_width() > shard_.attention_width() + shard_.mlp_width())
    backend_.clear(activations_.inner.all.data, activations_.inner.bytes());
  attention_.rotary = activations_.angles.buffer.data<float>();
  backend_.reserve(size, scratch_shape(spec_, shard_, collective_.rank()));
  collective_.reserve(size, padded(spec_.hidden));
}

void Transformer::forward(const Step& step, const Batch& batch, std::span<float> hidden) {
  const Pass pass{step, batch, hidden};
  embed(pass);
  for (int layer = 0; layer < std::ssize(weights_.layers); ++layer) run_layer(pass, layer);
  if (!hidden.empty()) record_last_state(pass);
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
    backend_.rotary_angles(step, weights_.rotary_frequencies, activations_.angles.first(step.row_count));
  }
  Rows given;
  if (collective_.rank() == 0 && !step.batch.embeddings.empty()) {
    given = activations_.given.first(step.row_count);
    backend_.upload(std::as_bytes(std::span(step.batch.embeddings)), given.data);
  }
  const Partials partials = collective_.partials(step.row_count);
  const Rows all_parts = partials.first.rows(0, partials.count * step.row_count);
  if (projects_embeddings()) {
    const Rows narrow = activations_.narrow.first(step.row_count);
    backend_.embed(step, weights_.tokens, {}, given, narrow);
    backend_.linear(narrow, weights_.project_in, partials.first);
    backend_.embed(step, {}, weights_.positions, partials.first, all_parts);
  } else {
    backend_.embed(step, weights_.tokens, weights_.positions, given, all_parts);
  }

  const Norm& first_norm = weights_.layers.front().attention_norm;
  ResidualUpdate start = update(step, spec_.embedding_norm ? weights_.embedding_norm : first_norm);
  start.starts_residual = true;
  if (!spec_.embedding_norm) return reduce_before_layer(step, 0, partials, start);
  collective_.reduce_into(partials, start);
  if (step.batch.hidden_states == HiddenStates::All) record(step, 0, start.residual, spec_.hidden);
  backend_.normalize(update(step, first_norm));
}

// On entry and on return, `normed` holds the input of whatever comes next.
void Transformer::run_layer(const Pass& step, int index) {
  const LayerWeights& layer = weights_.layers[index];
  const bool last = index + 1 == std::ssize(weights_.layers);
  const Norm& next_norm = last ? weights_.final_norm : weights_.layers[index + 1].attention_norm;
  const Rows normed = activations_.normed.first(step.row_count);
  const Rows qkv = activations_.qkv.first(step.row_count);
  const Rows inner = activations_.inner.first(step.row_count);
  const Rows attended = inner.columns(0, shard_.attention_inputs.size());
  const Rows expanded = inner.columns(attended.width, shard_.mlp_inputs.size());
  const Rows own_expanded = expanded.columns(shard_.mlp_lead(), shard_.mlp_width());

  Attention attention = attention_;
  attention.layer_offset = index * attention.layer_bytes();
  attention.scale = spec_.layers[index].attention_scale;
  attention.window = spec_.layers[index].window;

  backend_.linear(normed, layer.qkv, qkv);
  backend_.attention(step, attention, qkv, attended.columns(shard_.attention_lead(), shard_.attention_width()));

  if (spec_.block == BlockLayout::Sequential) {
    collective_.reduce_into(project(attended, layer.attention_out, shard_.attention_order),
                            update(step, layer.mlp_norm, layer.attention_out_bias));
    backend_.linear(normed, layer.up, own_expanded);
    reduce_before_layer(step, index + 1, project(expanded, layer.down, shard_.mlp_order),
                        update(step, next_norm, layer.down_bias));
  } else {
    if (spec_.block == BlockLayout::Parallel) backend_.normalize(update(step, layer.mlp_norm));
    backend_.linear(normed, layer.up, own_expanded);
    reduce_before_layer(step, index + 1, project(inner, layer.down, shard_.parallel_order),
                        update(step, next_norm, layer.attention_out_bias, layer.down_bias));
  }
}

Partials Transformer::project(Rows in, const Matrix& weight, const SumOrder& order) {
  const Partials partials = collective_.partials(in.count);
  backend_.linear_partials(in, weight, order, partials);
  return partials;
}

void Transformer::reduce_before_layer(const Pass& step, int index, Partials partials, ResidualUpdate update) {
  const bool recorded = step.batch.hidden_states == HiddenStates::All && index < std::ssize(weights_.layers);
  // A layer's own norm may overwrite its input, and must then wait until that is recorded.
  const bool norm_waits = recorded && spec_.norm_placement == NormPlacement::BeforeKept;
  const Norm norm = norm_waits ? std::exchange(update.norm, {}) : Norm{};
  collective_.reduce_into(partials, update);
  if (recorded) record(step, index, update.residual, spec_.hidden);
  if (norm_waits) backend_.normalize(this->update(step, norm));
}

void Transformer::record_last_state(const Pass& step) {
  Rows last = activations_.normed.first(step.row_count);
  if (projects_embeddings()) {
    backend_.linear(last, weights_.project_out, activations_.narrow.first(step.row_count));
    last = activations_.narrow.first(step.row_count);
  }
  record(step, HiddenLayout(spec_, step.batch.hidden_states).states - 1, last, spec_.embedding);
}

void Transformer::record(const Pass& step, int state, Rows from, int width) {
  if (step.hidden.empty()) return;
  std::vector<std::byte> bytes(size_of(from.dtype) * from.count * from.width);
  backend_.download(from.data, bytes);
  from.data = bytes.data();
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
  backend_.linear(hidden, weights_.head, logits.columns(0, weights_.head.weight.outputs));
  collective_.gather_logits(logits);
  if (collective_.rank() == 0) backend_.sample(step, logits.columns(0, spec_.vocabulary));
  collective_.broadcast_tokens(step.sampled, step.output_count);
}

}  // namespace shardwise
