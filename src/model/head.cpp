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
    return tokens != nullptr ? *tokens : out.token_table(vocabulary_rows("tokens", out, spec_.token_format));
  };
  head_ = {.weight = spec_.tied_head ? tied() : out.matrix(head), .bias = out.bias(head, spec_.head_bias)};
  declare_product(out);
}

OutputHead::OutputHead(Declarations& out, const OutputHead* lender, const std::vector<int>& token_ids)
    : spec_(out.spec),
      vocabulary_(out.shard.vocabulary),
      is_split_(out.shard.ranks > 1),
      token_of_{out.constant({token_ids.begin(), token_ids.end()}), static_cast<uint32_t>(token_ids.size())} {
  if (lender != nullptr) {
    head_ = {.weight = lender->head_.weight, .bias = lender->head_.bias};
  } else {
    head_.weight = out.matrix(vocabulary_rows("head", out, out.format("head", spec_.head_format)));
  }
  declare_product(out);
}

void OutputHead::declare_product(Declarations& out) {
  const int outputs = head_.weight.outputs;
  head_.keeps_inputs =
      true;  // A final norm can leave a few huge values. In bytes, GPT-2's would cost 7% in perplexity.
  out.product(head_);
  out.begin_logits();
  selected_ = out.scratch(out.hidden);
  logits_ = out.scratch(DType::Float32, outputs, 1, Arena::Logits);
  if (!is_split_) {
    whole_rows_ = logits_;
    return;
  }
  const bool gathers = out.shard.rank == 0;
  if (!out.is_drafter())
    whole_rows_ = out.scratch(DType::Float32, gathers ? padded(spec_.vocabulary) : outputs, 1, Arena::WholeRows);
  shortlists_ = out.scratch(DType::Float32, shortlist_words(true), gathers ? out.shard.ranks : 1, Arena::Logits);
}

Rows OutputHead::project(const StepContext& step, Rows normed) const {
  if (!projects_embeddings(spec_)) return normed;
  const Rows narrow = step.workspace.rows(narrow_, normed.count);
  step.backend.linear(normed, project_out_, narrow);
  return narrow;
}

Rows OutputHead::select_outputs(const StepContext& step) const {
  const Rows selected = step.workspace.rows(selected_, step.output_count);
  step.backend.select_outputs(step, step.normed, selected);
  return selected;
}

Rows OutputHead::compute_logits(const StepContext& step, Rows hidden) const {
  const Rows logits = step.workspace.rows(takes_shortlists(step) ? logits_ : whole_rows_, hidden.count);
  const Rows own = logits.columns(0, head_.weight.outputs);
  step.backend.linear(project(step, hidden), head_, own);
  if ((spec_.logit_cap > 0 || spec_.logit_scale != 1) && !own.empty())
    step.backend.cap_logits(own, spec_.logit_scale, spec_.logit_cap);
  return logits;
}

void OutputHead::sample_shortlists(const StepContext& step, Rows logits) const {
  const Rows whole = step.workspace.rows(whole_rows_, step.whole_rows);
  const Rows room = step.workspace.rows(shortlists_, step.output_count);
  const Rows lists = dense_rows(room.data, room.dtype, room.count, shortlist_words(step.lists_top_k));
  const Rows mine = lists.rows(0, step.output_count);
  step.backend.shortlist(step, logits.columns(0, vocabulary_.size()), vocabulary_.begin, mine, whole);
  if (step.whole_rows > 0) step.collective.gather_logits(whole);
  step.collective.gather(mine, lists);
  if (step.collective.rank() == 0) step.backend.sample_gathered(step, lists, whole.columns(0, spec_.vocabulary));
}

// Rank 0 alone chooses and tells the others, so ranks cannot disagree about a token.
void OutputHead::sample(StepContext step, Rows logits) const {
  step.token_of = token_of_;
  if (takes_shortlists(step)) {
    sample_shortlists(step, logits);
  } else {
    step.collective.gather_logits(logits);
    if (step.collective.rank() == 0) step.backend.sample(step, logits.columns(0, spec_.vocabulary));
  }
  step.collective.broadcast(reinterpret_cast<int32_t*>(step.slots + step.first_slot),
                            step.output_count * int{sizeof(SequenceSlot) / sizeof(int32_t)});
}

void OutputHead::forward(const StepContext& step) const {
  sample(step, compute_logits(step, step.output_count < step.row_count ? select_outputs(step) : step.normed));
}

}  // namespace shardwise
