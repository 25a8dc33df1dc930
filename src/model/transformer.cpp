#include "model/transformer.hpp"

#include <algorithm>
#include <utility>

#include "model/hidden_layout.hpp"
#include "model/images.hpp"

namespace shardwise {

Transformer::Transformer(Declarations& out, const DraftSpec* drafter)
    : spec_(out.spec),
      shard_(out.shard),
      residual_(out.scratch(DType::Float32, out.hidden, 1, Arena::Kept)),
      normed_(out.scratch(out.hidden, 1, Arena::Kept)),
      taps_(out, spec_.has_streams() ? nullptr : drafter) {
  if (spec_.has_streams()) streams_.emplace(out);
  if (!spec_.all<LayerInputSpec>().empty()) embedded_ = out.scratch(out.hidden, 1, Arena::Kept);
  if (shard_.is_first_stage() || embedded_) embedding_.emplace(out);
  if (!shard_.is_first_stage()) {
    received_ = out.scratch(DType::Float32, message_width(), 1, Arena::Kept);
  } else if (spec_.embedding_norm) {
    embedding_norm_ =
        spec_.embedding_norm_weight ? out.norm("embedding_norm", spec_.hidden) : out.weightless_norm(spec_.hidden);
    embedding_norm_->replaces_residual = true;
  }
  const Range layers = shard_.layers(spec_);
  for (int layer = layers.begin; layer < layers.end; ++layer) blocks_.declare_layer(out, layer);
  blocks_.declare_end(out, shard_.is_last_stage());
  if (!shard_.is_last_stage()) return;
  if (taps_.has(layers.end)) blocks_.input_norm(blocks_.size()).replaces_residual = true;
  const bool has_draft_heads = drafter != nullptr && drafter->kind != DraftKind::Model;  // They read every row.
  if (!streams_ && !has_draft_heads && blocks_.is_row_wise(blocks_.size() - 1) && !blocks_.layer(blocks_.size() - 1)) {
    out.begin_logits();
    selected_ = out.scratch(DType::Float32, out.hidden, 1, Arena::Logits);
  }
  head_.emplace(out, embedding_ ? &embedding_->tokens() : nullptr);
}

const Matrix* Transformer::tokens() const {
  if (embedding_) return &embedding_->tokens();
  return head_ ? head_->tokens() : nullptr;
}

Rows Transformer::sent(const Workspace& workspace, int rows) const {
  if (head_) return {};
  return taps_.sent(workspace,
                    streams_ ? streams_->at(blocks_.size(), workspace, rows) : workspace.rows(residual_, rows));
}

Rows Transformer::received(const Workspace& workspace, int rows) const {
  return workspace.rows(received_, owned_rows(rows, shard_.ranks, shard_.rank).size());
}

// Each row comes from one rank and is zero on the others, so an all-reduce restores the residual exactly.
BlockOutput Transformer::receive(const StepContext& step) const {
  const Rows message = received(step.workspace, step.row_count);
  taps_.unpack(step, message);
  return step.from_owners(message.columns(0, step.residual.width));
}

Rows Transformer::receive_streams(const StepContext& step) const {
  const Rows message = received(step.workspace, step.row_count);
  const Rows streams = streams_->start(step.workspace, step.row_count);
  for (int first = 0; first < message.width; first += spec_.hidden) {
    const Rows whole = streams_->reduce(step, step.from_owners(message.columns(first, spec_.hidden)));
    step.backend.normalize({.residual = whole, .normed = streams.columns(first, spec_.hidden)});  // This copies.
  }
  return streams;
}

void Transformer::forward_streams(StepContext& step, std::span<float> hidden) {
  StreamWrite pending = shard_.is_first_stage()
                            ? StreamWrite{.branch = streams_->reduce(step, embedding_->forward(step))}
                            : StreamWrite{.from = receive_streams(step)};
  for (size_t index = 0; index < blocks_.size(); ++index) {
    streams_->enter(blocks_, index, step, pending);
    if (const std::optional<int> layer = blocks_.layer(index); layer && step.batch.hidden_states == HiddenStates::All)
      record(step, *layer, step.streams, step.streams.width, hidden);
    streams_->run(blocks_, index, step, pending);
  }
  streams_->enter(blocks_, blocks_.size(), step, pending);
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

// Of the last block's results, only those that become logits are read. A step that a graph can hold keeps all rows.
bool Transformer::ends_with_outputs(const StepContext& step) const {
  constexpr int kWorthwhileRows = 32;
  return selected_ && step.row_count - std::max(step.decode_rows, step.output_count) >= kWorthwhileRows &&
         step.batch.hidden_states == HiddenStates::None && step.adapter_tile_count == 0 &&
         !images_add_to(step.batch, static_cast<int>(spec_.layers.size()) - 1);
}

void Transformer::keep_outputs(StepContext& step, const Norm& norm) const {
  const Rows selected = step.workspace.rows(*selected_, step.output_count);
  step.collective.all_gather_residual(step.residual);
  step.backend.select_outputs(step, step.residual, selected);
  step.row_count = step.output_count;
  find_residual(step);
  ResidualUpdate update = step.update(norm);
  update.starts_residual = true;
  step.collective.all_reduce_add_norm(step.from_owners(owned_rows(selected, shard_.ranks, shard_.rank)).partials,
                                      update);
}

bool Transformer::enter(size_t index, StepContext& step, Partials partials, ResidualUpdate update,
                        std::span<float> hidden) {
  const std::optional<int> layer = blocks_.layer(index);
  const bool records = layer && step.batch.hidden_states == HiddenStates::All;
  const bool is_read = records || (layer && taps_.has(*layer));
  // A block's own norm may overwrite its input, and must then wait until that is read.
  const bool follows_embedding_norm = index == 0 && embedding_norm_;
  const bool waits = follows_embedding_norm || (is_read && spec_.norm_placement == NormPlacement::BeforeKept);
  const bool drops_rows = index + 1 == blocks_.size() && ends_with_outputs(step);
  if ((waits && !follows_embedding_norm) || drops_rows) update.norm = {};
  update.feeds_linear = shard_.ranks == 1 && !is_read && !waits && !drops_rows && step.adapter_tile_count == 0 &&
                        blocks_.block(index).starts_with_linear();
  step.collective.all_reduce_add_norm(partials, update);
  if (drops_rows && step.output_count == 0) return false;
  if (drops_rows) keep_outputs(step, blocks_.input_norm(index));
  if (layer) taps_.capture(step, *layer);
  if (records) {
    step.collective.all_gather_residual(step.residual);
    record(step, *layer, step.residual, spec_.hidden, hidden);
  }
  if (waits) step.collective.normalize(step.update(blocks_.input_norm(index)));
  return true;
}

void Transformer::forward(StepContext step, std::span<float> hidden) {
  find_residual(step);
  blocks_.prepare(step);
  if (streams_) return forward_streams(step, hidden);
  if (embedded_) keep_embeddings(step);

  BlockOutput output = shard_.is_first_stage() ? embedding_->forward(step) : receive(step);
  ResidualUpdate update = step.update(embedding_norm_.value_or(blocks_.input_norm(0)));
  update.starts_residual = true;
  for (size_t index = 0; index < blocks_.size(); ++index) {
    if (!enter(index, step, output.partials, update, hidden)) return;
    if (shard_.ranks == 1) step.plain_bias = blocks_.plain_bias(index);
    output = blocks_.block(index).forward(step);
    update = blocks_.update_after(index, step, output);
    if (const std::optional<int> ended = blocks_.ended_layer(index); ended && images_add_to(step.batch, *ended)) {
      const Norm next = std::exchange(update.norm, {});
      step.collective.all_reduce_add_norm(output.partials, update);
      output = image_features(step, *ended);
      update = step.update(next);
    }
  }
  step.collective.all_reduce_add_norm(output.partials, update);
  if (!head_) return taps_.pack(step);
  taps_.capture(step, static_cast<int>(spec_.layers.size()));
}

void Transformer::sample(StepContext step) const {
  if (!head_ || step.output_count == 0) return;
  if (ends_with_outputs(step)) step.row_count = step.output_count;
  find_residual(step);
  head_->forward(step);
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

}  // namespace shardwise
