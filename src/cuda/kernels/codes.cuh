#pragma once

// Turns quantised codes into weights. A lane works on rows g and g + 8 of a tile, which "row" 0 and 1 stand for here.

#include "cuda/gemm/tiles.hpp"
#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {

template <WeightFormat kOwn>
inline constexpr BlockFormat kBlocksOf = blocks_of(kOwn);

SHARDWISE_SHARED constexpr float power_of_two(int exponent) {
  float power = 1;
  for (int i = 0; i < exponent; ++i) power *= 2;
  return power;
}

/// A code in the lowest bits, before any zero point or scale.
template <WeightFormat kOwn>
__device__ __forceinline__ float float_code(uint32_t code) {
  constexpr int kBits = kBlocksOf<kOwn>.bits;
  const auto on_top = static_cast<int32_t>(code << (32 - kBits));
  if constexpr (kBlocksOf<kOwn>.code == Code::Integer) return static_cast<float>(on_top >> (32 - kBits));
  if constexpr (kBits == 8) return __uint_as_float(on_top >> 4 & 0x87f00000) * 0x1p120F;
  return __uint_as_float(on_top >> 6 & 0x81c00000) * 0x1p126F;
}

/// The scales and zero points of both rows, for a run of inputs.
template <WeightFormat kOwn>
struct RunScales {
  static constexpr BlockFormat kFormat = kBlocksOf<kOwn>;

  uint32_t own;   // The block's, in 16 bits for each row: as bfloat16, or a byte of E4M3.
  uint2 entries;  // The group scales, as they are stored.

  __device__ float block_scale(int row) const {
    if constexpr (kFormat.scale == BlockScale::E4M3) return float_code<WeightFormat::Fp8>(own >> 16 * row);
    return __uint_as_float(row == 0 ? own << 16 : own & 0xffff0000);
  }

  __device__ uint32_t entry(int row) const { return row == 0 ? entries.x : entries.y; }
  __device__ float group_scale(int row) const {
    return __uint_as_float(kFormat.has_zeros ? entry(row) >> kFormat.bits << kFormat.bits : entry(row));
  }

  /// The only one, or of Nvfp4's two the block's.
  __device__ float scale(int row) const { return kFormat.groups() > 0 ? block_scale(row) : group_scale(row); }

  /// Input `index` of a word, as the plain decoder gives it.
  __device__ float weight(int row, uint32_t word, int index) const {
    float value = float_code<kOwn>(word >> (index % 2 * 16 + index / 2 * kFormat.bits));
    if constexpr (kFormat.has_zeros) value -= float_code<kOwn>(entry(row));
    value *= scale(row);
    return kOwn == WeightFormat::Nvfp4 ? value * group_scale(row) : value;
  }
};

/// A block's own scales for both rows, as they lie in a tile.
template <WeightFormat kOwn>
struct BlockScales {
  static constexpr BlockFormat kFormat = kBlocksOf<kOwn>;
  static constexpr int kWords = kFormat.groups() * kFormat.scale_bytes() / 2;

  Pack<uint32_t, max_of(kWords, 1)> words;

  static __device__ int place(int g) { return kFormat.tile_scales() + 4 * kWords * g; }

  /// As RunScales has them, for the first or second 16 inputs of a half of the block.
  __device__ uint32_t of(int half, int sixteen) const {
    const uint32_t word = words.at[kWords > 1 ? half : 0];
    if constexpr (kFormat.scale_bytes() == 2) return word;
    const uint32_t bytes = __byte_perm(word, 0, 0x4140 + 0x0202 * (kWords > 1 ? sixteen : half));
    return kFormat.scale == BlockScale::E8M0 ? __vmaxu2(bytes << 7, 0x00400040) : bytes;  // The least is subnormal.
  }
};

inline constexpr int kNvfp4Shift = 7;  // Its weights come out smaller by this power of two, which float16 needs.

/// What the sums of a tile's scaled weights still lack: Nvfp4's float32 factor.
class LeafFactors {
 public:
  LeafFactors() = default;

  __device__ LeafFactors(const Matrix& matrix, int first_row) {
    if (matrix.format != WeightFormat::Nvfp4 || first_row >= matrix.outputs) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) of_row_[row] = __ldg(matrix.scales.data + first_row + 8 * row + lane_index() / 4);
    unit_ = 1 << kNvfp4Shift;
  }

  template <int kTiles>
  __device__ void apply(float (&sums)[kTiles][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) sums[i / 4][i % 4] = __fmul_rn(sums[i / 4][i % 4], of_row_[i / 2 % 2] * unit_);
  }

 private:
  float of_row_[2] = {1, 1};
  float unit_ = 1;
};

/// Shifts, which the compiler cannot see through. As products they leave the busy logic unit to the masks.
static __constant__ uint32_t fp4_movers[] = {512, 256, 2, 1};

/// Makes 16-bit weights for tensor cores from the codes of a run. With kScales they are rounded once more than their
/// scale is. Without, they are exact, and the sums of their products must be multiplied by the scale and kFactor.
///
/// An integer goes into the mantissa of a power of two, which a subtraction takes away again, with the zero point. A
/// float's bits are moved to their places, which leaves it too small by the difference of the exponents' biases.
template <WeightFormat kOwn, class T, bool kScales>
class Expander {
  static constexpr BlockFormat kFormat = kBlocksOf<kOwn>;
  static constexpr int kBits = kFormat.bits;
  static constexpr bool kIsHalf = std::is_same_v<T, __half>;
  static constexpr bool kIsInteger = kFormat.code == Code::Integer;
  using Two = std::conditional_t<kIsHalf, __half2, __nv_bfloat162>;

  // Codes come out too small by 2^kShift. A scale can be too small for float16 although its weights are not, so there
  // integers are divided by the largest.
  static constexpr int kShift = kIsInteger ? (kIsHalf ? kBits - 1 : 0) : (kIsHalf ? 15 : 127) - (kBits == 8 ? 7 : 1);

  // A product of its own makes up for that, where the scale or the sums would leave their range.
  static constexpr bool kLifts =
      !kIsInteger && (kScales ? kOwn == WeightFormat::Mxfp4 || (kBits == 8 && !kIsHalf) : !kIsHalf);

  static constexpr uint32_t kSign = 1 << (kBits - 1);
  static constexpr uint32_t kPower = kIsHalf ? 0x6400 - (kShift << 10) : 0x4300;  // Its last bit counts one code.
  static constexpr bool kSplitsSign = kBits == 8 && !kIsHalf;  // It does not fit, and doubles kPower.

 public:
  static constexpr float kFactor = power_of_two(kLifts ? 0 : kShift);

  __device__ explicit Expander(const RunScales<kOwn>& run) {
    if constexpr (kIsInteger) {
      const uint32_t zeros = kFormat.has_zeros ? __byte_perm(run.entries.x, run.entries.y, 0x5410) : 0;
      zeros_ = kFormat.has_zeros ? biased(zeros) : twice(kPower | kSign);
    }
    if constexpr (kOwn == WeightFormat::Nvfp4) {
      scales_ = kIsHalf ? lifted<8 + kShift - kNvfp4Shift>(bits_as<Two>(run.own << 7))
                        : lifted<kShift - kNvfp4Shift>(lifted<kIsHalf ? 0 : 120>(bits_as<Two>(run.own << 4)));
    } else if constexpr (!kIsHalf && kFormat.groups() > 0) {
      scales_ = bits_as<Two>(run.own);
    } else {
      scales_ = bits_as<Two>(pack_pair<T>(run.scale(0) * kFactor, run.scale(1) * kFactor));
    }
  }

  /// Makes all weights zero unless they are `wanted`.
  __device__ void keep_if(bool wanted) { scales_ = bits_as<Two>(wanted ? bits_as<uint32_t>(scales_) : 0); }

  /// The weights whose codes are the highest bits of each half of `codes`, or for integers the lowest.
  __device__ uint32_t pair(int row, uint32_t codes) const {
    if constexpr (!kIsInteger) {
      constexpr int kDown = (kIsHalf ? 5 : 8) - (kBits == 8 ? 4 : 2);
      constexpr uint32_t kSize = (kSign - 1) << (16 - kBits - kDown);
      return finish(row, bits_as<Two>((codes >> kDown & kSize * 0x10001) | (codes & 0x80008000)));
    } else if constexpr (kSplitsSign && !kFormat.has_zeros) {
      return finish(row, biased(codes));
    } else {
      return finish(row, __hsub2(biased(codes), of_row(zeros_, row)));
    }
  }

  /// Moves pair `index` of a word to where pair() wants it.
  static __device__ uint32_t aligned(uint32_t word, int index) {
    return kIsInteger ? word >> index * kBits : word << (16 - kBits - index * kBits);
  }

  /// All pairs of a word.
  __device__ void expand(int row, uint32_t word, uint32_t* pairs) const {
    if constexpr (kBits == 4 && kIsHalf && kIsInteger) {  // The second code of a byte has room without a shift.
      constexpr uint32_t kEight = 0x4800;                 // A power of two in which it counts eighths too.
      const Two zero = kFormat.has_zeros ? __hsub2(zeros_, twice(0x5780)) : twice(kEight | 0x80);  // 128 - 120
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        pairs[i] = pair(row, word >> 4 * i);
        pairs[i + 1] = finish(row, __hsub2(masked<0xf0, kEight | 0x80>(word >> 4 * i), of_row(zero, row)));
      }
    } else if constexpr (kBits == 4 && kIsHalf) {  // With a code at the exponent, a sum carries its sign to the top.
      const uint32_t bytes[] = {word & 0x0f0f0f0f, word >> 3 & 0x1e1e1e1e};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] = finish(row, bits_as<Two>((bytes[i % 2] * fp4_movers[i] + 0x70007000) & 0x8e008e00));
    } else if constexpr (kBits == 4 && !kIsInteger) {  // A product puts one copy at the sign and one at the exponent.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t codes = word >> i / 2 * 8 & 0x000f000f << i % 2 * 4;
        pairs[i] = finish(row, bits_as<Two>(codes * (0x1040 >> i % 2 * 4) & 0x81c081c0));
      }
    } else {
#pragma unroll
      for (int i = 0; i < 16 / kBits; ++i) pairs[i] = pair(row, aligned(word, i));
    }
  }

 private:
  static __device__ Two twice(uint32_t bits) { return bits_as<Two>(bits * 0x10001); }
  static __device__ Two of_row(const Two& both, int row) {
    return row == 0 ? Two(both.x, both.x) : Two(both.y, both.y);
  }

  template <int kExponent>
  static __device__ Two lifted(const Two& values) {
    return __hmul2(values, twice(kIsHalf ? (15 + kExponent) << 10 : (127 + kExponent) << 7));
  }

  /// (bits & mask) ^ flipped in both halves, in one instruction.
  template <uint32_t kMask, uint32_t kFlipped>
  static __device__ Two masked(uint32_t bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "n"(kMask * 0x10001), "n"(kFlipped * 0x10001));
    return bits_as<Two>(bits);
  }

  /// Two integers plus a constant, which is zero with kSplitsSign.
  static __device__ Two biased(uint32_t codes) {
    if constexpr (kSplitsSign) return __hsub2(masked<kSign - 1, kPower>(codes), masked<kSign, kPower>(codes));
    return masked<2 * kSign - 1, kPower | kSign>(codes);
  }

  __device__ uint32_t finish(int row, const Two& codes) const {
    const Two values = kLifts ? lifted<kShift>(codes) : codes;
    return bits_as<uint32_t>(kScales ? __hmul2(values, of_row(scales_, row)) : values);
  }

  Two zeros_{};
  Two scales_;
};

/// Four weights of a token table's row, from a column that is a multiple of 4.
__device__ __forceinline__ Float4 load_int8_weights(const Matrix& matrix, int row, int column) {
  constexpr BlockFormat kFormat = kInt8Blocks;
  const std::byte* tile =
      matrix.data + (ptrdiff_t{row / kTileBlocks} * matrix.width() + column / kBlockInputs) * kFormat.tile_bytes();
  const uint32_t word =
      reinterpret_cast<const uint32_t*>(tile)[place_of_word(kFormat, row % kTileBlocks, column % kBlockInputs / 4)];
  const RunScales<WeightFormat::Int8> run{
      .own = reinterpret_cast<const uint16_t*>(tile +
                                               kFormat.tile_scales())[place_of_scale(kFormat, row % kTileBlocks, 0)]};
  Float4 weights;
#pragma unroll
  for (int i = 0; i < 4; ++i) weights.at[i] = run.weight(0, word, i);
  return weights;
}

}  // namespace shardwise::cuda
