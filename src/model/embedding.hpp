#pragma once

// From tokens to the residual. A rank holds some rows of each table. OPT's projection from the embedding's width to the
// model's is held whole.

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

bool projects_embeddings(const ModelSpec& spec);

/// Some of a table's `rows`.
Assembly table_rows(const char* module, int rows, Range taken, int width, MatrixFormat format = {});

/// The rank's rows of the token table or the head.
Assembly vocabulary_rows(const char* module, const Declarations& out, MatrixFormat format);

}  // namespace shardwise
