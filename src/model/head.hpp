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
  const ModelSpec& spec_;
  Linear project_out_;
  Linear head_;
  Scratch selected_;
  Scratch narrow_;
  Scratch logits_;
};

}  // namespace shardwise
