#pragma once

// The norm of a lone row, inside the product that reads it. Each block works it out for itself, which takes less time
// than a kernel in between would.

#include "cuda/gemm/gemm.cuh"

namespace shardwise::cuda {

/// A warp's leaf of the row, of which a lane has eight neighbouring columns.
template <class T>
class NormedLeaf {
 public:
  static_assert(kMaxNormedRow <= kLeaves * kWarp * 8);

  /// It may be made before the wait.
  __device__ __forceinline__ NormedLeaf(const Norm& norm, Range leaf)
      : norm_(norm),
        column_(leaf.begin + 8 * lane_index()),
        is_present_(column_ < leaf.end),
        weights_(load_cached(reinterpret_cast<const T*>(norm.weight) + column_, is_present_)),
        biases_(load_cached(reinterpret_cast<const T*>(norm.bias) + column_, is_present_ && norm.bias != nullptr)) {}

  /// For a whole block of kLeaves warps. Unless `copy` is null, the row goes there too.
  __device__ __forceinline__ uint4 take(const float* residual, T* copy) const {
    Float4 x[] = {bits_as<Float4>(load_cached(residual + column_, is_present_)),
                  bits_as<Float4>(load_cached(residual + column_ + 4, is_present_))};
    const float scale = centre(x);
    const auto weights = bits_as<Pack<T, 8>>(weights_);
    const auto biases = bits_as<Pack<T, 8>>(biases_);
    Pack<T, 8> normed;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      normed.at[i] = T(fmaf(x[i / 4].at[i % 4] * scale, static_cast<float>(weights.at[i]) + norm_.offset,
                            static_cast<float>(biases.at[i])));
    }
    if (copy != nullptr && is_present_) *reinterpret_cast<uint4*>(copy + column_) = bits_as<uint4>(normed);
    return bits_as<uint4>(normed);
  }

 private:
  /// Each of the two sums has room of its own, so one barrier is enough.
  static __device__ __forceinline__ float block_sum(Float4 terms, int which) {
    __shared__ Pack<float, kLeaves> by_warp[2];
    const float sum = reduce_lanes((terms.at[0] + terms.at[1]) + (terms.at[2] + terms.at[3]), Sum{});
    if (lane_index() == 0) by_warp[which].at[warp_index()] = sum;
    __syncthreads();
    const Pack<float, kLeaves> all = by_warp[which];
    return tree_sum(all.at);
  }

  /// Takes a layer norm's mean off, and returns the factor that norms the rest.
  __device__ __forceinline__ float centre(Float4 (&x)[2]) const {
    const float share = __fdividef(1, static_cast<float>(norm_.width));
    if (norm_.kind == NormKind::Layer) {
      const float mean = block_sum(x[0] + x[1], 0) * share;
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i / 4].at[i % 4] -= is_present_ && column_ + i < norm_.width ? mean : 0;
    }
    return rsqrtf(fmaf(block_sum(x[0] * x[0] + x[1] * x[1], 1), share, norm_.epsilon));
  }

  const Norm& norm_;
  int column_;
  bool is_present_;
  uint4 weights_;
  uint4 biases_;
};

}  // namespace shardwise::cuda
