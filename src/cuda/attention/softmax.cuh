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

  /// Where keys may start if the warp's queries are to see them all.
  static __device__ Range whole_starts(const Attention& layer, const QueryTile& tile) {
    const int position = tile.reach(layer, 16 * warp_index());
    return {layer.first_visible(position + 15), min(tile.first.key_limit, position + 1) - kKeys + 1};
  }

  /// Those of them whose products need nothing but a scale. `weigh` is faster if it is told.
  static __device__ Range plain_starts(const Attention& layer, const Scorer& scorer, const QueryTile& tile) {
    return scorer.adjusts() || !scorer.is_plain() ? Range{} : whole_starts(layer, tile);
  }

  /// Turns the products for the keys from `start` on into weights, and returns by how much each side's older weights
  /// shrink. The queries are the warp's of `tile`. kAsDecoded rounds as decode_attention does.
  template <bool kAsDecoded = false>
  __device__ float2 weigh(const Attention& layer, const Scorer& scorer, const QueryTile& tile, int start,
                          Range plain = {}) {
    if (__builtin_expect(!plain.contains(start), 0)) adjust(layer, scorer, tile, start);
    if (kAsDecoded && scorer.is_plain()) {
#pragma unroll
      for (int i = 0; i < 4 * kKeyTiles; ++i) scores[i / 4][i % 4] = __fmul_rn(scores[i / 4][i % 4], scorer.scale());
    }
    const float scale = scorer.is_plain() && !kAsDecoded ? scorer.scale() : 1;  // That the scores still lack.
    return {weigh_side(0, scale), weigh_side(1, scale)};
  }

  /// With what `weigh` has returned, before its weights' values are added.
  __device__ void shrink(float2 factors) {
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) output[i / 4][i % 4] *= i / 2 % 2 == 0 ? factors.x : factors.y;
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
    const int width = row < out.count ? out.width : 0;
    uint32_t* to = settled(reinterpret_cast<uint32_t*>(out.row<T>(row)) + lane_index() % 4);
#pragma unroll
    for (int d = 0; d < kSize; d += 8) {
      const uint32_t pair = pack_pair<T>(value(d / 8, 2 * side), value(d / 8, 2 * side + 1));
      if (d < width) to[d / 2] = pair;
    }
  }

 private:
  /// What most tiles of most models do without. With ALiBi it scales the scores too.
  __device__ __forceinline__ void adjust(const Attention& layer, const Scorer& scorer, const QueryTile& tile,
                                         int start) {
    const int position = tile.reach(layer, 16 * warp_index());
    const auto key = [&](int i) { return start + i / 4 * 8 + lane_index() % 4 * 2 + i % 2; };
    const auto own_position = [&](int side) { return position + (layer.causal ? lane_index() / 4 + 8 * side : 0); };
    scorer.adjust<4 * kKeyTiles>([&](int i) -> float& { return scores[i / 4][i % 4]; }, key);
    if (!whole_starts(layer, tile).contains(start)) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int row = lane_index() / 4 + 8 * side;
        const int begin = own_position(side) - min(scorer.reach(position + row) - 1, own_position(side));
        const int end = min(own_position(side) + tile.ahead(layer, 16 * warp_index() + row) + 1, tile.first.key_limit);
        hide_keys(side, begin - key(0), max(end - begin, 0));
      }
    }
    if (!scorer.is_plain()) {
      const float distances[] = {static_cast<float>(own_position(0) - key(0)),
                                 static_cast<float>(own_position(1) - key(0))};
#pragma unroll
      for (int i = 0; i < 4 * kKeyTiles; ++i) {
        const int later = i / 4 * 8 + i % 2;
        scores[i / 4][i % 4] = scorer.visible(scores[i / 4][i % 4], distances[i / 2 % 2] - static_cast<float>(later));
      }
    }
  }

  /// All but `count` from `first` on, counted from the lane's own first key.
  __device__ __forceinline__ void hide_keys(int side, int first, unsigned count) {
#pragma unroll
    for (int i = 0; i < 2 * kKeyTiles; ++i) {
      float& score = scores[i / 2][2 * side + i % 2];
      score = static_cast<unsigned>(i / 2 * 8 + i % 2 - first) < count ? score : -INFINITY;
    }
  }

  __device__ __forceinline__ float weigh_side(int side, float scale) {
    float tops[] = {scores[0][2 * side], scores[0][2 * side + 1]};  // Two chains, since each step waits for the last.
#pragma unroll
    for (int i = 2; i < 2 * kKeyTiles; ++i) tops[i % 2] = fmaxf(tops[i % 2], scores[i / 2][2 * side + i % 2]);
    float top = fmaxf(tops[0], tops[1]);
    top = fmaxf(largest[side], reduce_lanes<1, 2>(top, Max{}) * scale);
    const float factor = fast_exp2(largest[side] - top);
    largest[side] = top;
    total[side] *= factor;
#pragma unroll
    for (int i = 0; i < 2 * kKeyTiles; ++i) {
      float& score = scores[i / 2][2 * side + i % 2];
      score = fast_exp2(fmaf(score, scale, -top));
      total[side] += score;
    }
    return factor;
  }
};

}  // namespace shardwise::cuda
