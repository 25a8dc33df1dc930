#pragma once

// The weights of a product over slabs. Each source writes kPanel inputs of one of a task's panels, as pairs.

#include "cpu/kernels/amx_product.hpp"

namespace shardwise::cpu::amx {

template <class Weight>
class DensePanels {
 public:
  static constexpr int kSlabBytes = sizeof(Weight) * kSlab * kPanel;

  explicit DensePanels(const LinearTask& task)
      : stride_(ptrdiff_t{task.layer.weight.inputs} * kPanel),
        first_(reinterpret_cast<const Weight*>(task.layer.weight.data) + task.outputs.begin / kPanel * stride_) {}

  const Weight* at(int panel, int input) const { return first_ + panel * stride_ + ptrdiff_t{input} * kPanel; }

 private:
  ptrdiff_t stride_;
  const Weight* first_;
};

struct CopiedWeights : DensePanels<BFloat16> {
  static constexpr int kParts = 1;
  using DensePanels::DensePanels;

  void write(int panel, int input, BFloat16* const* parts) const {
    const auto* from = reinterpret_cast<const float*>(at(panel, input));
#pragma GCC unroll 8
    for (int i = 0; i < kPanel * kPanel / 2; i += kLanes) store(reinterpret_cast<float*>(parts[0]) + i, load(from + i));
  }
};

/// Interleaves the upper halves of two vectors' lanes.
SHARDWISE_SHARED Vec upper_halves(Vec even, Vec odd) {
  const __m512i moved_down = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
  return as_floats(
      _mm512_mask_shuffle_epi8(_mm512_castps_si512(odd), 0x3333333333333333, _mm512_castps_si512(even), moved_down));
}

/// A float16 weight is exactly the sum of a high and a low bfloat16 value. An input is such a sum to 16 bits, where
/// float16 has 11, and the product of the low parts is as small as that rounding.
struct SplitWeights : DensePanels<Half> {
  static constexpr int kParts = 2;
  using DensePanels::DensePanels;

  void write(int panel, int input, BFloat16* const* parts) const {
    const auto rest = [](Vec value) { return value - as_floats(__builtin_bit_cast(Words, value) & 0xffff0000); };
    const Half* from = at(panel, input);
#pragma GCC unroll 8
    for (int i = 0; i < kPanel * kPanel; i += 2 * kPanel) {
      const Vec even = load(from + i);
      const Vec odd = load(from + i + kPanel);
      store(reinterpret_cast<float*>(parts[0] + i), upper_halves(even, odd));
      store(reinterpret_cast<float*>(parts[1] + i), upper_halves(rest(even), rest(odd)));
    }
  }
};

template <BlockFormat kFormat>
class ExpandedWeights {
 public:
  static constexpr int kParts = 1;
  static constexpr int kSlabBytes = kFormat.tile_bytes() * kSlab / kBlockInputs;

  explicit ExpandedWeights(const LinearTask& task) : task_(task), tiles_(tiles_of<kFormat>(task)) {}

  void write(int panel, int input, BFloat16* const* parts) const {
    const Tiles<kFormat> tiles = tiles_.from_panel(panel);
    if (input % kBlockInputs == 0) prefetch_groups<1>(task_, tiles, input);
    expand_inputs(tiles, input, parts[0]);
  }

 private:
  const LinearTask& task_;
  Tiles<kFormat> tiles_;
};

}  // namespace shardwise::cpu::amx
