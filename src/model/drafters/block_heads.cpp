#include <span>
#include <utility>

#include "model/drafters/heads.hpp"

namespace shardwise {
namespace {

/// DFlash and DSpark. One pass over the last token and some masks gives the logits of all drafts. The block's own keys
/// and values go to the cache too, where those of the model's hidden states later take their place.
///
/// With a Markov head, a small pass for each draft then adds the term of the token before it, and samples.
class BlockHeads final : public DraftHeads {
 public:
  BlockHeads(const DraftSpec& spec, Declarations& model, const Transformer& transformer)
      : DraftHeads(spec, model, transformer) {
    Declarations out(model, spec.model, shard_, false);
    declare_tokens(out, model);
    declare_taps(out);
    state_norm_ = out.norm("state_norm", spec.model.hidden);
    out.work = {};
    declare_layers(out);
    head_.emplace(out, spec.own_head ? nullptr : transformer.head(), spec.token_ids);
    work_.block = std::exchange(out.work, {});
    if (spec.markov_rank > 0) declare_markov(out);
    work_.each = out.work;
  }

  void forward(const StepContext& step) override {
    const Drafting& drafting = step.batch.drafting;
    update_cache(start_pass(step, drafting.passes.front(), step.scratch(followed_)));
    if (drafting.passes.size() == 1) return;

    step.backend.accept_drafts(step, drafting.acceptance, {}, {});
    const DraftPass& planned = drafting.passes[1];
    const StepContext pass = start_pass(step, planned, step.workspace.rows(residual_, planned.shape.row_count));
    embed(pass, tokens_, pass.update(blocks_.input_norm(0)));
    run_blocks(pass, pass.normed, blocks_.size());
    const Rows logits = head_->compute_logits(pass, head_->select_outputs(pass));
    if (spec_.markov_rank == 0) return head_->sample(pass, logits);
    int first = 0;
    for (const DraftPass& next : std::span(drafting.passes).subspan(2)) {
      sample_in_turn(step.start_pass(next), logits.rows(first, next.shape.row_count));
      first += next.shape.row_count;
    }
  }

 private:
  void declare_markov(Declarations& out) {
    const int rank = spec_.markov_rank;
    markov_tokens_.tokens = declare_table(out, "markov_tokens", rank);
    markov_head_.weight = out.matrix(table_rows("markov_head", out.spec.vocabulary, shard_.vocabulary, rank));
    out.product(markov_head_);
    markov_sums_ = out.scratch(DType::Float32, rank);
    markov_inputs_ = out.scratch(rank);
    markov_terms_ = out.scratch(DType::Float32, markov_head_.weight.outputs, 1, Arena::Logits);
    ++out.work.blocks;
  }

  void update_cache(const StepContext& pass) const {
    apply_fc(pass, join_taps(pass), state_norm_);
    for (size_t index = 0; index < blocks_.size(); ++index) blocks_.block(index).append(pass);
  }

  void sample_in_turn(const StepContext& pass, Rows logits) const {
    const Rows inputs = pass.scratch(markov_inputs_);
    const Rows terms = pass.scratch(markov_terms_);
    embed(pass, markov_tokens_, {.residual = pass.scratch(markov_sums_), .normed = inputs});
    pass.backend.linear(inputs, markov_head_, terms);
    if (!terms.empty()) pass.backend.add(terms, logits.columns(0, terms.width));
    head_->sample(pass, logits);
  }

  Norm state_norm_;
  Tables markov_tokens_;
  Linear markov_head_;
  Scratch markov_sums_;
  Scratch markov_inputs_;
  Scratch markov_terms_;
};

}  // namespace

std::unique_ptr<Drafter> make_block_heads(const DraftSpec& spec, Declarations& out, const Transformer& model) {
  return std::make_unique<BlockHeads>(spec, out, model);
}

}  // namespace shardwise
