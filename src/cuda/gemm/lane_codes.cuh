#pragma once

// A lane's share of a quantised tile.

#include "cuda/kernels/codes.cuh"

namespace shardwise::cuda {

/// 8 inputs in each half of the block, for two rows, with their scales. Without kHasEntries it lacks the group scales.
template <WeightFormat kOwn, bool kHasEntries = true>
struct LaneCodes {
  static constexpr BlockFormat kFormat = kBlocksOf<kOwn>;
  static constexpr int kBits = kFormat.bits;
  static constexpr int kEntries = !kHasEntries || !kFormat.has_group_scales ? 0 : kFormat.has_zeros ? 2 : 1;

  uint4 slots[kBits / 4];
  BlockScales<kOwn> scales;
  uint2 entries[max_of(kEntries, 1)];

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
    load_slots(from, tile, present);
    load_scales(from, tile, groups, input, present);
  }

  __device__ void load_slots(Source from, int tile, bool present) {
    from.advance(tile);
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i)
      slots[i] = load_weights<256>(from.slots + sizeof(uint4) * i * kWarp, present, slots[i]);
  }

  __device__ void load_scales(Source from, int tile, const GroupScales& groups, int input, bool present) {
    from.advance(tile);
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

  /// From shared memory, where `halves` has the group scales of each half of the block.
  __device__ void read(const std::byte* tile, const uint32_t (&halves)[2][kTileBlocks]) {
    const int g = lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kBits / 4; ++i)
      slots[i] = reinterpret_cast<const uint4*>(tile)[i * kWarp + slot_of(g, lane_index() % 4)];
    if constexpr (kFormat.groups() > 0) scales = *reinterpret_cast<const BlockScales<kOwn>*>(tile + scales.place(g));
#pragma unroll
    for (int half = 0; half < kEntries; ++half) entries[half] = {halves[half][g], halves[half][g + 8]};
  }

  /// For a whole warp. Lane (g, t) then has inputs 8t to 8t + 7 of each half, in any format. See trade_pairs.
  __device__ LaneCodes in_pieces() const {
    LaneCodes pieces = *this;
    if constexpr (kBits == 4) {
      const bool is_odd = lane_index() % 2 == 1;
      const uint32_t kept = is_odd ? 0xf0f0f0f0 : 0x0f0f0f0f;
      auto words = bits_as<Pack<uint32_t, 4>>(slots[0]);
#pragma unroll
      for (uint32_t& word : words.at) {
        word = __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 2), lane_index() % 4 < 2 ? 0x6240 : 0x3715);
        const uint32_t other = __shfl_xor_sync(kAllLanes, word, 1);
        word = (word & kept) | (__funnelshift_l(other, other, is_odd ? 28 : 4) & ~kept);
      }
      pieces.slots[0] = bits_as<uint4>(words);
    }
    return pieces;
  }

  /// For the first or second 16 inputs of a half. A piece lies within one of them.
  __device__ RunScales<kOwn> run(int half, int sixteen = lane_index() % 4 / 2) const {
    return {scales.of(half, sixteen), entries[kEntries > 1 ? half : 0]};
  }

  /// The word that holds one of the 8 inputs.
  __device__ uint32_t word(int half, int row, int input) const {
    const auto slot = bits_as<Pack<uint32_t, 4>>(slots[kBits == 8 ? half : 0]);
    return slot.at[2 * (kBits == 8 ? input / 4 : half) + row];
  }

  /// Both rows of a half, as mma_32 takes them.
  template <class Expander>
  __device__ void expand(const Expander& expander, int half, uint4 (&rows)[2]) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Pack<uint32_t, 4> pairs;
#pragma unroll
      for (int i = 0; i < 4; i += 16 / kBits) expander.expand(row, word(half, row, 2 * i), pairs.at + i);
      rows[row] = bits_as<uint4>(pairs);
    }
  }

  /// The same with their scales, for codes as they lie in the tile. Unless `wanted(sixteen)`, weights are zero.
  template <class T, class Wanted>
  __device__ void expand_scaled(int half, uint4 (&rows)[2], Wanted wanted) const {
    uint4 sixteens[2][2];
#pragma unroll
    for (int sixteen = 0; sixteen < 2; ++sixteen) {
      Expander<kOwn, T, true> expander(run(half, sixteen));
      expander.keep_if(wanted(sixteen));
      expand(expander, half, sixteens[sixteen]);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row)
      rows[row] = {sixteens[0][row].x, sixteens[0][row].y, sixteens[1][row].z, sixteens[1][row].w};
  }

  /// For codes in pieces.
  template <int kCount>
  __device__ Pack<float, kCount> floats(int half, int row, int first) const {
    Pack<float, kCount> values;
#pragma unroll
    for (int i = first; i < first + kCount; ++i)
      values.at[i - first] = run(half).weight(row, word(half, row, i), i % (32 / kBits));
    return values;
  }
};

/// For kernels on tensor cores, which apply Nvfp4's group scale to their sums.
template <WeightFormat kOwn>
using TileCodes = LaneCodes<kOwn, kOwn != WeightFormat::Nvfp4>;

}  // namespace shardwise::cuda
