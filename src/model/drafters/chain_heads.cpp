#include <span>

#include "model/drafters/heads.hpp"

namespace shardwise {
namespace {

/// MTP and EAGLE-3. A row joins a state with the token after it, and gives the next state and the token after that. So
/// each pass drafts one token from what the pass before gave.
///
/// A row's keys and values lie at its state's position. The last of a cached prefix thus comes from the token that
/// followed it in another request, which can only cost a draft.
class ChainHeads final : public DraftHeads {
 public:
  ChainHeads(const DraftSpec& spec, Declarations& model, const Transformer& transformer)
      : DraftHeads(spec, model, transformer) {
    Declarations out(model, spec.model, shard_, false);
    declare_tokens(out, model);
    token_norm_ = out.norm("token_norm", spec.model.hidden);
    embedded_ = out.scratch(DType::Float32, out.hidden, 1, Arena::Kept);
    joined_ = out.scratch(2 * out.hidden, 1, Arena::Kept);
    if (is_eagle()) {
      declare_taps(out);
      out.work = {};
    } else {
      state_norm_ = out.norm("state_norm", spec.model.hidden);
      declare_fc(out, 2 * out.hidden);
    }
    declare_layers(out);
    if (is_eagle()) (state_norm_ = blocks_.input_norm(0)).replaces_residual = spec.norms_residual;
    blocks_.input_norm(blocks_.size()).replaces_residual = spec.norms_state;
    head_.emplace(out, spec.own_head ? nullptr : transformer.head(), spec.token_ids);
    work_.each = out.work;
  }

  void forward(const StepContext& step) override {
    const Drafting& drafting = step.batch.drafting;
    const Rows picked = step.workspace.rows(residual_, drafting.acceptance.sequences);
    const StepContext followed = start_pass(step, drafting.passes.front(), step.scratch(followed_));
    const Rows states = first_states(followed);
    step.backend.accept_drafts(step, drafting.acceptance, states, picked);
    update_cache(followed, states);
    for (const DraftPass& planned : std::span(drafting.passes).subspan(1)) {
      const StepContext pass = start_pass(step, planned, picked);
      run_blocks(pass, first_input(pass, picked), blocks_.size());
      pass.collective.all_gather_residual(picked);
      head_->forward(pass);
    }
  }

 private:
  bool is_eagle() const { return spec_.kind == DraftKind::Eagle; }

  Rows first_states(const StepContext& pass) const {
    if (!is_eagle()) return model_.taps().all(pass);
    apply_fc(pass, join_taps(pass), {});
    pass.collective.all_gather_residual(pass.residual);
    return pass.residual;
  }

  /// What the first block reads. Every rank has all rows of `states`.
  Rows first_input(const StepContext& pass, Rows states) const {
    const Rows embedded = pass.scratch(embedded_);
    const Rows joined = pass.scratch(joined_);
    embed(pass, tokens_, {.residual = embedded, .normed = pass.normed});
    pass.collective.all_gather_residual(embedded);
    pass.backend.normalize({.residual = embedded, .normed = joined.columns(0, states.width), .norm = token_norm_});
    pass.backend.normalize(
        {.residual = states, .normed = joined.columns(states.width, states.width), .norm = state_norm_});
    if (is_eagle()) return joined;
    apply_fc(pass, joined, blocks_.input_norm(0));
    return pass.normed;
  }

  /// Runs only as far as the last layer's keys and values.
  void update_cache(StepContext pass, Rows states) const {
    size_t last = blocks_.size() - 1;
    while (!blocks_.layer(last)) --last;
    const Rows input = first_input(pass, states);
    run_blocks(pass, input, last);
    if (last == 0) pass.normed = input;
    blocks_.block(last).append(pass);
  }

  Norm token_norm_;
  Norm state_norm_;
  Scratch embedded_;
  Scratch joined_;
};

}  // namespace

std::unique_ptr<Drafter> make_chain_heads(const DraftSpec& spec, Declarations& out, const Transformer& model) {
  return std::make_unique<ChainHeads>(spec, out, model);
}

}  // namespace shardwise
