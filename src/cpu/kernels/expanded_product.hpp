#pragma once

// Quantised weights that are expanded to bfloat16 a chunk at a time, in the first-level cache. Only for kHasPairs.

#include "cpu/kernels/codes.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

inline constexpr int kExpandedInputs = 2 * kWidenedInputs;

SHARDWISE_SHARED void store_pair(BFloat16* to, Vec even, Vec odd) {
  constexpr Pairs kInterleaved{0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                               8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  const auto halves = __builtin_bit_cast(__m512i, _mm512_cvtne2ps_pbh(odd, even));
  _mm512_storeu_si512(to, _mm512_permutexvar_epi16(__builtin_bit_cast(__m512i, kInterleaved), halves));
}

/// Writes kPanel inputs of the first panel.
template <BlockFormat kFormat>
SHARDWISE_SHARED void expand_inputs(const Tiles<kFormat>& tiles, int input, BFloat16* to) {
  const std::byte* words = tiles.words(input);
  Vec scale = load_span_scale<kFormat>(tiles.span_scales(input)) * unit_of(kFormat);
  if constexpr (kFormat.has_group_scales && kFormat.groups() > 0) scale *= load(tiles.group_scales(input));
  if constexpr (kFormat.code == Code::E4M3) {
#pragma GCC unroll 4
    for (int done = 0; done < kPanel; done += kFp8InWord, words += kLine, to += ptrdiff_t{kFp8InWord} * kPanel) {
      Vec codes[kFp8InWord];
      load_fp8(words, codes);
      store_pair(to, codes[0] * scale, codes[1] * scale);
      store_pair(to + ptrdiff_t{2} * kPanel, codes[2] * scale, codes[3] * scale);
    }
  } else {
    const Pairs zero = load_zero_pair<kFormat>(tiles.span_scales(input));
#pragma GCC unroll 8
    for (int pair = 0; pair < kPanel / 2; ++pair, to += ptrdiff_t{2} * kPanel) {
      const auto codes = __builtin_bit_cast(Ints, load_pair<kFormat>(words, pair) - zero);
      store_pair(to, __builtin_convertvector(codes << 16 >> 16, Vec) * scale,
                 __builtin_convertvector(codes >> 16, Vec) * scale);
    }
  }
}

/// Writes some inputs of the task's quantised panels as bfloat16 panels.
template <BlockFormat kFormat>
void expand_codes(const LinearTask& task, Range inputs, BFloat16* to) {
  const Tiles<kFormat> all = tiles_of<kFormat>(task);
  const int blocks = ceil_div(inputs.size(), kBlockInputs);
  for (int panel = 0; panel < task.outputs.size() / kPanel; ++panel) {
    const Tiles<kFormat> tiles = all.from_panel(panel);
    for (int k = inputs.begin; k < inputs.end; k += kPanel, to += ptrdiff_t{kPanel} * kPanel) {
      prefetch_inputs<kFormat, kPanel>(tiles.words(k) + bytes_ahead<kFormat>(task, tiles.panel_bytes, k, blocks));
      if (k % kBlockInputs == 0) prefetch_groups<1>(task, tiles, k);
      expand_inputs(tiles, k, to);
    }
  }
}

/// Sums one leaf on vectors, into `sums` [rows][kTaskOutputs].
template <BlockFormat kFormat>
void sum_leaf_of_expanded_pairs(const LinearTask& task, const Leaf& leaf, float* sums) {
  const auto* expanded = widening_scratch<BFloat16Pair>(task);
  std::memset(sums, 0, sizeof(float) * task.in.count * kTaskOutputs);
  for (const Range& run : leaf.runs) {
    for (int k = run.begin; k < run.end; k += kExpandedInputs) {
      const int pairs = min_of(kExpandedInputs, run.end - k) / 2;
      expand_codes<kFormat>(task, {k, k + 2 * pairs}, widening_scratch<BFloat16>(task));
      const Upcoming nothing_new{widening_scratch<std::byte>(task), 0, 0};
      multiply(Product<BFloat16Pair>{task.in.row<float>(0) + k / 2, task.in.stride / 2, expanded,
                                     ptrdiff_t{pairs} * kPanel, pairs, sums, kTaskOutputs, true, nothing_new},
               task.in.count, task.outputs.size() / kPanel);
    }
  }
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
