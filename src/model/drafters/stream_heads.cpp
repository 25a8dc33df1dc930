#include <span>

#include "model/drafters/heads.hpp"

namespace shardwise {
namespace {

/// MTP on a residual of several streams. It drafts as ChainHeads does, and a state is all the streams before the last
/// mixer. Each starts as state_projection(norm(its state)) + token_projection(norm(the next token's embedding)).
class StreamHeads final : public DraftHeads {
 public:
  StreamHeads(const DraftSpec& spec, Declarations& model, const Transformer& transformer)
      : DraftHeads(spec, model, transformer), count_(spec.model.streams.count) {
    Declarations out(model, spec.model, shard_, false);
    declare_tokens(out, model);
    streams_.emplace(out);
    picked_ = out.scratch(DType::Float32, count_ * out.hidden, 1, Arena::Kept);
    embedded_ = out.scratch(DType::Float32, out.hidden, 1, Arena::Kept);
    normed_states_ = out.scratch(out.hidden, count_);
    token_norm_ = out.norm("token_norm", out.hidden);
    state_norm_ = out.streams_norm("state_norm");
    token_projection_.weight = out.matrix(whole_matrix("token_projection", out.hidden, out.hidden));
    state_projection_.weight = out.matrix(whole_matrix("state_projection", out.hidden, out.hidden));
    out.product(token_projection_);
    out.product(state_projection_, count_);
    declare_layers(out);
    head_.emplace(out, spec.own_head ? nullptr : transformer.head(), spec.token_ids);
    work_.each = out.work;
  }

  void forward(const StepContext& step) override {
    const Drafting& drafting = step.batch.drafting;
    Rows states = step.workspace.rows(picked_, drafting.acceptance.sequences);
    StepContext followed = start_pass(step, drafting.passes.front(), step.scratch(followed_));
    step.backend.accept_drafts(step, drafting.acceptance, model_.last_streams(step), states);
    size_t last = blocks_.size() - 1;
    while (!blocks_.layer(last)) --last;
    run_up_to(last, followed, model_.last_streams(step));
    blocks_.block(last).append(followed);
    for (const DraftPass& planned : std::span(drafting.passes).subspan(1)) {
      StepContext pass = start_pass(step, planned, step.workspace.rows(residual_, states.count));
      run_up_to(blocks_.size(), pass, states);
      states = pass.streams;
      head_->forward(pass);
    }
  }

 private:
  /// Leaves the input of block `end` in `pass.normed`.
  void run_up_to(size_t end, StepContext& pass, Rows states) const {
    StreamWrite pending = first_streams(pass, states);
    for (size_t index = 0; index < end; ++index) {
      streams_->enter(blocks_, index, pass, pending);
      streams_->run(blocks_, index, pass, pending);
    }
    streams_->enter(blocks_, end, pass, pending);
  }

  StreamWrite first_streams(const StepContext& pass, Rows states) const {
    const Rows start = streams_->start(pass.workspace, pass.row_count);
    const Rows normed = pass.scratch(normed_states_);
    const Rows embedded = pass.scratch(embedded_);
    embed(pass, tokens_, pass.update(token_norm_));
    pass.backend.linear(pass.normed, token_projection_, embedded);
    pass.backend.write_streams({.streams = count_,
                                .from = states,
                                .to = start,
                                .norm = state_norm_,
                                .normed = dense_rows(normed.data, normed.dtype, start.count, start.width)});
    pass.backend.linear(normed, state_projection_, dense_rows(start.data, start.dtype, normed.count, normed.width));
    return {.from = start, .branch = embedded};
  }

  int count_;
  std::optional<Streams> streams_;
  Norm token_norm_;
  Norm state_norm_;
  Linear token_projection_;
  Linear state_projection_;
  Scratch picked_;
  Scratch embedded_;
  Scratch normed_states_;
};

}  // namespace

std::unique_ptr<Drafter> make_stream_heads(const DraftSpec& spec, Declarations& out, const Transformer& model) {
  return std::make_unique<StreamHeads>(spec, out, model);
}

}  // namespace shardwise
