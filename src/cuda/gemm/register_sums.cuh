#pragma once

// What follows the sums of a warp that stores them straight from its registers. That takes no shared memory and no
// barrier, but code for each sum, so it is only for plain layers and SwiGLU.

#include "cuda/gemm/tile_sums.cuh"

namespace shardwise::cuda {

inline bool can_finish_in_registers(const Linear& layer, Rows out) {
  if (!layer.gated) return layer.activation == Activation::None;
  return layer.activation == Activation::Silu && layer.gate_limit == 0 && out.dtype != DType::Float32;
}

/// For a warp's 16 outputs of a tile. It loads the biases and the tokens' scales when it is made.
template <class T, int kTokens>
class RegisterFinisher {
 public:
  __device__ __forceinline__ RegisterFinisher(const Linear& layer, Corner corner, const float* token_scales)
      : tokens_(corner.tokens), output_(corner.output + kTileBlocks * warp_index()) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int own = min(tokens_.weights + output_ + 8 * row + lane_index() / 4, layer.weight.outputs - 1);
      biases_[row] = layer.bias != nullptr ? reinterpret_cast<const T*>(layer.bias)[own] : T(0.0F);
    }
#pragma unroll
    for (int i = 0; i < kTokens / kWarp; ++i)
      scales_[i] = token_scales[tokens_.first + min(i * kWarp + lane_index(), tokens_.count - 1)];
  }

  __device__ __forceinline__ void finish(const Linear& layer, const float (&sums)[kTokens / 8][4], Rows out) const {
    if (layer.gated) return store<T, true>(sums, out);
    out.dtype == DType::Float32 ? store<float, false>(sums, out) : store<T, false>(sums, out);
  }

 private:
  template <class Out, bool kGated>
  __device__ __forceinline__ void store(const float (&sums)[kTokens / 8][4], Rows out) const {
    // A lane has two tokens of an output. Sixteen bits are transposed, so that it has two outputs of a token.
    constexpr bool kIsFloat = std::is_same_v<Out, float>;
    const int two = lane_index() % 4 * 2;
    const int token = kIsFloat ? two : lane_index() / 4;
    const int column = (kGated ? output_ / 2 : output_) + (kIsFloat ? lane_index() / 4 : two);
    const int left[] = {column < out.width ? tokens_.count - token : 0,
                        column + 8 < out.width ? tokens_.count - token : 0};
    Out* to = settled(out.row<Out>(tokens_.first + token) + column);
#pragma unroll
    for (int first = 0; first < kTokens; first += 8, to += 8 * out.stride) {
      float values[2][2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float scale = __shfl_sync(kAllLanes, scales_[first / kWarp], first % kWarp + two + i);
#pragma unroll
        for (int row = 0; row < 2; ++row)
          values[row][i] = fmaf(sums[first / 8][2 * row + i], scale, static_cast<float>(biases_[row]));
        if (kGated) values[0][i] = activate(Activation::Silu, values[0][i]) * values[1][i];
      }
#pragma unroll
      for (int row = 0; row < (kGated ? 1 : 2); ++row)
        store_two(to + 8 * row, out.stride, values[row], first, left[row]);
    }
  }

  /// For a whole warp. This lane stores the tokens from `first` on that lie before `end`.
  template <class Out>
  static __device__ __forceinline__ void store_two(Out* to, ptrdiff_t stride, const float (&values)[2], int first,
                                                   int end) {
    if constexpr (std::is_same_v<Out, float>) {
      if (first < end) to[0] = values[0];
      if (first + 1 < end) to[stride] = values[1];
    } else {
      const uint32_t pair = transposed(pack_pair<T>(values[0], values[1]));
      if (first < end) *reinterpret_cast<uint32_t*>(to) = pair;
    }
  }

  TokenTile tokens_;
  int output_;
  T biases_[2];
  float scales_[kTokens / kWarp];
};

}  // namespace shardwise::cuda
