#pragma once

#include "model/embedding.hpp"

namespace shardwise {

/// From the last hidden state to tokens. A rank holds some rows of the head, and OPT's projection whole.
class OutputHead {
 public:
  /// `tokens` is the token table, if this rank holds it already.
  OutputHead(Declarations& out, const Matrix* tokens);

  /// The last hidden state, in the embedding's width.
  Rows project(const StepContext& step, Rows normed) const;

  /// Samples for the step's outputs. Rank 0 gets the results, and every rank the slots.
  void forward(const StepContext& step) const;

 private:
  /// Writes this rank's columns of the outputs' logits to the start of `out`'s rows.
  void compute_logits(const StepContext& step, Rows out) const;

  /// Gathers every output's logits. A lone rank has them already.
  void sample_whole_rows(const StepContext& step) const;

  /// Gathers shortlists, and logits only for the outputs that need them.
  void sample_shortlists(const StepContext& step) const;

  const ModelSpec& spec_;
  Range vocabulary_;  // This rank's.
  bool is_split_;
  Linear project_out_;
  Linear head_;
  Scratch selected_;
  Scratch narrow_;
  Scratch logits_;      // This rank's columns.
  Scratch whole_rows_;  // All columns on rank 0, and its own on another rank.
  Scratch shortlists_;  // Likewise, those of all ranks or its own.
};

}  // namespace shardwise
