#pragma once

// Turns quantised codes into weights.

#include "cuda/gemm/tiles.hpp"
#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {

template <int kBits>
inline constexpr BlockFormat kFormatOf = kBits == 8 ? kInt8Blocks : kInt4Blocks;

/// Calls `visit` with the bits of a quantised matrix, as a constant.
template <class Visitor>
void with_bits(const Matrix& matrix, Visitor visit) {
  switch (matrix.format) {
    case WeightFormat::Dense:
      fail(ErrorKind::State, "dense weights were taken for blocks");
    case WeightFormat::Int8:
      return visit(std::integral_constant<int, 8>{});
    case WeightFormat::Int4:
      return visit(std::integral_constant<int, 4>{});
  }
}

/// The scales of rows g and g + 8, as they are stored.
struct ScalePair {
  uint32_t bits;

  __device__ float operator[](int half) const { return __uint_as_float(half == 0 ? bits << 16 : bits & 0xffff0000); }

  /// One of them twice, in a 16-bit type, as expand_pair takes it. A scale can be too small for float16 although its
  /// weights are not. So for float16 it is multiplied by the largest code, and the codes are divided by that.
  template <class T, int kBits>
  __device__ auto doubled(int half) const {
    if constexpr (std::is_same_v<T, __half>) {
      constexpr uint32_t kLargestCode = (127 + kBits - 1) << 7;  // In bfloat16.
      const ScalePair peaks{
          bits_as<uint32_t>(__hmul2(bits_as<__nv_bfloat162>(bits), bits_as<__nv_bfloat162>(kLargestCode * 0x10001)))};
      const __half2 both = __floats2half2_rn(peaks[0], peaks[1]);
      return half == 0 ? __low2half2(both) : __high2half2(both);
    } else {
      const auto both = bits_as<__nv_bfloat162>(bits);
      return half == 0 ? __low2bfloat162(both) : __high2bfloat162(both);
    }
  }
};

/// (bits & mask) ^ flipped in both halves, in one instruction.
template <class Two, uint32_t kMask, uint32_t kFlipped>
__device__ __forceinline__ Two masked(uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "n"(kMask * 0x10001), "n"(kFlipped * 0x10001));
  return bits_as<Two>(bits);
}

/// The weights whose codes are the lowest bits of each half of `codes`, rounded once to the scale's type. A code goes
/// into the mantissa of a power of two, which a subtraction takes away again.
template <int kBits, class Two>
__device__ __forceinline__ uint32_t expand_pair(uint32_t codes, const Two& scale) {
  // In bfloat16 128, whose last bit counts 1. In float16 1024 over the largest code.
  constexpr uint32_t kPower = std::is_same_v<Two, __half2> ? 0x6400 - ((kBits - 1) << 10) : 0x4300;
  constexpr uint32_t kSign = 1 << (kBits - 1);
  Two whole;
  if constexpr (kBits == 8 && !std::is_same_v<Two, __half2>) {  // The sign does not fit, and doubles the power.
    whole = __hsub2(masked<Two, kSign - 1, kPower>(codes), masked<Two, kSign, kPower>(codes));
  } else {
    whole = __hsub2(masked<Two, 2 * kSign - 1, kPower | kSign>(codes), bits_as<Two>((kPower | kSign) * 0x10001));
  }
  return bits_as<uint32_t>(__hmul2(whole, scale));
}

/// The same for the 4-bit codes above those, which float16 has room for without a shift.
__device__ __forceinline__ uint32_t expand_next_pair(uint32_t codes, const __half2& scale) {
  constexpr uint32_t kNine = 0x4880;  // The power 8, where the code's bits count eighths, and the code's sign.
  const __half2 whole = __hsub2(masked<__half2, 0xf0, kNine>(codes), bits_as<__half2>(kNine * 0x10001));
  return bits_as<uint32_t>(__hmul2(whole, scale));
}

/// Input `index` of a word.
template <int kBits>
__device__ __forceinline__ float code_in(uint32_t word, int index) {
  const int shift = index % 2 * 16 + index / 2 * kBits;
  return static_cast<float>(static_cast<int32_t>(word << (32 - kBits - shift)) >> (32 - kBits));
}

/// Four weights of a row, from a column that is a multiple of 4.
template <int kBits>
__device__ __forceinline__ Float4 load_weights(const Matrix& matrix, int row, int column) {
  constexpr BlockFormat kFormat = kFormatOf<kBits>;
  constexpr int kInWord = 32 / kBits;
  const int input = column % kBlockInputs;
  const std::byte* tile =
      matrix.data + (ptrdiff_t{row / kTileBlocks} * matrix.width() + column / kBlockInputs) * kFormat.tile_bytes();
  const uint32_t word =
      reinterpret_cast<const uint32_t*>(tile)[place_of_word(kFormat, row % kTileBlocks, input / kInWord)];
  const auto scale = static_cast<float>(reinterpret_cast<const __nv_bfloat16*>(
      tile + kFormat.tile_scales())[place_of_scale(kFormat, row % kTileBlocks, input / kFormat.group)]);
  Float4 weights;
#pragma unroll
  for (int i = 0; i < 4; ++i) weights.at[i] = code_in<kBits>(word, input % kInWord + i) * scale;
  return weights;
}

}  // namespace shardwise::cuda
