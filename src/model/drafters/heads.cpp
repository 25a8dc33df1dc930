#include "model/drafters/heads.hpp"

#include <string>

namespace shardwise {

DraftHeads::DraftHeads(const DraftSpec& spec, const Declarations& model, const Transformer& transformer)
    : Drafter(spec, model.shard),
      model_(transformer),
      model_spec_(model.spec),
      model_vocabulary_(model.shard.vocabulary) {}

Table DraftHeads::declare_table(Declarations& out, const char* module, int width, WeightFormat format) const {
  return {out.token_table(table_rows(module, model_spec_.vocabulary, model_vocabulary_, width, format)),
          model_vocabulary_};
}

void DraftHeads::declare_tokens(Declarations& out, Declarations& model) {
  out.begin(std::nullopt);
  tokens_.token_scale = spec_.model.embedding_scale;
  if (spec_.own_tokens) {
    tokens_.tokens = declare_table(out, "tokens", out.spec.hidden, out.spec.token_format);
  } else if (const Matrix* held = model_.tokens()) {
    tokens_.tokens = {*held, model_vocabulary_};
  } else {
    tokens_.tokens = {model.token_table(vocabulary_rows("tokens", model, model_spec_.token_format)), model_vocabulary_};
  }
  for (Scratch* residual : {&residual_, &followed_})
    *residual = out.scratch(DType::Float32, out.hidden, 1, Arena::Kept);
  normed_ = out.scratch(out.hidden, 1, Arena::Kept);
}

void DraftHeads::declare_taps(Declarations& out) {
  const int count = static_cast<int>(spec_.taps.size());
  const int width = model_spec_.hidden;
  if (spec_.tap_norm == TapNorm::Joint) tap_norms_.push_back(out.norm("tap_norm", count * width));
  for (int tap = 0; spec_.tap_norm != TapNorm::Joint && tap < count; ++tap)
    tap_norms_.push_back(spec_.tap_norm == TapNorm::Each ? out.norm("tap_norms." + std::to_string(tap), width)
                                                         : Norm{});
  joined_taps_ = out.scratch(count * width);
  declare_fc(out, count * width);
}

void DraftHeads::declare_fc(Declarations& out, int inputs) {
  fc_split_ = shard_.split_columns(inputs, {});
  fc_.weight = out.matrix(fc_split_.output_matrix("fc", out.spec.hidden));
  out.product(fc_);
}

void DraftHeads::declare_layers(Declarations& out) {
  for (int layer = 0; layer < std::ssize(out.spec.layers); ++layer) {
    out.attention = {.inputs = spec_.kind == DraftKind::Eagle && layer == 0 ? 2 * out.hidden : 0,
                     .causal = spec_.kind != DraftKind::Block || spec_.causal_layers[layer]};
    blocks_.declare_layer(out, layer);
  }
  blocks_.declare_end(out, true);
}

StepContext DraftHeads::start_pass(const StepContext& step, const DraftPass& pass, Rows residual) const {
  StepContext own = step.start_pass(pass);
  own.residual = residual;
  own.normed = own.scratch(normed_);
  blocks_.prepare(own);
  return own;
}

void DraftHeads::embed(const StepContext& pass, const Tables& tables, ResidualUpdate update) {
  const Partials partials = pass.collective.partials(pass.row_count).narrowed(update.residual.width);
  pass.backend.embed(pass, tables, {}, partials.all());
  update.starts_residual = true;
  pass.collective.all_reduce_add_norm(partials, update);
}

Rows DraftHeads::join_taps(const StepContext& step) const {
  const Rows taps = model_.taps().all(step);
  const Rows joined = step.scratch(joined_taps_);
  if (spec_.tap_norm == TapNorm::None && taps.dtype == joined.dtype) return taps;
  const int width = taps.width / static_cast<int>(tap_norms_.size());
  for (int index = 0; index < std::ssize(tap_norms_); ++index) {
    step.backend.normalize({.residual = taps.columns(index * width, width),
                            .normed = joined.columns(index * width, width),
                            .norm = tap_norms_[index]});
  }
  return joined;
}

void DraftHeads::apply_fc(const StepContext& step, Rows inputs, const Norm& norm) const {
  const BlockOutput product = step.project(inputs.columns(fc_split_.own.begin, fc_split_.width), fc_, fc_split_.order);
  ResidualUpdate update = step.update(norm);
  update.starts_residual = true;
  step.collective.all_reduce_add_norm(product.partials, update);
}

void DraftHeads::run_blocks(const StepContext& pass, Rows input, size_t end) const {
  StepContext reading = pass;
  for (size_t index = 0; index < end; ++index) {
    reading.normed = index == 0 ? input : pass.normed;
    const BlockOutput output = blocks_.block(index).forward(reading);
    pass.collective.all_reduce_add_norm(output.partials, blocks_.update_after(index, pass, output));
  }
}

}  // namespace shardwise
