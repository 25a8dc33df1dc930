#pragma once

// The scores by which sparse attention chooses its keys.

#include "cpu/kernels.hpp"
#include "cpu/kernels/product.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

/// A key's products with kHeads queries, each of which has a chain of its own.
template <int kHeads, class Stored>
SHARDWISE_SHARED float score_heads(const Stored* key, const float* queries, const float* weights, ptrdiff_t size) {
  Vec products[kHeads] = {};
  for (ptrdiff_t d = 0; d < size; d += kLanes) {
    const Vec part = load(key + d);
#pragma GCC unroll 4
    for (int head = 0; head < kHeads; ++head)
      products[head] = fma(part, load(queries + head * size + d), products[head]);
  }
  float score = 0;
#pragma GCC unroll 4
  for (int head = 0; head < kHeads; ++head)
    score += max_of(sum_lanes(products[head]), 0.0F) * (weights != nullptr ? weights[head] : 1);
  return score;
}

inline void score_keys(const Step& step, const KeyChoice& choice, int row, Range groups, float* scores) {
  constexpr int kTogether = 4;
  const ptrdiff_t size = choice.keys.head_stride;
  const float* queries = choice.queries.row<float>(row);
  const auto weights = [&](int head) {
    return choice.weights.empty() ? nullptr : choice.weights.row<float>(row) + head;
  };
  with_storage(choice.keys.dtype, [&]<class Stored>(Stored) {
    for (int group = groups.begin; group < groups.end; ++group) {
      const auto* key = choice.keys.rows.row<const Stored>(step, step.rows[row], group);
      float score = 0;
      int head = 0;
      for (; head + kTogether <= choice.heads; head += kTogether)
        score += score_heads<kTogether>(key, queries + head * size, weights(head), size);
      for (; head < choice.heads; ++head) score += score_heads<1>(key, queries + head * size, weights(head), size);
      scores[group - groups.begin] = score;
    }
  });
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
