#pragma once

// How a product's inputs become fp8.

#include <cuda_fp8.h>

#include "cuda/gemm/launchers.hpp"
#include "cuda/kernels/common.cuh"

namespace shardwise::cuda {

/// The power of two that brings a size into (224, 448]. NaN if that is not finite.
__device__ inline float fp8_scale(float largest) {
  constexpr uint32_t kToNextPower = 0x1fffff;  // Carries into the exponent from above 1.75 on.
  const int exponent = static_cast<int>((__float_as_uint(largest) + kToNextPower) >> 23) - 8;
  return isfinite(largest) ? __uint_as_float(max(exponent, 1) << 23) : NAN;
}

/// Four inputs, in the order of a word of codes.
template <class T>
__device__ uint32_t fp8_word(const T* values, float inverse) {
  const auto two = [&](int first) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2(
        {static_cast<float>(values[first]) * inverse, static_cast<float>(values[first + 2]) * inverse}, __NV_SATFINITE,
        __NV_E4M3);
  };
  return two(0) | two(1) << 16;
}

/// The larger sizes of each half of `sizes` and of some pairs of 16-bit values. As bits, NaN is larger than any number.
template <int kPairs>
__device__ __forceinline__ uint32_t larger_sizes(uint32_t sizes, const Pack<uint32_t, kPairs>& pairs) {
#pragma unroll
  for (const uint32_t pair : pairs.at) sizes = __vmaxu2(sizes, pair & 0x7fff7fff);
  return sizes;
}

/// For a block that has a row, given each thread's sizes. It stores the row's scale, and returns the inverse.
template <class T>
__device__ __forceinline__ float settle_scale(uint32_t sizes, const Fp8Inputs& out) {
  const uint32_t largest =
      reduce_block(max(sizes >> 16, sizes & 0xffff), [](uint32_t a, uint32_t b) { return max(a, b); }, 0U);
  const float scale = fp8_scale(static_cast<float>(bits_as<T>(static_cast<uint16_t>(largest))));
  if (thread_index() == 0) out.scales[blockIdx.x] = scale;
  return 1 / scale;
}

/// Where the word of four inputs goes in its row.
__device__ __forceinline__ int place_of_quad(int quad) { return quad / 8 * 8 + quad % 2 * 4 + quad / 2 % 4; }

}  // namespace shardwise::cuda
