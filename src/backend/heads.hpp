#pragma once

// The arguments of the operations that prepare heads for attention.

#include "backend/ops.hpp"

namespace shardwise {

/// See TemperatureSpec.
struct Temperature {
  float gain = 0;
  int period = 1;
  int lead = 0;

  SHARDWISE_SHARED float at(int position) const {
    const int periods = (position + lead) / period;
    return 1 + gain * log1pf(static_cast<float>(periods));
  }
};

/// For norms that span all ranks' heads. A row of `squares` has the sum of squares of each query head of the whole
/// model, and then of each key head. Every rank adds them up in that order, so their bits do not depend on the split.
struct SpanningNorms {
  Rows squares;  // float32
  int heads = 0;
  int kv_heads = 0;
  int first_head = 0;
  int first_kv_head = 0;
  int uncounted = 0;  // Of the rank's first key heads, which the rank before it holds too.

  SHARDWISE_SHARED float sum(int row, bool of_queries) const {
    const float* own = squares.row<float>(row) + (of_queries ? 0 : heads);
    float total = 0;
    for (int head = 0; head < (of_queries ? heads : kv_heads); ++head) total += own[head];
    return total;
  }
};

/// What happens to a row of queries, keys and values before attention: the limit, the norms, and the temperature.
struct HeadRules {
  int heads = 0;
  int kv_heads = 0;
  int head_stride = 0;
  float limit = 0;
  Norm query_norm;  // With `spanning`, its weights and the next's cover the rank's heads, and its width all heads.
  Norm key_norm;
  Norm value_norm;
  bool values_from_keys = false;  // The row's values are not read, but made from its keys as they came.
  Temperature temperature;
  SpanningNorms spanning;

  SHARDWISE_SHARED bool spans() const { return spanning.heads > 0; }

  /// The head of the row, counting keys after queries, whose squares go into a column of `squares`, or -1.
  SHARDWISE_SHARED int head_for(int column) const {
    if (const int head = column - spanning.first_head; head >= 0 && head < heads) return head;
    const int key = column - spanning.heads - spanning.first_kv_head;
    return key >= spanning.uncounted && key < kv_heads ? heads + key : -1;
  }
};

/// Makes a token's entry in a latent cache: its rotary key, turned, and its latent, normed if there is a norm. The row
/// has those two, and then the queries' low-rank projection, which is normed in place if there is a `query_norm`.
struct LatentEntry {
  Attention layer;
  Norm latent_norm;
  Norm query_norm;
};

/// A dense matrix for each head, one below the other. A head's inputs may be followed by `turned` columns, which get
/// the rotary embedding and come before its outputs.
struct HeadLinear {
  Matrix weight;
  int heads = 0;
  int turned = 0;
  int rotary_pairs = 0;
  RotaryLayout rotary_layout = RotaryLayout::Halves;
  const float* rotary = nullptr;

  SHARDWISE_SHARED int outputs() const { return weight.outputs / heads; }
  SHARDWISE_SHARED int in_stride() const { return weight.inputs + turned; }
  SHARDWISE_SHARED int out_stride() const { return turned + outputs(); }
};

}  // namespace shardwise
