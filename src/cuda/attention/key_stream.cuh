#pragma once

// A warp's way through the keys and values of one head, for up to eight queries. Both go from memory straight into the
// operands of tensor cores, and each register is asked for anew as soon as it has served.
//
// Codes become float16 whatever the model's type, and their scales go into the scores and the weights.

#include "cuda/attention/cache_codes.cuh"

namespace shardwise::cuda::streaming {

inline constexpr int kHeads = 8;  // The narrow side of a matrix instruction.

/// Two codes as two float16. For sm_89 and later.
__device__ __forceinline__ uint32_t widened([[maybe_unused]] uint32_t codes) {
  uint32_t pair = 0;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(codes)));
#else
  __trap();
#endif
  return pair;
}

/// A lane (g, t) has the scores of keys g and g + 8 of each 16, and the sums of some dimensions, for its two
/// sides: heads 2t and 2t + 1.
template <class T, class Stored, int kSize>
class KeyStream {
 public:
  static constexpr bool kCoded = kIsCoded<Stored>;
  using Operand = std::conditional_t<kCoded, __half, T>;
  static constexpr int kPiece = sizeof(uint4) / sizeof(Stored);
  static constexpr int kPieces = kSize / kPiece;  // Of a key.
  static constexpr int kSixteens = kPieces <= 8 ? 2 : 1;
  static constexpr int kKeys = 16 * kSixteens;  // Of a tile, which has 8 KB or more.
  static_assert(kPieces >= 8);

  float sums[kSize / 16][4] = {};
  float largest[2] = {kNoScore, kNoScore};
  float totals[2] = {};  // Of this lane's keys.

  /// The first of the two dimensions that a tile of sums has.
  static __device__ int dimension(int tile) {
    constexpr int kEach = kPiece / 2;
    return (tile / kEach * 8 + lane_index() / 4) * kPiece + tile % kEach * 2;
  }

  /// For the tile from `start` on, in its page. Keys outside `seen` are not read.
  __device__ __forceinline__ void fetch_keys(const Stored* page, int start, Range seen) {
    const int key = start % kPageTokens;
    if constexpr (kCoded) {
      const int own = lane_index() % kKeys;
      const auto* scale = reinterpret_cast<const CacheScale*>(page + 2 * kPageTokens * kSize) + key + own;
      key_scale_ = load_scale(scale, seen.contains(start + own));
      value_scale_ = load_scale(scale + kPageTokens, seen.contains(start + own));
    }
    const Stored* from = page + (key + lane_index() / 4) * kSize + lane_index() % 4 * kPiece;
#pragma unroll
    for (int row = 0; row < kKeys / 8; ++row) {
      const bool present = seen.contains(start + 8 * row + lane_index() / 4);
#pragma unroll
      for (int i = 0; i < kPieces / 4; ++i)
        keys_[row][i] = load_weights<256>(from + 8 * row * kSize + 4 * i * kPiece, present);
    }
  }

  __device__ __forceinline__ void fetch_values(const Stored* page, int start, Range seen) {
    const int key = lane_index() % 4 * 2;
    const Stored* from = page + (kPageTokens + start % kPageTokens + key) * kSize + lane_index() / 4 * kPiece;
#pragma unroll
    for (int row = 0; row < kKeys / 4; ++row) {
      const int down = row / 2 * 8 + row % 2;
      const bool present = seen.contains(start + key + down);
#pragma unroll
      for (int i = 0; i < kPieces / 8; ++i)
        values_[row][i] = load_weights<256>(from + down * kSize + 8 * i * kPiece, present);
    }
  }

  /// `query` is that of head g, in shared memory.
  __device__ __forceinline__ void multiply_keys(const Operand* query) {
    scales_ = key_scale_ | value_scale_ << 8;
#pragma unroll
    for (int done = 0; done < kSize; done += 32) {
      const uint4 across = *reinterpret_cast<const uint4*>(query + key_piece<Stored>(done));
      const auto eight = [&](int row) {
        const uint4& held = keys_[row][done / (4 * kPiece)];
        if constexpr (!kCoded) return held;
        const uint2 codes = done % 64 == 0 ? uint2{held.x, held.y} : uint2{held.z, held.w};
        return uint4{widened(codes.x), widened(codes.x >> 16), widened(codes.y), widened(codes.y >> 16)};
      };
#pragma unroll
      for (int i = 0; i < kSixteens; ++i) {
        if (done == 0) scores_[i][0] = scores_[i][1] = scores_[i][2] = scores_[i][3] = 0;
        mma_32<Operand>(scores_[i], eight(2 * i), eight(2 * i + 1), across);
      }
    }
  }

  /// `gains` undo what was done to fit the queries into float16. A value's scale counts towards the largest score, so
  /// that its weight fits too.
  __device__ __forceinline__ void weigh(const Scorer (&scorers)[2], const float (&gains)[2], int start, Range seen) {
    constexpr int kRows = kKeys / 8;
    const auto key = [&](int row) { return start + 8 * row + lane_index() / 4; };
    uint32_t scales[kRows];
#pragma unroll
    for (int row = 0; row < kRows && kCoded; ++row) {
      scales[row] = __shfl_sync(kAllLanes, scales_, 8 * row + lane_index() / 4);
#pragma unroll
      for (int side = 0; side < 2; ++side) score(row, side) *= gains[side] * factor_of(scales[row]);
    }
#pragma unroll
    for (int side = 0; side < 2; ++side)
      scorers[side].adjust<kRows>([&](int row) -> float& { return score(row, side); }, key);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float top = largest[side];
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        score(row, side) = scorers[side].masked(score(row, side), seen.end - 1 - key(row), seen.size());
        top = fmaxf(top, score(row, side) +
                             (kCoded ? static_cast<float>(static_cast<int>(scales[row] >> 8) - CacheScale::kOne) : 0));
      }
      top = reduce_lanes<4>(top, Max{});
      const float factor = fast_exp2(largest[side] - top);
      largest[side] = top;
      totals[side] *= factor;
#pragma unroll
      for (int i = 0; i < kSize / 8; ++i) sums[i / 2][i % 2 * 2 + side] *= factor;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float weight = fast_exp2(score(row, side) - top);
        totals[side] += weight;
        score(row, side) = kCoded ? weight * factor_of(scales[row] >> 8) : weight;
      }
    }
  }

  /// An operand pairs the same dimension of two keys.
  __device__ __forceinline__ void add_values() {
#pragma unroll
    for (int i = 0; i < kSixteens; ++i) {
      const uint32_t low = transposed(pack_pair<Operand>(scores_[i][0], scores_[i][1]));
      const uint32_t high = transposed(pack_pair<Operand>(scores_[i][2], scores_[i][3]));
#pragma unroll
      for (int tile = 0; tile < kSize / 16; ++tile) {
        constexpr int kEach = kPiece / 2;
        const auto word = [&](int row) {
          return bits_as<Pack<uint32_t, 4>>(values_[4 * i + row][tile / kEach]).at[tile % kEach * 4 / kEach];
        };
        const auto paired = [&](int row) {
          if constexpr (!kCoded)
            return uint2{__byte_perm(word(row), word(row + 1), 0x5410), __byte_perm(word(row), word(row + 1), 0x7632)};
          const uint32_t codes = __byte_perm(word(row), word(row + 1), tile % 2 == 0 ? 0x5140 : 0x7362);
          return uint2{widened(codes), widened(codes >> 16)};
        };
        const uint2 first = paired(0);
        const uint2 second = paired(2);
        mma<Operand>(sums[tile], {first.x, first.y, second.x, second.y}, low, high);
      }
    }
  }

 private:
  static __device__ float factor_of(uint32_t scale) { return CacheScale{static_cast<uint8_t>(scale)}.shifted(0); }
  __device__ float& score(int row, int side) { return scores_[row / 2][row % 2 * 2 + side]; }

  uint4 keys_[kKeys / 8][kPieces / 4];
  uint4 values_[kKeys / 4][kPieces / 8];
  uint32_t key_scale_ = 0;  // Lane i has those of key i.
  uint32_t value_scale_ = 0;
  uint32_t scales_ = 0;  // Both, once the next are on their way.
  float scores_[kSixteens][4];
};

}  // namespace shardwise::cuda::streaming
