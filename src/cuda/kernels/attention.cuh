#pragma once

// What the attention kernels share. In a page, a head's keys and its values are each [token][head size].

#include <cfloat>

#include "cuda/kernels/common.cuh"

namespace shardwise::cuda {

inline constexpr float kLog2E = 1.44269504F;

/// Stands for the largest score before any key is seen. It is finite, so that masked scores weigh zero.
inline constexpr float kNoScore = -FLT_MAX;

/// Dimension `d` of a query or key head of a batch row, after the rotary embedding.
template <class T>
__device__ __forceinline__ T rotated(const Attention& layer, int row, const T* head, int d) {
  const int pairs = layer.rotary_pairs;
  if (d >= 2 * pairs) return head[d];
  const bool halves = layer.rotary_layout == RotaryLayout::Halves;
  const bool second = halves ? d >= pairs : d % 2 == 1;
  const int gap = halves ? pairs : 1;
  const int pair = halves ? d - (second ? pairs : 0) : d / 2;
  const float2 angle = reinterpret_cast<const float2*>(layer.rotary)[row * pairs + pair];
  const auto partner = static_cast<float>(head[second ? d - gap : d + gap]);
  return T(fmaf(static_cast<float>(head[d]), angle.x, (second ? partner : -partner) * angle.y));
}

/// One key/value head of one sequence in the cache.
template <class T>
class CachedHead {
 public:
  __device__ CachedHead(const AttentionArguments& arguments, const BatchRow& row, int kv_head)
      : pages_(arguments.step.pages + row.page_table),
        offset_(arguments.layer.layer_offset + 2 * arguments.layer.slab_bytes() * kv_head),
        stride_(arguments.layer.head_stride) {}

  /// The keys from `position` to the end of its page.
  __device__ T* keys(int position) const {
    return reinterpret_cast<T*>(pages_[position / kPageTokens] + offset_) + position % kPageTokens * stride_;
  }
  __device__ T* values(int position) const { return keys(position) + kPageTokens * stride_; }

 private:
  std::byte* const* pages_;
  size_t offset_;
  int stride_;
};

/// Turns query . key into a score in units of log 2, for one query head.
class Scorer {
 public:
  __device__ Scorer(const Attention& layer, int head)
      : scale_(layer.scale * kLog2E),
        slope_(layer.alibi_slopes != nullptr ? layer.alibi_slopes[layer.heads.begin + head] * kLog2E : 0),
        window_(layer.window > 0 ? layer.window : INT32_MAX) {}

  /// `distance` is the query's position minus the key's.
  __device__ float visible(float product, int distance) const {
    return fmaf(product, scale_, -slope_ * static_cast<float>(distance));
  }
  __device__ float masked(float product, int distance) const {
    return distance >= 0 && distance < window_ ? visible(product, distance) : -INFINITY;
  }
  __device__ bool is_plain() const { return slope_ == 0; }
  __device__ float scale() const { return scale_; }

 private:
  float scale_;
  float slope_;
  int window_;
};

/// The rows that a block of a prefill kernel takes: grid x is the head, y the sequence, z the tile.
/// Tiles count from the end, because later rows see more keys and long blocks should start first.
struct QueryTile {
  Range rows;  // Empty if the sequence is too short to have this tile.
  BatchRow first;

  __device__ QueryTile(const Step& step, int tile_rows) {
    const Range sequence = step.sequences[step.single_count + blockIdx.y];
    const int begin = min(sequence.end, sequence.begin + static_cast<int>(gridDim.z - 1 - blockIdx.z) * tile_rows);
    rows = {begin, min(sequence.end, begin + tile_rows)};
    if (rows.size() > 0) first = step.rows[begin];
  }

  static dim3 grid(const AttentionArguments& arguments, int tile_rows) {
    const Step& step = arguments.step;
    return dim3(arguments.layer.heads.size(), step.sequence_count - step.single_count,
                ceil_div(step.longest_run, tile_rows));
  }
};

}  // namespace shardwise::cuda
