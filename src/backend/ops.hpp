#pragma once

// The arguments of back-end operations. They are plain data, so that kernels can take them by value.

#include <bit>
#include <cmath>
#include <cstddef>

#include "backend/batch.hpp"
#include "backend/cache_format.hpp"
#include "backend/experts.hpp"
#include "backend/op_kinds.hpp"
#include "backend/sum_order.hpp"
#include "core/rows.hpp"
#include "quant/format.hpp"

namespace shardwise {

/// The group scales of a matrix's part, on every back end as [outputs / kTileBlocks][count][kTileBlocks].
struct GroupScales {
  static constexpr int kWholeRow = 30;

  const float* data = nullptr;
  int count = 0;          // For a row. They cover whole blocks.
  int shift = kWholeRow;  // A group has 2^shift inputs.
  int lead = 0;           // Inputs of the first group that lie before the part: a multiple of kBlockInputs.

  /// For the part that holds these blocks of each row, without its data.
  static GroupScales of(MatrixFormat format, Range blocks) {
    GroupScales scales{.count = format.groups_of(blocks).size()};
    if (format.group == 0) return scales;
    scales.shift = std::countr_zero(static_cast<unsigned>(format.group));
    scales.lead = blocks.begin * kBlockInputs % format.group;
    return scales;
  }

  SHARDWISE_SHARED int group_of(int input) const { return (lead + input) >> shift; }
  SHARDWISE_SHARED ptrdiff_t place(int row, int group) const {
    return (ptrdiff_t{row / kTileBlocks} * count + group) * kTileBlocks + row % kTileBlocks;
  }
};

/// A weight matrix [outputs, inputs] in the back end's own layout. Both sizes are multiples of kTile.
struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::Float32;  // The model's, even if it is quantised.
  int outputs = 0;
  int inputs = 0;
  WeightFormat format = WeightFormat::Dense;
  bool fp8_inputs = false;    // See MatrixFormat.
  bool is_offloaded = false;  // It lies in the host's memory beside a GPU, in the CPU's layout. Only products read it.
  GroupScales scales;
  int number = -1;  // Among the rank's declared weights.

  SHARDWISE_SHARED bool is_quantized() const { return format != WeightFormat::Dense; }
  SHARDWISE_SHARED StoredType stored() const { return {dtype, format}; }
  SHARDWISE_SHARED int width() const { return stored_width(inputs, format); }
  SHARDWISE_SHARED size_t row_bytes() const { return size_of(stored()) * width(); }

  /// Its rows from a multiple of kTile on.
  SHARDWISE_SHARED Matrix rows(int first, int count) const {
    Matrix some = *this;
    some.data += row_bytes() * first;
    some.outputs = count;
    if (scales.data != nullptr) some.scales.data += scales.place(first, 0);
    return some;
  }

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
  bool keeps_inputs = false;  // They are never rounded to less than the model's type, even if the weights are.
  float gate_limit =
      0;  // Unless it is 0, a gated weight gives activation(min(gate, limit)) * (clamp(up, limit) + offset).
  float up_offset = 1;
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
  const float* axes = nullptr;  // Of M-RoPE, by pair. Without them, all follow the first.

  SHARDWISE_SHARED float angle(const BatchRow& row, int pair, int pairs) const {
    const int position = row.position_id + row.rotary_offsets[axes != nullptr ? static_cast<int>(axes[pair]) : 0];
    return static_cast<float>(position) * frequency(pair, pairs, row.rotary_length);
  }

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
  Rows all() const { return first.rows(0, count * first.count); }

  /// The same memory, for an all-reduce of fewer columns.
  Partials narrowed(int width) const { return {dense_rows(first.data, first.dtype, first.count, width), count}; }
};

/// Both products of an MLP, or of some experts. The second's inputs are zeros, but for the first's results from column
/// `lead` on.
struct MlpProducts {
  Rows in;
  Linear up;
  Linear down;
  int lead = 0;
  Rows out;
};

/// What a layer's experts have computed, for `combine_experts`. A layer has a shared expert or biases, and not both.
struct ExpertResults {
  Partials routed;               // By slot.
  Partials shared{.count = 0};   // By token.
  Vector biases = nullptr;       // [experts, width]. Only one rank has them, so that they count once.
  DType dtype = DType::Float32;  // Theirs.
};

/// values *= scale * factors, or the sigmoid of the factors.
struct Gating {
  bool sigmoid = false;
  float scale = 1;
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

/// residual = (residual + branch_scale * sum_norm(biases + scale * the ranks' partial sums)) * residual_scale; then
/// normed = norm(residual).
struct ResidualUpdate {
  Rows residual;  // float32
  Rows normed;
  Norm norm;
  Vector biases[2] = {nullptr, nullptr};  // Added after the sum, or they would count once for every rank.
  bool starts_residual = false;           // The old residual counts as zero.
  Norm sum_norm;
  int terms = 1;  // Neighbouring rows of the partial sums that a token has. Each is summed, scaled and added in turn.
  const float* scales = nullptr;  // One for each row of the partial sums. Several terms need them, and no sum_norm.
  float branch_scale = 1;
  const float* residual_scale = nullptr;  // One value.
  bool feeds_linear = false;  // The very next operation is Backend::linear of `normed`, which may take the norm over.
};

/// RMS norms of each query and key, before they are rotated.
struct HeadNorms {
  Vector query = nullptr;  // Null if there are none.
  Vector key = nullptr;
  float epsilon = 0;
  float offset = 0;  // Added to the weights.
};

/// A rank's heads, and where one layer keeps them in a page.
struct Attention {
  Range heads;
  Range kv_heads;
  int group = 1;  // Query heads for each key/value head.
  int head_stride = 0;
  DType cache_type = DType::Float32;  // The model's, even if the cache holds codes.
  CacheFormat cache_format = CacheFormat::Dense;
  int cache_group = 0;
  int cache_groups = 1;
  size_t layer_offset = 0;  // Bytes from the start of a page.

  float scale = 1;
  float cap = 0;
  bool causal = true;              // If not, a row sees up to the last of its sequence in the step.
  bool sees_whole_images = false;  // A row of an image sees the later rows of that image too.
  int window = 0;
  bool chunked = false;          // The window starts at a multiple of its size.
  const float* sinks = nullptr;  // By the rank's head.
  bool appends = true;           // If not, the step's keys and values are in the cache already, and `qkv` has none.
  int latent = 0;                // Unless it is 0, a value is so many of its key's last dimensions, and is not stored.
  bool bfloat16_alibi = false;
  const float* alibi_slopes = nullptr;  // By the whole model's head index.
  int rotary_pairs = 0;
  RotaryLayout rotary_layout = RotaryLayout::Halves;
  const float* rotary = nullptr;  // [rows, pairs, (cos, sin)]
  HeadNorms norms;                // Only from Backend::fused_norms.

  /// Where the page of a position stands in the step's list. `page_table` is that of the sequence's rows.
  SHARDWISE_SHARED int page_of(int page_table, int position) const {
    return (page_table + position / kPageTokens) * cache_groups + cache_group;
  }

  /// A layer's part of a page is [kv head][keys, values][kPageTokens * head_stride], or one slab of latents. In fp8 a
  /// head's slabs are followed by their scales, [keys, values][kPageTokens].
  SHARDWISE_SHARED bool has_codes() const { return cache_format == CacheFormat::Fp8; }
  SHARDWISE_SHARED int slabs() const { return latent > 0 ? 1 : 2; }
  SHARDWISE_SHARED size_t slab_bytes() const {
    return (has_codes() ? 1 : size_of(cache_type)) * kPageTokens * head_stride;
  }
  SHARDWISE_SHARED size_t head_bytes() const { return slabs() * (slab_bytes() + (has_codes() ? kPageTokens : 0)); }
  SHARDWISE_SHARED size_t layer_bytes() const { return head_bytes() * kv_heads.size(); }
  SHARDWISE_SHARED int value_width() const { return latent > 0 ? latent : head_stride; }
  SHARDWISE_SHARED std::byte* keys(std::byte* page, int kv_head) const {
    return page + layer_offset + head_bytes() * kv_head;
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

  /// The keys after its own that a row of a causal layer sees.
  SHARDWISE_SHARED int keys_ahead(const BatchRow& row) const { return sees_whole_images ? row.rest_of_image : 0; }

  /// The most keys that a row sees of so many.
  SHARDWISE_SHARED int visible(int context) const { return window > 0 ? min_of(window, context) : context; }

  SHARDWISE_SHARED int first_visible(int position) const {
    if (window == 0) return 0;
    return chunked ? position - position % window : max_of(0, position - window + 1);
  }
};

}  // namespace shardwise
