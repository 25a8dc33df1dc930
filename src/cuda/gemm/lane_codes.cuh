#pragma once

// A lane's share of a quantised tile, read straight from global memory.

#include "cuda/kernels/codes.cuh"

namespace shardwise::cuda {

/// 8 inputs in each half of the block, for two rows, with kEntries group scales for each.
template <WeightFormat kOwn, int kEntries>
struct LaneCodes {
  static constexpr BlockFormat kFormat = kBlocksOf<kOwn>;
  static constexpr int kBits = kFormat.bits;

  uint4 slots[kBits / 4] = {};
  BlockScales<kOwn> scales;
  uint2 entries[max_of(kEntries, 1)] = {};

  /// Where this lane's share of a tile lies.
  struct Source {
    const std::byte* slots;
    const std::byte* scales;
    const float* entries;  // Of the row's first group.

    __device__ Source(const Matrix& matrix, int first_output, int block) {
      const int g = lane_index() / 4;
      const std::byte* tile =
          matrix.data + (ptrdiff_t{first_output / kTileBlocks} * ceil_div(matrix.inputs, kBlockInputs) + block) *
                            kFormat.tile_bytes();
      slots = tile + sizeof(uint4) * slot_of(g, lane_index() % 4);
      scales = tile + BlockScales<kOwn>::place(g);
      entries = matrix.scales.data + ptrdiff_t{first_output} * matrix.scales.count + g;
    }

    __device__ void advance(int tiles) {
      slots += tiles * kFormat.tile_bytes();
      scales += tiles * kFormat.tile_bytes();
    }
  };

  /// Loads the tile so many after `from`, whose first input is `input`. Keeps what it has if that is not `present`.
  __device__ void load(Source from, int tile, const GroupScales& groups, int input, bool present) {
    from.advance(tile);
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i)
      slots[i] = load_streaming(from.slots + sizeof(uint4) * i * kWarp, present, slots[i]);
    if constexpr (BlockScales<kOwn>::kWords == 1) load_word(scales.words.at[0], from.scales, present);
    if constexpr (BlockScales<kOwn>::kWords == 2) {
      asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.u32 {%0,%1}, [%2];}"
                   : "+r"(scales.words.at[0]), "+r"(scales.words.at[1])
                   : "l"(from.scales), "r"(static_cast<int>(present)));
    }
    if constexpr (kEntries > 0) {
#pragma unroll
      for (int half = 0; half < kEntries; ++half) {
        const float* entry = from.entries + kTileBlocks * groups.group_of(input + half * kLeastGroup);
        load_word(entries[half].x, entry, present);
        load_word(entries[half].y, entry + 8, present);
      }
    }
  }

  __device__ RunScales<kOwn> run(int half) const {
    return {scales.of(half, lane_index() % 4 / 2), entries[kEntries > 1 ? half : 0]};
  }

  /// The word that holds one of the 8 inputs.
  __device__ uint32_t word(int half, int row, int input) const {
    const auto slot = bits_as<Pack<uint32_t, 4>>(slots[kBits == 8 ? half : 0]);
    return slot.at[2 * (kBits == 8 ? input / 4 : half) + row];
  }

  template <class Expander>
  __device__ uint4 expanded(const Expander& expander, int half, int row) const {
    Pack<uint32_t, 4> pairs;
#pragma unroll
    for (int i = 0; i < 4; i += 16 / kBits) expander.expand(row, word(half, row, 2 * i), pairs.at + i);
    return bits_as<uint4>(pairs);
  }

  template <int kCount>
  __device__ Pack<float, kCount> floats(int half, int row, int first) const {
    Pack<float, kCount> values;
#pragma unroll
    for (int i = first; i < first + kCount; ++i)
      values.at[i - first] = run(half).weight(row, word(half, row, i), i % (32 / kBits));
    return values;
  }

 private:
  static __device__ void load_word(uint32_t& word, const void* from, bool present) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u32 %0, [%1];}"
                 : "+r"(word)
                 : "l"(from), "r"(static_cast<int>(present)));
  }
};

/// With all that floats() needs, for any groups.
template <WeightFormat kOwn>
using WholeLaneCodes = LaneCodes<kOwn, kBlocksOf<kOwn>.has_zeros ? 2 : int{kBlocksOf<kOwn>.has_group_scales}>;

}  // namespace shardwise::cuda
