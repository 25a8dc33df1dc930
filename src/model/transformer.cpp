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
  const auto plane = [&](DType dtype, int rows, int width) {
    Buffer buffer = backend_.allocate(size_of(dtype) * rows * width, Use::Workspace);
    const Rows all = dense_rows(buffer.data(), dtype, rows, width);
    return Plane{std::move(buffer), all};
  };
  const DType dtype = backend_.traits().activations;
  const int hidden = padded(spec_.hidden);
  const int logits = padded(collective_.rank() == 0 ? spec_.vocabulary : shard_.vocabulary.size());

  activations_ = {};  // Freed first, so that the old and the new never count together.
  activations_ = {.residual = plane(DType::Float32, size.rows, hidden),
                  .normed = plane(dtype, size.rows, hidden),
                  .qkv = plane(dtype, size.rows, shard_.qkv_width()),
                  .inner = plane(dtype, size.rows, shard_.attention_width() + shard_.mlp_width()),
                  .narrow = plane(dtype, size.rows, projects_embeddings() ? padded(spec_.embedding) : 0),
                  .angles = plane(DType::Float32, size.rows, 2 * attention_.rotary_pairs),
                  .selected = plane(dtype, size.outputs, hidden),
                  .logits = plane(DType::Float32, size.outputs, logits)};
  attention_.rotary = activations_.angles.buffer.data<float>();

  backend_.reserve(size, {.heads = shard_.heads.size(),
                          .kv_heads = shard_.kv_heads.size(),
                          .head_stride = shard_.head_stride,
                          .gated_outputs = spec_.gated_mlp ? 2 * shard_.mlp_width() : 0,
                          .vocabulary = collective_.rank() == 0 ? spec_.vocabulary : 0});
  collective_.reserve(size, hidden);
}

void Transformer::forward(const Step& step) {
  embed(step);
  for (size_t layer = 0; layer < weights_.layers.size(); ++layer) run_layer(step, layer);
  if (step.output_count > 0) produce_outputs(step);
}

ResidualUpdate Transformer::update(const Step& step, const Norm& norm, Vector bias, Vector other_bias) const {
  return {.residual = activations_.residual.first(step.row_count),
          .normed = activations_.normed.first(step.row_count),
          .norm = norm,
          .biases = {bias, other_bias}};
}

// Each table row lives on one rank and is zero on the others, so the all-reduce gives everyone the lookup.
void Transformer::embed(const Step& step) {
  if (attention_.rotary_pairs > 0) {
    backend_.rotary_angles(step, weights_.rotary_frequencies, activations_.angles.first(step.row_count));
  }
  const Partials partials = collective_.partials(step.row_count);
  const Rows all_parts = partials.first.rows(0, partials.count * step.row_count);
  if (projects_embeddings()) {
    const Rows narrow = activations_.narrow.first(step.row_count);
    backend_.embed(step, weights_.tokens, {}, {}, narrow);
    backend_.linear(narrow, weights_.project_in, partials.first);
    backend_.embed(step, {}, weights_.positions, partials.first, all_parts);
  } else {
    backend_.embed(step, weights_.tokens, weights_.positions, {}, all_parts);
  }

  const Norm& first_norm = weights_.layers.front().attention_norm;
  ResidualUpdate start = update(step, spec_.embedding_norm ? weights_.embedding_norm : first_norm);
  start.starts_residual = true;
  collective_.reduce_into(partials, start);
  if (spec_.embedding_norm) backend_.normalize(update(step, first_norm));
}

// On entry and on return, `normed` holds the input of whatever comes next.
void Transformer::run_layer(const Step& step, size_t index) {
  const LayerWeights& layer = weights_.layers[index];
  const bool last = index + 1 == weights_.layers.size();
  const Norm& next_norm = last ? weights_.final_norm : weights_.layers[index + 1].attention_norm;
  const Rows normed = activations_.normed.first(step.row_count);
  const Rows qkv = activations_.qkv.first(step.row_count);
  const Rows inner = activations_.inner.first(step.row_count);
  const Rows attended = inner.columns(0, shard_.attention_width());
  const Rows expanded = inner.columns(shard_.attention_width(), shard_.mlp_width());

  Attention attention = attention_;
  attention.layer_offset = index * attention.layer_bytes();
  attention.scale = spec_.layers[index].attention_scale;
  attention.window = spec_.layers[index].window;

  backend_.linear(normed, layer.qkv, qkv);
  backend_.attention(step, attention, qkv, attended);

  if (spec_.block == BlockLayout::Sequential) {
    project_and_reduce(attended, layer.attention_out, shard_.attention_order,
                       update(step, layer.mlp_norm, layer.attention_out_bias));
    backend_.linear(normed, layer.up, expanded);
    project_and_reduce(expanded, layer.down, shard_.mlp_order, update(step, next_norm, layer.down_bias));
  } else {
    if (spec_.block == BlockLayout::Parallel) backend_.normalize(update(step, layer.mlp_norm));
    backend_.linear(normed, layer.up, expanded);
    project_and_reduce(inner, layer.down, shard_.parallel_order,
                       update(step, next_norm, layer.attention_out_bias, layer.down_bias));
  }
}

void Transformer::project_and_reduce(Rows in, const Matrix& weight, const SumOrder& order,
                                     const ResidualUpdate& update) {
  const Partials partials = collective_.partials(in.count);
  backend_.linear_partials(in, weight, order, partials);
  collective_.reduce_into(partials, update);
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
