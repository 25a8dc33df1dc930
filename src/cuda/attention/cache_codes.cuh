#pragma once

// The fp8 KV cache: making a head's codes, and widening them for the products. Widening is exact.

#include "cuda/attention/attention.cuh"
#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {

/// A code's bits, moved into a float or a bfloat16, stand for 2^-120 of its value.
inline constexpr int kFloatCodeShift = 120;

__device__ __forceinline__ float widen_code(CacheCode code, CacheScale scale) {
  const uint32_t extended = static_cast<int8_t>(code.bits);  // NOLINT(bugprone-signed-char-misuse): the sign is wanted.
  return __fmul_rn(__uint_as_float(extended << 20 & 0x87f00000), scale.shifted(kFloatCodeShift));
}

/// A warp encodes a head, and calls `store` with each fourth dimension, the four codes from there on, and the scale.
template <class T, class Store>
__device__ __forceinline__ CacheScale encode_head(const T* head, int size, Store store) {
  uint32_t largest = 0;
  for (int d = 4 * lane_index(); d < size; d += 4 * kWarp) {
    for (const float value : load_float4(head + d).at) largest = max(largest, CacheScale::magnitude(value));
  }
  const CacheScale scale =
      CacheScale::covering(reduce_lanes(largest, [](uint32_t a, uint32_t b) { return max(a, b); }));
  for (int d = 4 * lane_index(); d < size; d += 4 * kWarp) {
    const Float4 values = load_float4(head + d);
    uint32_t codes = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) codes |= uint32_t{scale.encode(values.at[i])} << 8 * i;
    store(d, codes, scale);
  }
  return scale;
}

/// The same, into a page. The head is left with the values that its codes stand for.
template <class T>
__device__ __forceinline__ void store_head(T* head, int size, CacheCode* to, CacheScale* scale) {
  const CacheScale chosen = encode_head(head, size, [&](int d, uint32_t codes, CacheScale own) {
    *reinterpret_cast<uint32_t*>(to + d) = codes;
    Float4 rounded;
#pragma unroll
    for (int i = 0; i < 4; ++i) rounded.at[i] = widen_code({static_cast<uint8_t>(codes >> 8 * i)}, own);
    store_float4(head + d, rounded);
  });
  if (lane_index() == 0) *scale = chosen;
}

/// A scale's bits, or those of 1 if not `present`. The load stays where it is written, and leaves nothing in the
/// first-level cache, since a neighbouring scale may not have been stored yet.
__device__ __forceinline__ uint32_t load_scale(const CacheScale* from, bool present) {
  uint32_t bits = CacheScale::kOne;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.cg.u8 %0, [%1];}"
               : "+r"(bits)
               : "l"(from), "r"(static_cast<int>(present))
               : "memory");
  return bits;
}

/// Turns pairs of codes into pairs of a 16-bit type.
template <class T>
struct Widener {
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
#if __CUDA_ARCH__ >= 890
  static constexpr bool kConverts = kIsHalf;
#else
  static constexpr bool kConverts = false;
#endif

  /// What `pair` takes for a scale, in both halves.
  static __device__ uint32_t factors(uint32_t scale) {
    const float factor = CacheScale{static_cast<uint8_t>(scale)}.shifted(kConverts ? 0 : kIsHalf ? 8 : kFloatCodeShift);
    return pack_pair<T>(factor, factor);
  }

  /// Bytes kLow and kHigh of `codes`: 0 and 1, 2 and 3, 0 and 2, or 1 and 3.
  template <int kLow, int kHigh>
  static __device__ uint32_t pair(uint32_t codes, uint32_t factors) {
    uint32_t bits = 0;
    if constexpr (kConverts) {
      const uint32_t paired = kHigh == kLow + 1 ? codes : __byte_perm(codes, 0, 0x3120);
      uint16_t halves[2];
      asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(paired));
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(halves[kLow == 0 ? 0 : 1]));
    } else {
      constexpr int kExtending = 0x8080 + 0x1100 * kHigh + 0x11 * kLow;  // Each byte, and then copies of its sign.
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(bits) : "r"(codes), "n"(kExtending));
      bits = kIsHalf ? bits << 7 & 0xbf80bf80 : bits << 4 & 0x87f087f0;
    }
    using Pair = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;
    return bits_as<uint32_t>(__hmul2(bits_as<Pair>(bits), bits_as<Pair>(factors)));
  }

  static __device__ uint4 eight(uint2 codes, uint32_t factors) {
    return {pair<0, 1>(codes.x, factors), pair<2, 3>(codes.x, factors), pair<0, 1>(codes.y, factors),
            pair<2, 3>(codes.y, factors)};
  }

  /// For 16 bytes of shared memory that start with eight codes.
  static __device__ void in_place(void* piece, uint32_t factors) {
    *static_cast<uint4*>(piece) = eight(*static_cast<const uint2*>(piece), factors);
  }
};

/// As copy_async, for eight codes, which go to the start of the 16 bytes that they will fill.
__device__ __forceinline__ void copy_codes_async(void* to, const CacheCode* from, bool present) {
  SHARDWISE_SM80("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(present ? 8 : 0) : "memory");
}

/// Brings a page's keys or values into a 16-bit tile, by 128 threads. Each widens what it has copied itself, so no
/// barrier lies between the two. `place(row, d)` is the tile's piece that starts there.
template <class T, int kSize>
class PageWidener {
 public:
  /// Starts copying `rows` x `width` codes. The rest becomes zero.
  template <class Place>
  __device__ void fetch(const CacheCode* from, const CacheScale* scales, int stride, int rows, int width, Place place) {
    const int scaled = first_row() + thread_index() % kTurns * kAtOnce;
    scale_ = load_scale(scales + scaled, scaled < rows);
    from += first_row() * stride + lead();
#pragma unroll 1
    for (int row = first_row(); row < kPageTokens; row += kAtOnce, from += kAtOnce * stride) {
#pragma unroll
      for (int d = 0; d < kSize; d += 64)
        copy_codes_async(place(row, d + lead()), from + d, row < rows && d + lead() < width);
    }
  }

  /// Once the copies have arrived.
  template <class Place>
  __device__ void finish(Place place) const {
    constexpr int kPieces = kSize / 64;
    const uint32_t own = Widener<T>::factors(scale_);
#pragma unroll(kPieces > 2 ? 1 : 2)
    for (int turn = 0; turn < kTurns; ++turn) {
      const int row = first_row() + turn * kAtOnce;
      const uint32_t factors = __shfl_sync(kAllLanes, own, turn, kTurns);
      uint2 codes[kPieces];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) codes[i] = *reinterpret_cast<const uint2*>(place(row, 64 * i + lead()));
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        *reinterpret_cast<uint4*>(place(row, 64 * i + lead())) = Widener<T>::eight(codes[i], factors);
    }
  }

 private:
  static constexpr int kAtOnce = 16;  // Rows, of eight threads each.
  static constexpr int kTurns = kPageTokens / kAtOnce;

  static __device__ int first_row() { return thread_index() / 8 % kAtOnce; }
  static __device__ int lead() { return thread_index() % 8 * 8; }

  uint32_t scale_ = 0;  // Four neighbouring lanes have those of their four rows.
};

}  // namespace shardwise::cuda
