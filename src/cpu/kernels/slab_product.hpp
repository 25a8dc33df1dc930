#pragma once

// Products of many rows on AMX. Inputs lie slab by slab, so that a tile of them is one run of memory. A task has many
// outputs, and brings their weights into the first-level cache as bfloat16 tiles, two panels at a time.
//
// A source of weights has kParts bfloat16 values for each, which add up to it. The inputs have as many. Of two parts'
// four products, low by low is left out.

#include "cpu/kernels/amx_product.hpp"
#include "cpu/kernels/scan.hpp"

namespace shardwise::cpu::amx {

static_assert(kSlabInputs == kSlab);

/// Two panels' weights for one slab: a tile for each part and panel.
template <int kParts>
struct SlabTiles {
  BFloat16 parts[kParts][2][kSlab * kPanel];
};

/// Writes one row of slab inputs.
inline void make_slabs(const float* values, int count, int parts, float* to, ptrdiff_t block_stride) {
  for (int k = 0; k < count; k += kSlab, to += block_stride) {
    for (int i = 0; i < kSlab; i += kLanes) __builtin_prefetch(values + k + i + kValuesAhead);
    for (int part = 0; part < parts; ++part) __builtin_prefetch(to + ptrdiff_t{parts + part} * kLanes, 1);  // Next row.
    const Vec first = load(values + k);
    const Vec second = k + kLanes < count ? load(values + k + kLanes) : Vec{};
    store(to, as_floats(_mm512_cvtne2ps_pbh(second, first)));
    if (parts == 1) continue;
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

/// Writes one or two panels' tiles for the slabs that `inputs` touch. Zeros stand in for all other weights.
template <class Source>
void write_tiles(const Source& source, Range panels, Range inputs, SlabTiles<Source::kParts>* to,
                 Trickle<2>& upcoming) {
  constexpr int kHalfSlab = kPanel * kPanel;
  for (int first = inputs.begin / kSlab * kSlab; first < inputs.end; first += kSlab, ++to) {
    for (int piece = 0; piece < 4; ++piece) {
      const int k = first + piece / 2 * kPanel;
      BFloat16* parts[Source::kParts];
      for (int part = 0; part < Source::kParts; ++part)
        parts[part] = to->parts[part][piece % 2] + piece / 2 * kHalfSlab;
      upcoming.fetch();
      if (piece % 2 < panels.size() && inputs.contains(k)) {
        source.write(panels.begin + piece % 2, k, parts);
      } else {
        for (BFloat16* part : parts) std::memset(part, 0, sizeof(BFloat16) * kHalfSlab);
      }
    }
  }
}

/// Some slabs of two panels, for the rows that start at `x`.
template <int kParts>
struct SlabPass {
  const float* x;
  ptrdiff_t block_stride;
  const SlabTiles<kParts>* weights;
  int slabs;
  float* sums;
  bool resume;
  Trickle<2> next_weights;
  Trickle<1> next_inputs;
};

/// Leaves `pass` at the rows that follow.
template <int kRowTiles, int kParts>
void multiply_slabs(SlabPass<kParts>& pass) {
  constexpr ptrdiff_t kSumBytes = sizeof(float) * kTaskOutputs;
  constexpr int kTileFloats = kAmxRows * kParts * kLanes;  // Of inputs.
  SlabPass<kParts> at = pass;
  const auto sums = [&](int tile) { return at.sums + tile / 2 * kAmxRows * kTaskOutputs + tile % 2 * kPanel; };
  // Each turn after a slab's first replaces one operand and keeps the other.
  const auto turn = [&]<bool kNewInputs, bool kNewWeights>(const float* x, const BFloat16* weights)
                        __attribute__((always_inline)) {
                          for_each_constant<2 * kRowTiles>([&]<int kTile>() __attribute__((always_inline)) {
                            constexpr int kDown = kTile / 2;
                            constexpr int kAcross = kTile % 2;
                            if (kNewInputs && kAcross == 0)
                              stream_tile<kFirstInputs + kDown>(x + kDown * kTileFloats, kParts * kTileBytes);
                            if (kNewWeights && kDown == 0)
                              load_tile<kFirstWeights + kAcross>(weights + kAcross * kSlab * kPanel, kTileBytes);
                            multiply_tiles<kTile, kFirstInputs + kDown, kFirstWeights + kAcross>();
                          });
                        };

  for_each_constant<2 * kRowTiles>(
      [&]<int kTile>() { at.resume ? load_tile<kTile>(sums(kTile), kSumBytes) : clear_tile<kTile>(); });
  const float* x = at.x;
  for (const auto* slab = at.weights; slab < at.weights + at.slabs; ++slab, x += at.block_stride) {
    turn.template operator()<true, true>(x + (kParts - 1) * kLanes, slab->parts[0][0]);
    at.next_weights.fetch();
    if constexpr (kParts == 2) turn.template operator()<true, false>(x, nullptr);
    at.next_inputs.fetch();
    if constexpr (kParts == 2) turn.template operator()<false, true>(nullptr, slab->parts[1][0]);
  }
  for_each_constant<2 * kRowTiles>([&]<int kTile>() { store_tile<kTile>(sums(kTile), kSumBytes); });
  at.x += kRowTiles * kTileFloats;
  at.sums += kRowTiles * kAmxRows * kTaskOutputs;
  pass = at;
}

/// Adds a run of inputs to the sums, which lie as [outputs / kTaskOutputs][kTaskRows][kTaskOutputs]. A chunk's inputs
/// stay in the second-level cache for all panels, and two panels' weights in the first for all rows.
template <class Source>
void sum_slab_run(const LinearTask& task, Range run, bool resume) {
  constexpr int kParts = Source::kParts;
  constexpr int kMostSlabs = sizeof(float) * (kLinearScratch - 4 * kSumsSize) / sizeof(SlabTiles<kParts>);
  const Source source(task);
  const Matrix own = task.layer.weight.rows(task.outputs.begin, task.outputs.size());
  const auto panel_bytes = static_cast<ptrdiff_t>(kPanel * own.row_bytes());
  const int rows = task.in.count;
  const int panels = own.outputs / kPanel;
  const int passes = ceil_div(rows, 2 * kAmxRows);
  auto* tiles = widening_scratch<SlabTiles<kParts>>(task);
  // A single pass waits for memory. It prefetches while it writes tiles too, and in shorter turns.
  const int depth = (passes == 1 ? kMostSlabs / 2 : kMostSlabs) * kSlab;
  const int slab_lines = ceil_div(Source::kSlabBytes, kLine);
  const int early_lines = passes == 1 ? slab_lines / 8 : 0;
  const int late_lines = ceil_div(slab_lines - 4 * early_lines, passes);
  const bool has_all_rows = task.block_stride == rows * task.in.stride;  // So its inputs have no gaps.
  const int input_lines =
      has_all_rows && passes > 2 && panels > 4 ? ceil_div(kParts * rows, passes * ceil_div(panels, 2)) : 0;

  for (int k = run.begin / kSlab * kSlab; k < run.end; k += depth, resume = true) {
    const Range inputs{max_of(k, run.begin), min_of(k + depth, run.end)};
    const int slabs = ceil_div(inputs.end - k, kSlab);
    const int next_k = inputs.end < own.inputs ? inputs.end : 0;
    const float* x = task.in.row<float>(0);
    Trickle<1> next_inputs{reinterpret_cast<const std::byte*>(x + next_k / kSlab * task.block_stride), 0, input_lines};
    for (int panel = 0; panel < panels; panel += 2) {
      const bool turns = panel + 2 >= panels;
      const int next_panel = !turns ? panel + 2 : next_k == 0 ? panels : 0;
      const ptrdiff_t next_slab = (turns ? next_k : k) / kSlab;
      Trickle<2> next_weights{own.data + next_panel * panel_bytes + next_slab * Source::kSlabBytes, panel_bytes,
                              early_lines};
      write_tiles(source, {panel, min_of(panel + 2, panels)}, inputs, tiles, next_weights);
      next_weights.lines = late_lines;
      float* sums = task.scratch + panel * kPanel / kTaskOutputs * kSumsSize + panel * kPanel % kTaskOutputs;
      SlabPass<kParts> pass{
          x + k / kSlab * task.block_stride, task.block_stride, tiles, slabs, sums, resume, next_weights, next_inputs};
      for (int left = rows; left > 0; left -= 2 * kAmxRows)
        (left > kAmxRows ? multiply_slabs<2, kParts> : multiply_slabs<1, kParts>)(pass);
      next_inputs = pass.next_inputs;
    }
  }
}

using SlabSummer = void (*)(const LinearTask& task, Range run, bool resume);

/// Sums some leaves as one chain, which makes runs as long as they can be.
inline void sum_slab_leaves(const LinearTask& task, const Leaf* leaves, int count, SlabSummer sum_run) {
  bool resume = false;
  for (int side = 0; side < 2; ++side) {
    for (int index = 0; index < count;) {
      Range run = leaves[index++].runs[side];
      while (index < count && leaves[index].runs[side].begin == run.end) run.end = leaves[index++].runs[side].end;
      if (run.size() == 0) continue;
      sum_run(task, run, resume);
      resume = true;
    }
  }
  if (!resume) std::memset(task.scratch, 0, sizeof(float) * kTaskRows * kSlabOutputs);
}

}  // namespace shardwise::cpu::amx
