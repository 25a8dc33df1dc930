#include "model/transformer.hpp"

#include <algorithm>
#include <utility>

#include "model/blocks/attention.hpp"
#include "model/blocks/latent_attention.hpp"
#include "model/blocks/layer_input.hpp"
#include "model/blocks/mlp.hpp"
#include "model/blocks/moe.hpp"
#include "model/blocks/parallel.hpp"
#include "model/blocks/scan.hpp"
#include "model/blocks/short_conv.hpp"
#include "model/hidden_layout.hpp"

namespace shardwise {

Transformer::Transformer(Declarations& out)
    : spec_(out.spec),
      shard_(out.shard),
      residual_(out.scratch(DType::Float32, out.hidden, 1, Arena::Kept)),
      normed_(out.scratch(out.hidden, 1, Arena::Kept)) {
  if (!spec_.all<LayerInputSpec>().empty()) embedded_ = out.scratch(out.hidden, 1, Arena::Kept);
  if (shard_.is_first_stage() || embedded_) embedding_.emplace(out);
  if (!shard_.is_first_stage()) {
    stage_input_.emplace(out);
  } else if (spec_.embedding_norm) {
    embedding_norm_ =
        spec_.embedding_norm_weight ? out.norm("embedding_norm", spec_.hidden) : out.weightless_norm(spec_.hidden);
    embedding_norm_->replaces_residual = true;
  }
  // A norm after a block is run as the norm before whatever comes next. A stage's first block then has none.
  const bool norms_follow = spec_.norm_placement == NormPlacement::After;
  if (norms_follow) input_norms_.emplace_back();
  declare_blocks(out);
  out.begin(std::nullopt);
  const bool has_final_norm = spec_.final_norm && shard_.is_last_stage();
  if (!norms_follow) input_norms_.push_back(has_final_norm ? out.norm("final_norm", spec_.hidden) : Norm{});
  if (has_final_norm && !spec_.offsets_final_norm) input_norms_.back().offset = 0;
  if (shard_.is_last_stage()) head_.emplace(out, embedding_ ? &embedding_->tokens() : nullptr);
  rotary_tables_ = out.rotary_tables();
}

void Transformer::declare_blocks(Declarations& out) {
  const Range layers = shard_.layers(spec_);
  for (int layer = layers.begin; layer < layers.end; ++layer) {
    for (const BlockSpec& block : spec_.layers[layer]) {
      out.begin(layer);
      blocks_.push_back({std::visit([&](const auto& kind) { return make_block(kind, out); }, block),
                         &block == &spec_.layers[layer].front() ? std::optional(layer) : std::nullopt});
      input_norms_.push_back(blocks_.back().block->edges().norm);
    }
    if (spec_.layer_scales) blocks_.back().residual_scale = out.parameter("scale", select_all(1));
  }
}

Rows Transformer::sent(const Workspace& workspace, int rows) const {
  return head_ ? Rows{} : owned_rows(workspace.rows(residual_, rows), shard_.ranks, shard_.rank);
}

Rows Transformer::received(const Workspace& workspace, int rows) const {
  return stage_input_ ? stage_input_->received(workspace, rows) : Rows{};
}

void Transformer::find_residual(StepContext& step) const {
  step.residual = step.scratch(residual_);
  step.normed = step.scratch(normed_);
}

void Transformer::keep_embeddings(StepContext& step) const {
  step.embedded = step.scratch(*embedded_);
  step.collective.all_reduce_add_norm(embedding_->forward(step).partials,
                                      {.residual = step.residual, .normed = step.embedded, .starts_residual = true});
}

void Transformer::forward(StepContext step, std::span<float> hidden) {
  find_residual(step);
  for (const auto& [rotary, angles] : rotary_tables_) step.backend.rotary_angles(step, rotary, step.scratch(angles));
  if (embedded_) keep_embeddings(step);

  BlockOutput output = stage_input_ ? stage_input_->forward(step) : embedding_->forward(step);
  ResidualUpdate update = step.update(embedding_norm_.value_or(input_norms_.front()));
  update.starts_residual = true;
  for (size_t index = 0; index < blocks_.size(); ++index) {
    const auto& [block, layer, residual_scale] = blocks_[index];
    const bool records = layer && step.batch.hidden_states == HiddenStates::All;
    // A block's own norm may overwrite its input, and must then wait until that is recorded.
    const bool follows_embedding_norm = index == 0 && embedding_norm_;
    const bool waits = follows_embedding_norm || (records && spec_.norm_placement == NormPlacement::BeforeKept);
    if (waits && !follows_embedding_norm) update.norm = {};
    step.collective.all_reduce_add_norm(output.partials, update);
    if (records) {
      step.collective.all_gather_residual(step.residual);
      record(step, *layer, step.residual, spec_.hidden, hidden);
    }
    if (waits) step.collective.normalize(step.update(input_norms_[index]));

    output = block->forward(step);
    update = step.update(input_norms_[index + 1], output);
    std::ranges::copy(block->edges().biases, update.biases);
    update.sum_norm = block->edges().output_norm;
    update.branch_scale = spec_.branch_scale;
    update.residual_scale = residual_scale;
  }
  step.collective.all_reduce_add_norm(output.partials, update);
  if (head_ && step.output_count > 0) head_->forward(step);
}

void Transformer::record_last_state(StepContext step, std::span<float> hidden) {
  if (!head_) return;
  find_residual(step);
  const int state = HiddenLayout(spec_, step.batch.hidden_states).states - 1;
  record(step, state, head_->project(step, step.normed), spec_.embedding, hidden);
}

void Transformer::record(const StepContext& step, int state, Rows from, int width, std::span<float> hidden) {
  if (hidden.empty()) return;
  const size_t bytes = size_of(from.dtype) * from.count * from.width;
  if (downloaded_.size() < bytes) downloaded_.resize(bytes);
  step.backend.download(from.data, std::span(downloaded_).first(bytes));
  from.data = downloaded_.data();
  const HiddenLayout layout(spec_, step.batch.hidden_states);
  for (int row = 0; row < from.count; ++row) {
    convert(from.at(row, 0), from.dtype, &hidden[layout.offset(state, row, from.count)], DType::Float32, width);
  }
}

Requirements requirements_of(const ModelSpec& spec, const Shard& shard, DType dtype, const BackendTraits& traits,
                             CacheFormat cache_format) {
  Declarations out(spec, shard, dtype, traits, cache_format);
  const Transformer model(out);
  std::vector<std::vector<StateSpec>> states(shard.stages);
  std::vector<RecurrentSlots> recurrent(shard.stages);
  states[shard.stage] = out.states();
  recurrent[shard.stage] = out.recurrent_slots();
  Shard other = shard;
  for (other.stage = 0; other.stage < shard.stages; ++other.stage) {
    if (other.stage == shard.stage) continue;
    Declarations theirs(spec, other, dtype, traits, cache_format);
    const Transformer part(theirs);
    states[other.stage] = theirs.states();
    recurrent[other.stage] = theirs.recurrent_slots();
  }
  return out.finish(CacheLayout(states, shard.stage, recurrent));
}

}  // namespace shardwise
