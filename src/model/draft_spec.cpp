#include "model/draft_spec.hpp"

#include <algorithm>

#include "backend/recurrent.hpp"
#include "core/errors.hpp"

namespace shardwise {
namespace {

template <class... Parts>
void require_fitting(bool holds, const Parts&... problem) {
  if (!holds) fail(ErrorKind::Config, "the drafter ", problem..., "; use one that was made for this model");
}

void validate_taps(const DraftSpec& spec, const ModelSpec& target) {
  const auto layers = static_cast<int>(target.layers.size());
  require_fitting(!spec.taps.empty(), "reads no hidden state");
  for (const int tap : spec.taps)
    require_fitting(tap >= 0 && tap <= layers, "reads hidden state ", tap, ", and the model has 0 to ", layers);
  if (spec.kind == DraftKind::Mtp) {
    require_fitting(spec.taps.size() == 1 && spec.model.hidden == target.hidden,
                    "does not read one state of its own width");
  }
  require_fitting(spec.model.streams == target.streams &&
                      (!target.has_streams() || (spec.kind == DraftKind::Mtp && spec.taps.front() == layers &&
                                                 target.streams.mixing == StreamMixing::Gated)),
                  "is not made for a residual of ", target.streams.count,
                  target.has_streams() ? " streams" : " stream");
  for (const int width : {spec.model.hidden, target.hidden, spec.markov_rank}) {
    if (width >= 0 && width % kTile == 0) continue;
    fail(ErrorKind::Config, "draft heads need widths that are multiples of ", kTile, ", and one is ", width,
         "; use speculate=\"lookup\" or a smaller model");
  }
}

void validate_vocabulary(const DraftSpec& spec, const ModelSpec& target) {
  const ModelSpec& own = spec.model;
  require_fitting((spec.own_tokens && spec.own_head) || (own.hidden == target.hidden && own.hidden == target.embedding),
                  "has a hidden size of ", own.hidden, ", and the model's token table and head have ",
                  target.embedding);
  if (spec.token_ids.empty()) {
    require_fitting(own.vocabulary == target.vocabulary, "has a vocabulary of ", own.vocabulary, ", and the model has ",
                    target.vocabulary);
  } else {
    require_fitting(spec.own_head && std::ssize(spec.token_ids) == own.vocabulary, "maps ", spec.token_ids.size(),
                    " tokens, which are not the rows of its head");
  }
  for (const int token : spec.token_ids)
    require_fitting(token >= 0 && token < target.vocabulary, "drafts token ", token, ", and the model has ",
                    target.vocabulary);
}

void validate_layers(const DraftSpec& spec) {
  const ModelSpec& own = spec.model;
  require_fitting(own.norm_placement == NormPlacement::Before &&
                      ((own.final_norm && own.input_norms) || own.has_streams()) && own.embedding == own.hidden &&
                      !own.is_recurrent() && own.takes_embeddings(),
                  "has layers that heads cannot have");
  for (const auto& layer : own.layers) {
    require_fitting(std::holds_alternative<AttentionSpec>(layer.front()) ||
                        (spec.kind == DraftKind::Mtp && std::holds_alternative<LatentAttentionSpec>(layer.front())),
                    "has a layer that does not begin with attention");
  }
}

void validate_block(const DraftSpec& spec, const ModelSpec& target) {
  require_fitting(spec.block >= (spec.anchor_drafts ? 1 : 2), "has a block of ", spec.block, ", which drafts nothing");
  require_fitting(spec.mask_token >= 0 && spec.mask_token < target.vocabulary, "masks with token ", spec.mask_token,
                  ", and the model has ", target.vocabulary);
  require_fitting(spec.causal_layers.size() == spec.model.layers.size(), "does not say which of its layers are causal");
}

}  // namespace

void DraftSpec::validate(const ModelSpec& target) const {
  model.validate();
  require_fitting(model.causal, "is an encoder");
  if (kind == DraftKind::Model) return;
  validate_taps(*this, target);
  validate_vocabulary(*this, target);
  validate_layers(*this);
  if (kind == DraftKind::Block) validate_block(*this, target);
}

int DraftSpec::block_rows() const { return std::min(block, kMaxDecodeRun); }

int Speculation::most_drafts(const ModelSpec& target) const {
  if (!is_on()) return 0;
  const bool is_recurrent = target.is_recurrent() || (drafter && drafter->model.is_recurrent());
  const int most = (is_recurrent ? kMaxLoggedTokens : kMaxDecodeRun) - 1;
  if (!drafter || drafter->kind != DraftKind::Block) return most;
  return std::min(most, drafter->block_rows() - (drafter->anchor_drafts ? 0 : 1));
}

void Speculation::validate(const ModelSpec& target) const {
  if (is_on() && !target.causal) fail(ErrorKind::Config, "an encoder generates nothing; omit speculate");
  if (lookup && drafter) fail(ErrorKind::Config, "drafts come from lookup or from a drafter; choose one");
  if (drafter) drafter->validate(target);
}

}  // namespace shardwise
