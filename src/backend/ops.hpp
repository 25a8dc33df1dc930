#pragma once

// The arguments of back-end operations. They are plain data, so that kernels can take them by value.

#include <cmath>
#include <cstddef>

#include "backend/batch.hpp"
#include "backend/experts.hpp"
#include "backend/op_kinds.hpp"
#include "backend/sum_order.hpp"
#include "core/rows.hpp"
#include "quant/format.hpp"

namespace shardwise {

/// A weight matrix [outputs, inputs] in the back end's own layout. Both sizes are multiples of kTile.
struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::Float32;  // The model's, even if it is quantised.
  int outputs = 0;
  int inputs = 0;
  WeightFormat format = WeightFormat::Dense;

  SHARDWISE_SHARED bool is_quantized() const { return format != WeightFormat::Dense; }
  SHARDWISE_SHARED StoredType stored() const { return {dtype, format}; }
  SHARDWISE_SHARED int width() const { return stored_width(inputs, format); }
  SHARDWISE_SHARED size_t row_bytes() const { return size_of(stored()) * width(); }

  /// Describes `count` of its rows, unpacked.
  StoredRows rows_at(void* memory, int count) const { return dense_rows(memory, stored(), count, width()); }
};

/// A bias or a norm's parameters, in the back end's activation type. Null if the model has none.
using Vector = const std::byte*;

/// out = activation(in x weight^T + bias). A gated weight alternates groups of gate rows and up rows, and
/// gives activation(gate) * up at half the width.
struct Linear {
  Matrix weight;
  Vector bias = nullptr;
  Activation activation = Activation::None;
  bool gated = false;
  int outputs_each = 0;  // If the matrix is several experts', one below the other.
  ExpertTiles tiles;     // Which rows of the input then go to which.

  /// A hint: the weights that are read next.
  const std::byte* following = nullptr;
  size_t following_bytes = 0;

  SHARDWISE_SHARED bool has_experts() const { return outputs_each > 0; }
  SHARDWISE_SHARED int outputs() const { return has_experts() ? outputs_each : weight.outputs; }
};

/// A rank's rows of an embedding table.
struct Table {
  Matrix weight;
  Range ids;
};

/// An empty table, or an id that another rank holds, gives zeros.
struct Tables {
  Table tokens;
  Table positions;
  Table token_types;
  float token_scale = 1;
};

struct Rotary {
  const float* frequencies = nullptr;
  float gain = 1;
  RotaryScaling scaling = RotaryScaling::Fixed;
  int threshold = 0;
  float factor = 1;
  const float* long_frequencies = nullptr;

  SHARDWISE_SHARED float frequency(int pair, int pairs, int length) const {
    if (scaling == RotaryScaling::Fixed || length <= threshold) return frequencies[pair];
    if (scaling == RotaryScaling::Switched) return long_frequencies[pair];
    const double stretch = double{factor} * length / threshold - (factor - 1);
    return static_cast<float>(frequencies[pair] * pow(stretch, -static_cast<double>(pair) / max_of(pairs - 1, 1)));
  }
};

/// A rank's float32 partial sums: `count` parts, one below the other, each of `first.count` rows.
struct Partials {
  Rows first;
  int count = 1;

  SHARDWISE_SHARED Rows part(int index) const { return first.rows(index * first.count, first.count); }
};

struct Norm {
  Vector weight = nullptr;  // Null passes values through unchanged.
  Vector bias = nullptr;
  NormKind kind = NormKind::Layer;
  float epsilon = 0;
  int width = 0;                   // Without padding.
  bool replaces_residual = false;  // The normed values are also the next residual.
  float offset = 0;                // Added to the weights.
};

/// What happens to a row of queries, keys and values before attention: first the limit, and then the norms.
struct HeadRules {
  int heads = 0;
  int kv_heads = 0;
  int head_stride = 0;
  float limit = 0;
  Norm query_norm;
  Norm key_norm;
};

/// residual += sum_norm(biases + scale * the ranks' partial sums); then normed = norm(residual).
struct ResidualUpdate {
  Rows residual;  // float32
  Rows normed;
  Norm norm;
  Vector biases[2] = {nullptr, nullptr};  // Added after the sum, or they would count once for every rank.
  bool starts_residual = false;           // The old residual counts as zero.
  Norm sum_norm;
  int terms = 1;  // Neighbouring rows of the partial sums that a token has. Each is summed, scaled and added in turn.
  const float* scales = nullptr;  // One for each row of the partial sums. Several terms need them, and no sum_norm.
};

/// A rank's heads, and where one layer keeps them in a page.
struct Attention {
  Range heads;
  Range kv_heads;
  int group = 1;  // Query heads for each key/value head.
  int head_stride = 0;
  DType cache_type = DType::Float32;
  int cache_group = 0;
  int cache_groups = 1;
  size_t layer_offset = 0;  // Bytes from the start of a page.

  float scale = 1;
  float cap = 0;
  bool causal = true;  // If not, each sequence is whole in the step.
  int window = 0;
  bool bfloat16_alibi = false;
  const float* alibi_slopes = nullptr;  // By the whole model's head index.
  int rotary_pairs = 0;
  RotaryLayout rotary_layout = RotaryLayout::Halves;
  const float* rotary = nullptr;  // [rows, pairs, (cos, sin)]

  /// Where the page of a position stands in the step's list. `page_table` is that of the sequence's rows.
  SHARDWISE_SHARED int page_of(int page_table, int position) const {
    return (page_table + position / kPageTokens) * cache_groups + cache_group;
  }

  /// A layer's part of a page is [kv head][keys, values][kPageTokens * head_stride].
  SHARDWISE_SHARED size_t slab_bytes() const { return size_of(cache_type) * kPageTokens * head_stride; }
  SHARDWISE_SHARED size_t layer_bytes() const { return 2 * slab_bytes() * kv_heads.size(); }
  SHARDWISE_SHARED std::byte* keys(std::byte* page, int kv_head) const {
    return page + layer_offset + 2 * slab_bytes() * kv_head;
  }
  SHARDWISE_SHARED std::byte* values(std::byte* page, int kv_head) const { return keys(page, kv_head) + slab_bytes(); }

  /// A row of `qkv` holds the rank's queries, then its keys, then its values. Indices count from its first.
  SHARDWISE_SHARED int key_column(int kv_head) const { return (heads.size() + kv_head) * head_stride; }
  SHARDWISE_SHARED int value_column(int kv_head) const { return key_column(kv_heads.size() + kv_head); }

  /// The rank's query heads that read one of its key/value heads.
  SHARDWISE_SHARED Range readers(int kv_head) const {
    const int first = (kv_heads.begin + kv_head) * group;
    return {max_of(first, heads.begin) - heads.begin, min_of(first + group, heads.end) - heads.begin};
  }
  SHARDWISE_SHARED Range readers(Range some) const { return {readers(some.begin).begin, readers(some.end - 1).end}; }
  SHARDWISE_SHARED int kv_head_of(int head) const { return (heads.begin + head) / group - kv_heads.begin; }

  SHARDWISE_SHARED int first_visible(int position) const { return window > 0 ? max_of(0, position - window + 1) : 0; }
};

}  // namespace shardwise
