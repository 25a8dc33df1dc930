#include "model/rank_model.hpp"

#include <algorithm>
#include <utility>

#include "core/errors.hpp"

namespace shardwise {
namespace {

std::unique_ptr<Drafter> make_drafter(const DraftSpec& spec, Declarations& out, const Transformer& model) {
  switch (spec.kind) {
    case DraftKind::Model:
      return make_draft_model(spec, out);
    case DraftKind::Mtp:
      return spec.model.has_streams() ? make_stream_heads(spec, out, model) : make_chain_heads(spec, out, model);
    case DraftKind::Eagle:
      return make_chain_heads(spec, out, model);
    case DraftKind::Block:
      return make_block_heads(spec, out, model);
  }
  __builtin_unreachable();
}

void require_heads(const DraftSpec& spec, const Shard& shard) {
  for (const int heads : spec.model.head_counts()) {
    if (shard.split_heads(heads, kTile, {}).own.size() > 0) continue;
    fail(ErrorKind::Config, "with tp=", shard.ranks, ", a rank would get none of the drafter's ", heads,
         " attention heads; use a smaller tp, or another drafter");
  }
}

}  // namespace

RankModel::RankModel(const ModelSpec& spec, const Speculation& speculation, const Shard& shard, DType dtype,
                     const BackendTraits& traits, CacheFormat cache_format, const Requirements* loaded)
    : speculation_(speculation),
      declared_(spec, shard, dtype, traits, cache_format, loaded,
                std::min(speculation.most_drafts(spec) + 1, kMaxLoggedTokens)),
      transformer_(declared_, speculation.drafter ? &*speculation.drafter : nullptr) {
  if (!speculation.drafter) return;
  require_heads(*speculation.drafter, shard);
  if (shard.is_last_stage()) drafter_ = make_drafter(*speculation.drafter, declared_, transformer_);
}

void RankModel::forward(const StepContext& step, std::span<float> hidden) {
  transformer_.forward(step, hidden);
  if (!step.has_masks) sample_and_draft(step);
}

void RankModel::sample_and_draft(const StepContext& step) {
  transformer_.sample(step);
  if (drafter_ && !step.batch.drafting.passes.empty()) drafter_->forward(step);
}

Requirements RankModel::finish(CacheLayout cache) {
  Requirements needed = declared_.finish(std::move(cache));
  needed.widest_residual = std::max(needed.widest_residual, declared_.hidden);
  if (const auto& drafter = speculation_.drafter)
    needed.widest_residual = std::max({needed.widest_residual, padded(drafter->model.hidden), drafter->markov_rank});
  needed.stage_width = transformer_.message_width();
  needed.work = declared_.work;
  if (drafter_) needed.draft_work = drafter_->work();
  return needed;
}

Requirements requirements_of(const ModelSpec& spec, const Shard& shard, DType dtype, const BackendTraits& traits,
                             CacheFormat cache_format, const Speculation& speculation) {
  speculation.validate(spec);
  RankModel model(spec, speculation, shard, dtype, traits, cache_format);
  std::vector<std::vector<StateSpec>> states(shard.stages);
  std::vector<RecurrentSlots> recurrent(shard.stages);
  states[shard.stage] = model.declared().states();
  recurrent[shard.stage] = model.declared().recurrent_slots();
  Shard other = shard;
  for (other.stage = 0; other.stage < shard.stages; ++other.stage) {
    if (other.stage == shard.stage) continue;
    const RankModel part(spec, speculation, other, dtype, traits, cache_format);
    states[other.stage] = part.declared().states();
    recurrent[other.stage] = part.declared().recurrent_slots();
  }
  return model.finish(CacheLayout(states, shard.stage, recurrent));
}

}  // namespace shardwise
