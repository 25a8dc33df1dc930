#pragma once

#include "cuda/attention/attention.cuh"
#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {

/// A warp's 16 queries on their way through the keys, kKeys at a time, with a running softmax. Scores and outputs are
/// tiles of mma(): a lane holds parts of rows g and g + 8, called sides 0 and 1.
template <class T, int kSize, int kKeys>
struct RunningSoftmax {
  static constexpr int kKeyTiles = kKeys / 8;

  float scores[kKeyTiles][4];
  float output[kSize / 8][4] = {};
  float largest[2] = {kNoScore, kNoScore};
  float total[2] = {};  // Of this lane's keys.

  /// Turns the products for the keys from `start` on into weights, and returns by how much each side's older weights
  /// shrink. The queries are the warp's of `tile`. kAsDecoded rounds as decode_attention does.
  template <bool kAsDecoded = false>
  __device__ float2 weigh(const Attention& layer, const Scorer& scorer, const QueryTile& tile, int start) {
    const int position = tile.reach(layer, 16 * warp_index());
    const int key_limit = tile.first.key_limit;
    const auto key = [&](int i) { return start + i / 4 * 8 + lane_index() % 4 * 2 + i % 2; };
    scorer.adjust<4 * kKeyTiles>([&](int i) -> float& { return scores[i / 4][i % 4]; }, key);
    const bool is_cut = start + kKeys > key_limit;
    if (is_cut) {
#pragma unroll
      for (int i = 0; i < 4 * kKeyTiles; ++i)
        scores[i / 4][i % 4] = key(i) < key_limit ? scores[i / 4][i % 4] : -INFINITY;
    }
    // A page that padding cuts must round as the last page of the same tokens without padding does.
    const bool at_edge = is_cut || start + kKeys - 1 > position || start < layer.first_visible(position + 15);
    float scale = 1;  // That the scores still lack.
    if (at_edge || !scorer.is_plain()) {
      const int down = layer.causal ? 1 : 0;
      const int distance = position - start + down * (lane_index() / 4) - lane_index() % 4 * 2;
      const int reach[] = {scorer.reach(position + lane_index() / 4), scorer.reach(position + lane_index() / 4 + 8)};
      const int row = 16 * warp_index() + lane_index() / 4;
      const int ahead[] = {tile.ahead(layer, row), tile.ahead(layer, row + 8)};
#pragma unroll
      for (int i = 0; i < 4 * kKeyTiles; ++i) {
        scores[i / 4][i % 4] =
            scorer.masked(scores[i / 4][i % 4], distance + down * (i / 2 % 2 * 8) - i / 4 * 8 - i % 2, reach[i / 2 % 2],
                          ahead[i / 2 % 2]);
      }
    } else if constexpr (kAsDecoded) {
#pragma unroll
      for (int i = 0; i < 4 * kKeyTiles; ++i) scores[i / 4][i % 4] = __fmul_rn(scores[i / 4][i % 4], scorer.scale());
    } else {
      scale = scorer.scale();
    }
    return {weigh_side(0, scale), weigh_side(1, scale)};
  }

  /// The weights of 16 keys, as the left side of a product.
  __device__ uint4 weights(int key) const { return packed<T>(scores + key / 8); }

  /// `out` is the warp's rows of its head.
  __device__ void write(const Scorer& scorer, Rows out) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float scale = 1 / scorer.with_sink(reduce_lanes<1, 2>(total[side], Sum{}), largest[side]);
      write_side(out, side, [&](int tile, int i) { return output[tile][i] * scale; });
    }
  }

  template <class Value>
  static __device__ void write_side(Rows out, int side, Value value) {
    const int row = 8 * side + lane_index() / 4;
#pragma unroll
    for (int d = 0; d < kSize; d += 8) {
      if (row >= out.count || d >= out.width) break;
      reinterpret_cast<uint32_t*>(out.row<T>(row) + d)[lane_index() % 4] =
          pack_pair<T>(value(d / 8, 2 * side), value(d / 8, 2 * side + 1));
    }
  }

 private:
  __device__ __forceinline__ float weigh_side(int side, float scale) {
    float top = -INFINITY;
#pragma unroll
    for (int i = 0; i < 2 * kKeyTiles; ++i) top = fmaxf(top, scores[i / 2][2 * side + i % 2]);
    top = fmaxf(largest[side], reduce_lanes<1, 2>(top, Max{}) * scale);
    const float shrink = fast_exp2(largest[side] - top);
    largest[side] = top;
    total[side] *= shrink;
#pragma unroll
    for (int i = 0; i < kSize / 4; ++i) output[i / 2][2 * side + i % 2] *= shrink;
#pragma unroll
    for (int i = 0; i < 2 * kKeyTiles; ++i) {
      float& score = scores[i / 2][2 * side + i % 2];
      score = fast_exp2(fmaf(score, scale, -top));
      total[side] += score;
    }
    return shrink;
  }
};

}  // namespace shardwise::cuda
