#include "model/block.hpp"

namespace shardwise {

// Without tables, `embed` copies its addend and zeroes the rows beyond. Unlike `clear`, it can be captured.
BlockOutput StepContext::from_owners(Rows owned) const {
  const Partials sums = partials();
  const int first = owned_rows(row_count, collective.ranks(), collective.rank()).begin;
  if (first > 0) backend.embed(*this, {}, {}, sums.first.rows(0, first));
  backend.embed(*this, {}, owned, sums.first.rows(first, sums.count * row_count - first));
  return {sums};
}

BlockOutput StepContext::conclude(Rows inner, const Linear& layer, const SumOrder& order,
                                  const AdapterTerm& adapters) const {
  if (plain_bias && !adapters.applies(*this, inner, residual)) {
    Linear biased = layer;
    biased.bias = *plain_bias;
    if (backend.add_linear(inner, biased, order, residual)) return {.partials = {.count = 0}};
  }
  return project(inner, layer, order, adapters);
}

void StepContext::agree_on(Rows dense) const {
  if (arithmetic != Arithmetic::Unlike) return;
  const int total = dense.count * dense.width;
  const int most = residual.count * residual.width;
  for (int first = 0; first < total; first += most)
    collective.broadcast(dense.row<int32_t>(0) + first, min_of(most, total - first));
}

StepContext StepContext::start_pass(const DraftPass& pass) const {
  static const Batch kNothingForTheHost;
  return {backend.start_pass(*this, pass), kNothingForTheHost, backend, collective, workspace, arithmetic};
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
  adapters_ = {out, matrix};
}

}  // namespace shardwise
