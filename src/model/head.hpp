#pragma once

#include "model/embedding.hpp"

namespace shardwise {

/// From the last hidden state to tokens. A rank holds some rows of the head, and OPT's projection whole.
class OutputHead {
 public:
  /// `tokens` is the token table, if this rank holds it already.
  OutputHead(Declarations& out, const Matrix* tokens);

  /// For draft heads: on the weights of `lender`, or if that is null on its own, whose rows may be only some tokens'.
  OutputHead(Declarations& out, const OutputHead* lender, const std::vector<int>& token_ids);

  /// The token table, if the head is tied to it.
  const Matrix* tokens() const { return spec_.tied_head ? &head_.weight : nullptr; }

  /// The last hidden state, in the embedding's width.
  Rows project(const StepContext& step, Rows normed) const;

  /// Samples for the step's outputs. Rank 0 gets the results, and every rank the slots.
  void forward(const StepContext& step) const;

  /// Its three parts. The logits start with this rank's columns.
  Rows select_outputs(const StepContext& step) const;
  Rows compute_logits(const StepContext& step, Rows hidden) const;
  void sample(StepContext step, Rows logits) const;

 private:
  void declare_product(Declarations& out);
  bool takes_shortlists(const Step& step) const { return is_split_ && step.whole_rows < step.output_count; }

  /// Gathers shortlists, and logits only for the outputs that need them.
  void sample_shortlists(const StepContext& step, Rows logits) const;

  const ModelSpec& spec_;
  Range vocabulary_;  // This rank's.
  bool is_split_;
  Linear project_out_;
  Linear head_;
  TokenMap token_of_;
  Scratch selected_;
  Scratch narrow_;
  Scratch logits_;      // This rank's columns.
  Scratch whole_rows_;  // All columns on rank 0, and its own on another rank.
  Scratch shortlists_;  // Likewise, those of all ranks or its own.
};

}  // namespace shardwise
