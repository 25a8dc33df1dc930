#pragma once

#include "cuda/kernels/activation.cuh"
#include "cuda/recurrent/launchers.hpp"

namespace shardwise::cuda {

/// One channel of a convolution, on its way through the tokens.
struct ConvChannel {
  static_assert(kTaps == 4);

  Float4 weights{};
  float bias = 0;
  float earlier[kTaps - 1] = {};  // Inputs, the oldest first.

  __device__ void learn(const Convolution& convolution, int column) {
    weights = load_float4(convolution.weights + kTaps * column);
    if (convolution.bias != nullptr) bias = convolution.bias[column];
  }

  /// Takes the inputs before `position` from its place in a ring of `rows`, each of `stride` channels.
  template <class T>
  __device__ void recall(const T* ring, int rows, int stride, int position) {
    const int place = position % rows;
#pragma unroll
    for (int back = 1; back < kTaps; ++back) {  // Without branches, so that the loads overlap.
      const auto input = static_cast<float>(ring[(place - back + (place < back ? rows : 0)) * stride]);
      earlier[kTaps - 1 - back] = back <= position ? input : 0;
    }
  }

  __device__ float operator()(float input) {
    float sum = bias;
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) {
      sum = fmaf(earlier[i], weights.at[i], sum);
      earlier[i] = i + 1 < kTaps - 1 ? earlier[min(i + 1, kTaps - 2)] : input;
    }
    return fmaf(input, weights.at[kTaps - 1], sum);
  }
};

}  // namespace shardwise::cuda
