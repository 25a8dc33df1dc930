#pragma once

// float16 weights on AMX, which multiplies only bfloat16.
//
// A weight is exactly the sum of a high and a low bfloat16 value. An input is such a sum to 16 bits, where float16
// has 11. Of the four products, low by low is as small as that rounding, and is left out.

#include "cpu/kernels/amx_product.hpp"

namespace shardwise::cpu::amx {

static_assert(kSplitInputs == kSlab);

inline constexpr int kSplitDepth = 8 * kSlab;  // Two panels of so many inputs fill the widening scratch.

/// Two panels' weights for one slab, as tiles.
struct SplitSlab {
  BFloat16 high[2][kSlab * kPanel];
  BFloat16 low[2][kSlab * kPanel];
};

static_assert(sizeof(SplitSlab) * (kSplitDepth / kSlab) <= sizeof(float) * (kLinearScratch - 4 * kSumsSize));

inline void split_inputs(const float* values, int count, float* to, ptrdiff_t block_stride) {
  for (int k = 0; k < count; k += kSlab, to += block_stride) {
    const Vec first = load(values + k);
    const Vec second = k + kLanes < count ? load(values + k + kLanes) : Vec{};
    store(to, as_floats(_mm512_cvtne2ps_pbh(second, first)));
    const auto* high = reinterpret_cast<const BFloat16*>(to);
    store(to + kLanes, as_floats(_mm512_cvtne2ps_pbh(second - load(high + kLanes), first - load(high))));
  }
}

/// Memory that is brought into the second-level cache bit by bit, as kStreams runs that lie `gap` bytes apart.
template <int kStreams>
struct Trickle {
  const std::byte* data;
  ptrdiff_t gap;
  int lines;  // Of each stream, at a time.

  SHARDWISE_SHARED void fetch() {
    for (int line = 0; line < lines; ++line, data += kLine) {
      for (int stream = 0; stream < kStreams; ++stream) __builtin_prefetch(data + stream * gap, 0, 2);
    }
  }
};

/// Interleaves the upper halves of two vectors' lanes.
SHARDWISE_SHARED Vec upper_halves(Vec even, Vec odd) {
  const __m512i moved_down = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
  return as_floats(
      _mm512_mask_shuffle_epi8(_mm512_castps_si512(odd), 0x3333333333333333, _mm512_castps_si512(even), moved_down));
}

SHARDWISE_SHARED void split_weights(const Half* from, BFloat16* high, BFloat16* low) {
  const auto rest = [](Vec value) { return value - as_floats(__builtin_bit_cast(Words, value) & 0xffff0000); };
#pragma GCC unroll 8
  for (int i = 0; i < kPanel * kPanel; i += 2 * kPanel) {
    const Vec even = load(from + i);
    const Vec odd = load(from + i + kPanel);
    store(reinterpret_cast<float*>(high + i), upper_halves(even, odd));
    store(reinterpret_cast<float*>(low + i), upper_halves(rest(even), rest(odd)));
  }
}

/// Splits one or two panels' weights for the slabs that `inputs` touch. Zeros stand in for all others.
inline void split_panels(const Half* weights, ptrdiff_t panel_stride, int panels, Range inputs, SplitSlab* to,
                         Trickle<2>& upcoming) {
  constexpr int kHalfSlab = kPanel * kPanel;
  for (int first = inputs.begin / kSlab * kSlab; first < inputs.end; first += kSlab, ++to) {
    for (int piece = 0; piece < 4; ++piece) {
      const int panel = piece % 2;
      const int k = first + piece / 2 * kPanel;
      BFloat16* high = to->high[panel] + piece / 2 * kHalfSlab;
      BFloat16* low = to->low[panel] + piece / 2 * kHalfSlab;
      upcoming.fetch();
      if (panel < panels && inputs.contains(k)) {
        split_weights(weights + panel * panel_stride + ptrdiff_t{k} * kPanel, high, low);
      } else {
        std::memset(high, 0, sizeof(BFloat16) * kHalfSlab);
        std::memset(low, 0, sizeof(BFloat16) * kHalfSlab);
      }
    }
  }
}

/// Some slabs of two panels, for the rows that start at `x`.
struct SplitPass {
  const float* x;
  ptrdiff_t block_stride;
  const SplitSlab* weights;
  int slabs;
  float* sums;
  bool resume;
  Trickle<2> next_weights;
  Trickle<1> next_inputs;
};

/// Leaves `pass` at the rows that follow.
template <int kRowTiles>
void multiply_split(SplitPass& pass) {
  constexpr ptrdiff_t kSumBytes = sizeof(float) * kTaskOutputs;
  SplitPass at = pass;
  const auto sums = [&](int tile) { return at.sums + tile / 2 * kAmxRows * kTaskOutputs + tile % 2 * kPanel; };
  // Each turn replaces one operand and keeps the other.
  const auto turn = [&]<bool kNewInputs, bool kNewWeights>(const float* x, const BFloat16* weights)
                        __attribute__((always_inline)) {
                          for_each_constant<2 * kRowTiles>([&]<int kTile>() __attribute__((always_inline)) {
                            constexpr int kDown = kTile / 2;
                            constexpr int kAcross = kTile % 2;
                            if (kNewInputs && kAcross == 0)
                              stream_tile<kFirstInputs + kDown>(x + kDown * kAmxRows * kSlab, sizeof(float) * kSlab);
                            if (kNewWeights && kDown == 0)
                              load_tile<kFirstWeights + kAcross>(weights + kAcross * kSlab * kPanel, kTileBytes);
                            multiply_tiles<kTile, kFirstInputs + kDown, kFirstWeights + kAcross>();
                          });
                        };

  for_each_constant<2 * kRowTiles>(
      [&]<int kTile>() { at.resume ? load_tile<kTile>(sums(kTile), kSumBytes) : clear_tile<kTile>(); });
  const float* x = at.x;
  for (const SplitSlab* slab = at.weights; slab < at.weights + at.slabs; ++slab, x += at.block_stride) {
    turn.template operator()<true, true>(x + kLanes, slab->high[0]);
    at.next_weights.fetch();
    turn.template operator()<true, false>(x, nullptr);
    at.next_inputs.fetch();
    turn.template operator()<false, true>(nullptr, slab->low[0]);
  }
  for_each_constant<2 * kRowTiles>([&]<int kTile>() { store_tile<kTile>(sums(kTile), kSumBytes); });
  at.x += kRowTiles * kAmxRows * kSlab;
  at.sums += kRowTiles * kAmxRows * kTaskOutputs;
  pass = at;
}

/// Adds a run of inputs to the sums, which lie as [outputs / kTaskOutputs][kTaskRows][kTaskOutputs]. A chunk's inputs
/// stay in the second-level cache for all panels, and two panels' weights in the first for all rows.
inline void sum_split_run(const LinearTask& task, Range run, bool resume) {
  const int width = task.layer.weight.inputs;
  const ptrdiff_t panel_stride = ptrdiff_t{width} * kPanel;
  const int rows = task.in.count;
  const int panels = task.outputs.size() / kPanel;
  const int passes = ceil_div(rows, 2 * kAmxRows);
  const Half* weights =
      reinterpret_cast<const Half*>(task.layer.weight.data) + task.outputs.begin / kPanel * panel_stride;
  auto* split = widening_scratch<SplitSlab>(task);
  constexpr int kSlabLines = kSlabBytes / kLine;
  // A single pass waits for memory. It prefetches while it splits too, and in shorter turns.
  const int depth = passes == 1 ? kSplitDepth / 2 : kSplitDepth;
  const int early_lines = passes == 1 ? 2 : 0;
  const int late_lines = ceil_div(kSlabLines - 4 * early_lines, passes);
  const bool has_all_rows = task.block_stride == ptrdiff_t{rows} * kSlab;  // So its inputs have no gaps.
  const int input_lines =
      has_all_rows && passes > 2 && panels > 4 ? ceil_div(2 * rows, passes * ceil_div(panels, 2)) : 0;

  for (int k = run.begin / kSlab * kSlab; k < run.end; k += depth, resume = true) {
    const Range inputs{max_of(k, run.begin), min_of(k + depth, run.end)};
    const int slabs = ceil_div(inputs.end - k, kSlab);
    const int next_k = inputs.end < width ? inputs.end : 0;
    const float* x = task.in.row<float>(0);
    Trickle<1> next_inputs{reinterpret_cast<const std::byte*>(x + next_k / kSlab * task.block_stride), 0, input_lines};
    for (int panel = 0; panel < panels; panel += 2) {
      const Half* next = panel + 2 < panels ? weights + (panel + 2) * panel_stride + ptrdiff_t{k} * kPanel
                                            : weights + (next_k == 0 ? panels * panel_stride : next_k * kPanel);
      Trickle<2> next_weights{reinterpret_cast<const std::byte*>(next), panel_stride * 2, early_lines};
      split_panels(weights + panel * panel_stride, panel_stride, panels - panel, inputs, split, next_weights);
      next_weights.lines = late_lines;
      float* sums = task.scratch + panel * kPanel / kTaskOutputs * kSumsSize + panel * kPanel % kTaskOutputs;
      SplitPass pass{
          x + k / kSlab * task.block_stride, task.block_stride, split, slabs, sums, resume, next_weights, next_inputs};
      for (int left = rows; left > 0; left -= 2 * kAmxRows)
        (left > kAmxRows ? multiply_split<2> : multiply_split<1>)(pass);
      next_inputs = pass.next_inputs;
    }
  }
}

/// Sums some leaves as one chain, which makes runs as long as they can be.
inline void sum_split_leaves(const LinearTask& task, const Leaf* leaves, int count) {
  bool resume = false;
  for (int side = 0; side < 2; ++side) {
    for (int index = 0; index < count;) {
      Range run = leaves[index++].runs[side];
      while (index < count && leaves[index].runs[side].begin == run.end) run.end = leaves[index++].runs[side].end;
      if (run.size() == 0) continue;
      sum_split_run(task, run, resume);
      resume = true;
    }
  }
  if (!resume) std::memset(task.scratch, 0, sizeof(float) * kTaskRows * kSplitOutputs);
}

}  // namespace shardwise::cpu::amx
