#include "model/head.hpp"

#include "backend/shortlist.hpp"

namespace shardwise {

OutputHead::OutputHead(Declarations& out, const Matrix* tokens)
    : spec_(out.spec), vocabulary_(out.shard.vocabulary), is_split_(out.shard.ranks > 1) {
  if (projects_embeddings(spec_)) {
    project_out_.weight = out.matrix(whole_matrix("project_out", spec_.embedding, spec_.hidden));
    out.product(project_out_);
    narrow_ = out.scratch(padded(spec_.embedding));
  }
  const Assembly head = vocabulary_rows("head", out, out.format("head", spec_.head_format));
  const auto tied = [&] {
    return tokens != nullptr ? *tokens : out.matrix(vocabulary_rows("tokens", out, spec_.token_format));
  };
  head_ = {.weight = spec_.tied_head ? tied() : out.matrix(head), .bias = out.bias(head, spec_.head_bias)};
  out.product(head_);
  selected_ = out.scratch(out.hidden);
  logits_ = out.scratch(DType::Float32, head.outputs, 1, Arena::Logits);
  if (!is_split_) {
    whole_rows_ = logits_;
    return;
  }
  const bool gathers = out.shard.rank == 0;
  whole_rows_ = out.scratch(DType::Float32, gathers ? padded(spec_.vocabulary) : head.outputs, 1, Arena::WholeRows);
  shortlists_ = out.scratch(DType::Float32, shortlist_words(true), gathers ? out.shard.ranks : 1, Arena::Logits);
}

Rows OutputHead::project(const StepContext& step, Rows normed) const {
  if (!projects_embeddings(spec_)) return normed;
  const Rows narrow = step.workspace.rows(narrow_, normed.count);
  step.backend.linear(normed, project_out_, narrow);
  return narrow;
}

void OutputHead::compute_logits(const StepContext& step, Rows out) const {
  Rows hidden = step.normed;
  if (step.output_count < step.row_count) {
    hidden = step.workspace.rows(selected_, step.output_count);
    step.backend.select_outputs(step, step.normed, hidden);
  }
  const Rows own = out.columns(0, head_.weight.outputs);
  step.backend.linear(project(step, hidden), head_, own);
  if ((spec_.logit_cap > 0 || spec_.logit_scale != 1) && !own.empty())
    step.backend.cap_logits(own, spec_.logit_scale, spec_.logit_cap);
}

void OutputHead::sample_whole_rows(const StepContext& step) const {
  const Rows logits = step.workspace.rows(whole_rows_, step.output_count);
  compute_logits(step, logits);
  step.collective.gather_logits(logits);
  if (step.collective.rank() == 0) step.backend.sample(step, logits.columns(0, spec_.vocabulary));
}

void OutputHead::sample_shortlists(const StepContext& step) const {
  const Rows logits = step.workspace.rows(logits_, step.output_count);
  const Rows whole = step.workspace.rows(whole_rows_, step.whole_rows);
  const Rows room = step.workspace.rows(shortlists_, step.output_count);
  const Rows lists = dense_rows(room.data, room.dtype, room.count, shortlist_words(step.lists_top_k));
  const Rows mine = lists.rows(0, step.output_count);
  compute_logits(step, logits);
  step.backend.shortlist(step, logits.columns(0, vocabulary_.size()), vocabulary_.begin, mine, whole);
  if (step.whole_rows > 0) step.collective.gather_logits(whole);
  step.collective.gather(mine, lists);
  if (step.collective.rank() == 0) step.backend.sample_gathered(step, lists, whole.columns(0, spec_.vocabulary));
}

// Rank 0 alone chooses and tells the others, so ranks cannot disagree about a token.
void OutputHead::forward(const StepContext& step) const {
  if (is_split_ && step.whole_rows < step.output_count) {
    sample_shortlists(step);
  } else {
    sample_whole_rows(step);
  }
  step.collective.broadcast(reinterpret_cast<int32_t*>(step.slots),
                            step.output_count * int{sizeof(SequenceSlot) / sizeof(int32_t)});
}

}  // namespace shardwise
