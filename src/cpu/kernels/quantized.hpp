#pragma once

// Products of whole-number codes and WholeInputs. Each span's sum is exact, since 64 products of 16 and 9 bits fit in
// 31, and spans are added in order in float32.

#include "cpu/kernels/codes.hpp"
#include "cpu/kernels/scan.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

/// NaN if any value is.
inline float largest_size(const float* values, int count) {
  Ints top{};
  for (int i = 0; i < count; i += kLanes) {
    const Ints size = load_bytes<Ints>(values + i) & INT32_MAX;
    top = size > top ? size : top;
  }
  return fold(as_floats(top),
              [](Vec a, Vec b) { return __builtin_bit_cast(Ints, a) > __builtin_bit_cast(Ints, b) ? a : b; });
}

inline void make_whole(const float* values, Range run, const Matrix& matrix, int16_t* row) {
  constexpr float kLargest = 32767;
  constexpr float kLeast = 0x1p-80F;     // Keeps the scales of both planes, and their inverses, in range.
  constexpr float kRounder = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  const WholeInputs form = WholeInputs::of(matrix);
  const BlockFormat format = blocks_of(matrix.format);
  const int span = span_inputs(matrix);
  for (int begin = run.begin, end = 0; begin < run.end; begin = end) {
    end = aligned_end(begin, span, run);
    prefetch_pass(values, {begin, end}, run);
    __builtin_prefetch(row + begin + 4 * span, 1);
    const float scale = max_of(largest_size(values + begin, end - begin), kLeast) / kLargest;
    const float inverse = 1 / scale;
    float unit = scale * unit_of(format);
    for (int plane = 0; plane < form.planes; ++plane, unit /= kLargest) {
      int16_t* to = row + plane * form.plane_size();
      Vec sum{};
      for (int i = begin; i < end; i += kLanes) {
        Vec rest = load(values + i) * inverse;
        if (plane > 0) rest = (rest - (rest + kRounder - kRounder)) * kLargest;
        const Vec shifted = rest + kRounder;
        const Shorts whole = __builtin_convertvector(__builtin_bit_cast(Words, shifted), Shorts);
        std::memcpy(to + i, &whole, sizeof(whole));
        sum += shifted - kRounder;
      }
      WholeSpan header{unit, 0};
      if (has_zero_points(format)) header.negated_sum = __builtin_convertvector(splat(-sum_lanes(sum)), Ints)[0];
      std::memcpy(to + form.span_at(begin), &header, sizeof(header));
    }
  }
}

/// Codes of 16 bits without zero points, and a float32 scale for each span. Such tiles are a copy in the cache.
inline constexpr BlockFormat kWideCodes{.bits = 16, .scale = BlockScale::None, .has_group_scales = true};

/// sums[row][output] += the product over `inputs`.
template <BlockFormat kFormat>
struct CodeProduct {
  const LinearTask& task;
  Tiles<kFormat> tiles;
  Range inputs;
  float* sums;
};

/// What stays the same for all blocks of a tile.
struct CodeStrides {
  ptrdiff_t x;
  ptrdiff_t panel_bytes;
  ptrdiff_t scale_bytes;  // Between panels.
  int span;
  float* sums;
};

SHARDWISE_SHARED Pairs splat_pair(const int16_t* x, ptrdiff_t pair) {
  return __builtin_bit_cast(Pairs, Ints{} + load_bytes<int32_t>(x + 2 * pair));
}

/// Adds the products of kPanel inputs of one row. Each word is loaded once, and its pairs share their decoding.
template <BlockFormat kFormat, int kVectors, int kPanels>
SHARDWISE_SHARED void add_pairs(Ints (&sum)[1][kVectors], const int16_t* x, ptrdiff_t, PanelPlaces<kPanels> words) {
  constexpr int kInWord = 16 / kFormat.bits;
#pragma GCC unroll 8
  for (int first = 0; first < kPanel / 2; first += kInWord) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
#pragma GCC unroll 4
      for (int pair = first; pair < first + kInWord; ++pair)
        accumulate(sum[0][v], splat_pair(x, pair), load_pair<kFormat>(words.vector(v, 4), pair));
    }
  }
}

/// The same for several rows.
template <BlockFormat kFormat, int kRows, int kVectors, int kPanels>
  requires(kRows > 1)
SHARDWISE_SHARED void add_pairs(Ints (&sum)[kRows][kVectors], const int16_t* x, ptrdiff_t x_stride,
                                PanelPlaces<kPanels> words) {
  constexpr int kHeld = kRows < kVectors ? 1 : kVectors;  // Registers hold the rows' values or the weights.
#pragma GCC unroll 8
  for (int pair = 0; pair < kPanel / 2; ++pair) {
    // Loads the words again, where g++ would keep them and spill sums.
    if constexpr ((kRows + 2) * kVectors > kAccumulators) {
#pragma GCC unroll 4
      for (const std::byte*& word : words.at) asm("" : "+r"(word));
    }
#pragma GCC unroll 16
    for (int first = 0; first < kVectors; first += kHeld) {
      Pairs weight[kHeld];
#pragma GCC unroll 16
      for (int v = 0; v < kHeld; ++v) weight[v] = load_pair<kFormat>(words.vector(first + v, 4), pair);
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kHeld; ++i)
        accumulate(sum[i / kHeld][first + i % kHeld], splat_pair(x + i / kHeld * x_stride, pair), weight[i % kHeld]);
    }
  }
}

/// Adds some `inputs` of one block. Inlined, it makes g++ keep dozens of addresses on the stack.
template <int kRows, int kPanels, BlockFormat kFormat>
[[gnu::noinline]] void add_block(const CodeStrides& strides, const int16_t* x, const int16_t* headers,
                                 const std::byte* words, const std::byte* scales, Range inputs, ptrdiff_t ahead) {
  constexpr int kVectors = kPanels * kPanelVectors;
  constexpr int kScaleBytes = Tiles<kFormat>::kSpanScaleBytes;
  constexpr bool kHasBlockScales = kFormat.groups() > 0;
  const ptrdiff_t x_stride = strides.x;
  const ptrdiff_t panel_bytes = strides.panel_bytes;
  const ptrdiff_t scale_stride = kHasBlockScales ? panel_bytes : strides.scale_bytes;
  const int span = kHasBlockScales ? kFormat.group : strides.span;
  float* sums = strides.sums;
#pragma GCC unroll 1
  do {
    const int count = kFormat.group == kPanel ? kPanel : aligned_end(inputs.begin, span, inputs) - inputs.begin;
    const PanelPlaces<kPanels> own_scales(scales, scale_stride);
    Ints sum[kRows][kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      // Sums start at what the zero points will add. They may wrap around on their way.
      const Ints zero = load_zero_point<kFormat>(own_scales.vector(i % kVectors, kScaleBytes));
      const auto header = load_bytes<WholeSpan>(headers + i / kVectors * x_stride);
      sum[i / kVectors][i % kVectors] = __builtin_bit_cast(Ints, __builtin_bit_cast(Words, zero) * header.negated_sum);
    }
    const int16_t* end = x + count;
#pragma GCC unroll 1
    do {
      if constexpr (kFormat.bits < 16)
        prefetch_panels<kFormat, kPanel>(PanelPlaces<kPanels>(words + ahead, panel_bytes));
      add_pairs<kFormat>(sum, x, x_stride, PanelPlaces<kPanels>(words, panel_bytes));
      x += kPanel;
      words += kPanel * kPanel * kFormat.bits / 8;
    } while (x != end);

    asm("" : "+r"(sums));  // Or g++ keeps the totals in registers from span to span, and spills others.
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const Vec scale = load_span_scale<kFormat>(own_scales.vector(v, kScaleBytes));
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        float* total = sums + ptrdiff_t{row} * kTaskOutputs + ptrdiff_t{v} * kLanes;
        const Vec both = scale * load_bytes<float>(headers + row * x_stride);
        store(total, fma(__builtin_convertvector(sum[row][v], Vec), both, load(total)));
      }
    }
    inputs.begin += count;
    headers += count / (kPanel / WholeInputs::kHeaderSize);
    scales += ptrdiff_t{kPanel} * kScaleBytes;
  } while ((!kHasBlockScales || kFormat.group != kBlockInputs) && inputs.begin != inputs.end);
}

template <int kRows, int kPanels, BlockFormat kFormat>
void multiply_tile(const CodeProduct<kFormat>& product, int first_row, int first_panel) {
  constexpr int kAhead = (kLanes == 16 ? 16 : 8) / kFormat.bits;
  const LinearTask& task = product.task;
  const WholeInputs form = WholeInputs::of(task.layer.weight);
  const Tiles<kFormat> tiles = product.tiles.from_panel(first_panel);
  const CodeStrides strides{
      .x = task.in.stride,
      .panel_bytes = tiles.panel_bytes,
      .scale_bytes = tiles.span_scale_stride(),
      .span = min_of(kBlockInputs, 1 << tiles.groups.shift),
      .sums = product.sums + ptrdiff_t{first_row} * kTaskOutputs + ptrdiff_t{first_panel} * kPanel};
  const int16_t* first_x = task.in.row<int16_t>(first_row);
  for (int begin = product.inputs.begin, end = 0; begin < product.inputs.end; begin = end) {
    end = aligned_end(begin, kBlockInputs, product.inputs);
    const ptrdiff_t ahead = kFormat.bits < 16 ? bytes_ahead<kFormat>(task, tiles.panel_bytes, begin, kAhead) : 0;
    if constexpr (kFormat.bits < 16) prefetch_groups<kPanels>(task, tiles, begin);
    const auto add = [&](const int16_t* x) __attribute__((always_inline)) {
      add_block<kRows, kPanels, kFormat>(strides, x + begin, x + form.span_at(begin), tiles.words(begin),
                                         tiles.span_scales(begin), {begin, end}, ahead);
    };
    add(first_x);
    if (form.planes > 1) add(first_x + form.plane_size());
  }
}

template <BlockFormat kFormat>
void multiply_codes(const CodeProduct<kFormat>& product) {
  const int rows = product.task.in.count;
  const int tiles = ceil_div(rows, kTileRows);
  for (int tile = 0; tile < tiles; ++tile)
    multiply_rows(product, even_part(rows, tiles, tile), product.task.outputs.size() / kPanel);
}

/// Copies one span of a panel, from `input` on.
template <BlockFormat kFormat>
SHARDWISE_SHARED void widen_span(const Tiles<kFormat>& tiles, int input, int span, std::byte* codes, float* scales) {
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    const std::byte* own_scales = tiles.span_scales(input) + ptrdiff_t{lane} * Tiles<kFormat>::kSpanScaleBytes;
    const Pairs zero = load_zero_pair<kFormat>(own_scales);
    store(scales + lane, load_span_scale<kFormat>(own_scales));
    const std::byte* words = tiles.words(input) + sizeof(uint32_t) * lane;
    std::byte* to = codes + sizeof(uint32_t) * lane;
    for (int done = 0; done < span; done += kPanel, words += kPanel * kPanel * kFormat.bits / 8) {
#pragma GCC unroll 8
      for (int pair = 0; pair < kPanel / 2; ++pair, to += kLine) {
        const Pairs wide = load_pair<kFormat>(words, pair) - zero;
        std::memcpy(to, &wide, sizeof(wide));
      }
    }
  }
}

inline constexpr int kWideBlocks = 3;

/// Copies the blocks that hold `inputs`, up to kWideBlocks, so that many rows share their decoding.
template <BlockFormat kFormat>
Tiles<kWideCodes> widen_codes(const LinearTask& task, Range inputs) {
  constexpr int kCodeBytes = kWideBlocks * kWideCodes.bytes();
  static_assert(kCodeBytes + sizeof(float) * kWideBlocks * kMaxBlockScales <= sizeof(float) * kWidenedInputs);
  auto* codes = widening_scratch<std::byte>(task);
  auto* scales = reinterpret_cast<float*>(codes + ptrdiff_t{kCodeBytes} * kTaskOutputs);
  const int span = kFormat.groups() > 0 ? kFormat.group : span_inputs(task.layer.weight);
  const int first = inputs.begin / kBlockInputs * kBlockInputs;
  const int blocks = ceil_div(inputs.end - first, kBlockInputs);
  const Tiles<kWideCodes> wide{
      codes,
      ptrdiff_t{blocks} * kWideCodes.tile_bytes(),
      first,
      {.data = scales, .count = blocks * kBlockInputs / span, .shift = __builtin_ctz(span), .lead = -first}};
  const Tiles<kFormat> all = tiles_of<kFormat>(task);
  for (int panel = 0; panel < task.outputs.size() / kPanel; ++panel) {
    const Tiles<kFormat> tiles = all.from_panel(panel);
    for (int block = first; block < inputs.end; block += kBlockInputs) {
      prefetch_inputs<kFormat, kBlockInputs>(tiles.tile(block) +
                                             bytes_ahead<kFormat>(task, tiles.panel_bytes, block, blocks));
      prefetch_groups<1>(task, tiles, block);
      for (int input = block; input < block + kBlockInputs; input += span, scales += kPanel) {
        widen_span(tiles, input, span, codes, scales);
        codes += sizeof(int16_t) * kPanel * span;
      }
    }
  }
  return wide;
}

/// Applies group scales that span whole rows.
template <BlockFormat kFormat>
void scale_sums(const LinearTask& task, float* sums) {
  const float* scales = tiles_of<kFormat>(task).group_scales(0);
  for (int row = 0; row < task.in.count; ++row, sums += kTaskOutputs) {
    for (int i = 0; i < task.outputs.size(); i += kLanes) store(sums + i, load(sums + i) * load(scales + i));
  }
}

/// Sums one leaf for the task's rows and outputs, into `sums` [rows][kTaskOutputs].
template <BlockFormat kFormat>
void sum_leaf_of_codes(const LinearTask& task, const Leaf& leaf, float* sums) {
  constexpr bool kHasRowScales = kFormat.has_group_scales && kFormat.groups() > 0;
  const bool scales_rows = kHasRowScales && task.layer.weight.inputs > 0;
  for (int i = task.outputs.begin; scales_rows && i < task.outputs.end; i += kPanel)
    __builtin_prefetch(task.layer.weight.scales.data + i);
  std::memset(sums, 0, sizeof(float) * task.in.count * kTaskOutputs);
  for (const Range& run : leaf.runs) {
    if (task.in.count <= 3 * kTileRows) {
      multiply_codes<kFormat>({task, tiles_of<kFormat>(task), run, sums});
      continue;
    }
    for (Range chunk{run.begin, 0}; chunk.begin < run.end; chunk.begin = chunk.end) {
      chunk.end = min_of((chunk.begin / kBlockInputs + kWideBlocks) * kBlockInputs, run.end);
      multiply_codes<kWideCodes>({task, widen_codes<kFormat>(task, chunk), chunk, sums});
    }
  }
  if (scales_rows) scale_sums<kFormat>(task, sums);
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
