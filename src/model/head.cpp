#include "model/head.hpp"

namespace shardwise {

OutputHead::OutputHead(Declarations& out, const Matrix* tokens) : spec_(out.spec) {
  if (projects_embeddings(spec_)) {
    project_out_.weight = out.matrix(whole_matrix("project_out", spec_.embedding, spec_.hidden));
    out.product(project_out_);
    narrow_ = out.scratch(padded(spec_.embedding));
  }
  const Assembly head = vocabulary_rows("head", out, spec_.head_format);
  const auto tied = [&] {
    return tokens != nullptr ? *tokens : out.matrix(vocabulary_rows("tokens", out, spec_.token_format));
  };
  head_ = {.weight = spec_.tied_head ? tied() : out.matrix(head), .bias = out.bias(head, spec_.head_bias)};
  out.product(head_);
  selected_ = out.scratch(out.hidden);
  logits_ =
      out.scratch(DType::Float32, out.shard.rank == 0 ? padded(spec_.vocabulary) : head.outputs, 1, Arena::Logits);
}

Rows OutputHead::project(const StepContext& step, Rows normed) const {
  if (!projects_embeddings(spec_)) return normed;
  const Rows narrow = step.workspace.rows(narrow_, normed.count);
  step.backend.linear(normed, project_out_, narrow);
  return narrow;
}

void OutputHead::forward(const StepContext& step) const {
  Rows hidden = step.normed;
  if (step.output_count < step.row_count) {
    hidden = step.workspace.rows(selected_, step.output_count);
    step.backend.select_outputs(step, step.normed, hidden);
  }
  const Rows logits = step.workspace.rows(logits_, step.output_count);
  const Rows own = logits.columns(0, head_.weight.outputs);
  step.backend.linear(project(step, hidden), head_, own);
  if (spec_.logit_cap > 0 && !own.empty()) step.backend.cap_logits(own, spec_.logit_cap);
  step.collective.gather_logits(logits);
  // Rank 0 alone samples and tells the others, so ranks cannot disagree about a token.
  if (step.collective.rank() == 0) step.backend.sample(step, logits.columns(0, spec_.vocabulary));
  step.collective.broadcast(reinterpret_cast<int32_t*>(step.slots),
                            step.output_count * int{sizeof(SequenceSlot) / sizeof(int32_t)});
}

}  // namespace shardwise
