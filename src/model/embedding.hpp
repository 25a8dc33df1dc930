#pragma once

// The two ends of a model: from tokens to the residual, and from the last hidden state to logits. A rank holds some
// rows of each table and of the head. OPT's projections between the embedding's width and the model's are held whole.

#include "model/block.hpp"

namespace shardwise {

class Embedding {
 public:
  explicit Embedding(Declarations& out);

  const Matrix& tokens() const { return tables_.tokens.weight; }

  /// Each table row lives on one rank and is zero on the others, so an all-reduce completes the lookup.
  BlockOutput forward(const StepContext& step) const;

 private:
  const ModelSpec& spec_;
  Tables tables_;
  Linear project_in_;
  Scratch given_;
  Scratch narrow_;
};

class OutputHead {
 public:
  OutputHead(Declarations& out, const Embedding& embedding);

  /// The last hidden state, in the embedding's width.
  Rows project(const StepContext& step, Rows normed) const;

  /// Float32 [outputs, vocabulary] on rank 0. The others have only their own columns.
  Rows forward(const StepContext& step) const;

 private:
  const ModelSpec& spec_;
  Linear project_out_;
  Linear head_;
  Scratch selected_;
  Scratch narrow_;
  Scratch logits_;
};

}  // namespace shardwise
