#include "model/block.hpp"

namespace shardwise {

// Without tables, `embed` copies its addend and zeroes the rows beyond. Unlike `clear`, it can be captured.
BlockOutput StepContext::from_owners(Rows owned) const {
  const Partials partials = collective.partials(row_count);
  const int first = owned_rows(row_count, collective.ranks(), collective.rank()).begin;
  if (first > 0) backend.embed(*this, {}, {}, partials.first.rows(0, first));
  backend.embed(*this, {}, owned, partials.first.rows(first, partials.count * row_count - first));
  return {partials};
}

void MixerOutput::declare(Declarations& out, const Split& split, const Assembly& matrix, bool has_bias,
                          BlockEdges& edges) {
  split_ = split;
  inner_ = out.inner({&split});
  edges = {.norm = out.block_norm("attention_norm"),
           .biases = {out.bias(matrix, has_bias)},
           .output_norm = out.output_norm("attention_out_norm")};
  layer_.weight = out.matrix(matrix);
  out.product(layer_);
}

}  // namespace shardwise
