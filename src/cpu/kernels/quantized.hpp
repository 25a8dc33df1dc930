#pragma once

// Products of quantised weights and WholeInputs. Each group's sum is exact, and groups are added in order in float32.

#include "cpu/kernels/product.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

static_assert(kPanel == kTileBlocks);

/// Where the group that holds `input` ends, or the run if that is earlier.
SHARDWISE_SHARED int end_of_group(int input, int group, Range run) {
  return min_of((input | (group - 1)) + 1, run.end);
}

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
  const int group = blocks_of(matrix.format).group;
  for (int begin = run.begin, end = 0; begin < run.end; begin = end) {
    end = end_of_group(begin, group, run);
    const float scale = max_of(largest_size(values + begin, end - begin), kLeast) / kLargest;
    const float inverse = 1 / scale;
    for (int i = begin; i < end; i += kLanes) {
      Vec rest = load(values + i) * inverse;
      float unit = scale;
      for (int plane = 0; plane < form.planes; ++plane, unit /= kLargest) {
        int16_t* to = row + plane * form.plane_size();
        const Vec shifted = rest + kRounder;
        const Shorts whole = __builtin_convertvector(__builtin_bit_cast(Words, shifted), Shorts);
        std::memcpy(to + i, &whole, sizeof(whole));
        std::memcpy(to + form.scale_of(i), &unit, sizeof(unit));
        rest = (rest - (shifted - kRounder)) * kLargest;
      }
    }
  }
}

/// Pair `pair` of some rows of a tile, counted from the word at `words`.
template <int kBits>
SHARDWISE_SHARED Pairs load_pair(const std::byte* words, int pair) {
  constexpr int kInWord = 16 / kBits;
  const auto codes = load_bytes<Pairs>(words + ptrdiff_t{pair / kInWord} * kLine);
  return codes << (16 - kBits - pair % kInWord * kBits) >> (16 - kBits);
}

/// The tiles of some panels.
template <BlockFormat kFormat>
struct Tiles {
  const std::byte* data;
  ptrdiff_t panel_bytes;
  int first_input;

  SHARDWISE_SHARED const std::byte* tile(int input) const {
    return data + ptrdiff_t{(input - first_input) >> 6} * kFormat.tile_bytes();
  }
  SHARDWISE_SHARED const std::byte* words(int input) const {
    return tile(input) + ptrdiff_t{input & (kBlockInputs - 1)} * kPanel * kFormat.bits / 8;
  }
  SHARDWISE_SHARED const std::byte* scales(int input) const {
    return tile(input) + kFormat.tile_scales() +
           sizeof(BFloat16) * kPanel * ((input & (kBlockInputs - 1)) / kFormat.group);
  }
  static_assert(kBlockInputs == 1 << 6);
};

template <BlockFormat kFormat>
Tiles<kFormat> tiles_of(const LinearTask& task) {
  const Matrix& matrix = task.layer.weight;
  return {matrix.data + task.outputs.begin * matrix.row_bytes(), static_cast<ptrdiff_t>(kPanel * matrix.row_bytes()),
          0};
}

/// Bytes from an input's tile to the one that is due `blocks` later. After a panel's last come the next task's panels.
template <BlockFormat kFormat>
SHARDWISE_SHARED ptrdiff_t bytes_ahead(const LinearTask& task, ptrdiff_t panel_bytes, int input, int blocks) {
  const ptrdiff_t ahead = ptrdiff_t{blocks} * kFormat.tile_bytes();
  const bool turns = input + blocks * kBlockInputs >= task.layer.weight.inputs;
  return turns ? ahead + (task.outputs.size() / kPanel - 1) * panel_bytes : ahead;
}

/// Prefetches as much as `inputs` take of a panel, scales included.
template <BlockFormat kFormat, int kInputs>
SHARDWISE_SHARED void prefetch_inputs(const std::byte* from) {
  constexpr int kBytes = kFormat.tile_bytes() * kInputs / kBlockInputs;
#pragma GCC unroll 17
  for (int at = 0; at < kBytes; at += kLine) __builtin_prefetch(from + at, 0, 2);
}

/// sums[row][output] += the product over `inputs`. Tiles of 16-bit codes are a copy in the cache.
template <BlockFormat kFormat>
struct CodeProduct {
  const LinearTask& task;
  Tiles<kFormat> tiles;
  Range inputs;
  float* sums;
};

/// What stays the same for all groups of a tile.
struct CodeStrides {
  ptrdiff_t x;
  ptrdiff_t panel_bytes;
  float* sums;
};

/// Adds `count` inputs of one group. Inlined, it makes g++ keep dozens of addresses on the stack.
template <int kRows, int kPanels, BlockFormat kFormat>
[[gnu::noinline]] void add_group(const CodeStrides& strides, const int16_t* x, const int16_t* x_scale,
                                 const std::byte* words, const std::byte* scales, int count, ptrdiff_t ahead) {
  constexpr int kVectors = kPanels * kPanelVectors;
  constexpr int kPairs = kPanel / 2;  // In one turn of the loop.
  const auto [x_stride, panel_bytes, sums] = strides;
  const auto of_vector = [stride = panel_bytes](const std::byte* first, int v,
                                                int bytes) __attribute__((always_inline)) {
    return first + v / kPanelVectors * stride + ptrdiff_t{v % kPanelVectors} * kLanes * bytes;
  };
  Ints sum[kRows][kVectors] = {};
  const int16_t* end = x + count;
#pragma GCC unroll 1
  do {
    if constexpr (kFormat.bits < 16) {
#pragma GCC unroll 4
      for (int panel = 0; panel < kPanels; ++panel)
        prefetch_inputs<kFormat, 2 * kPairs>(words + panel * panel_bytes + ahead);
    }
#pragma GCC unroll 8
    for (int pair = 0; pair < kPairs; ++pair) {
      Pairs weight[kVectors];
      asm("" : "+r"(words));  // Loads the word again, where g++ would keep it and spill sums.
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) weight[v] = load_pair<kFormat.bits>(of_vector(words, v, 4), pair);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        const auto value =
            __builtin_bit_cast(Pairs, Ints{} + load_bytes<int32_t>(x + row * x_stride + ptrdiff_t{2} * pair));
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) accumulate(sum[row][v], value, weight[v]);
      }
    }
    x += ptrdiff_t{2} * kPairs;
    words += 2 * kPairs * kPanel * kFormat.bits / 8;
  } while (x != end);

#pragma GCC unroll 16
  for (int v = 0; v < kVectors; ++v) {
    const Vec scale = load(reinterpret_cast<const BFloat16*>(of_vector(scales, v, 2)));
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      float* total = sums + ptrdiff_t{row} * kTaskOutputs + ptrdiff_t{v} * kLanes;
      const Vec both = scale * load_bytes<float>(x_scale + row * x_stride);
      store(total, fma(__builtin_convertvector(sum[row][v], Vec), both, load(total)));
    }
  }
}

template <int kRows, int kPanels, BlockFormat kFormat>
void multiply_tile(const CodeProduct<kFormat>& product, int first_row, int first_panel) {
  constexpr int kAhead = 16 / kFormat.bits;
  const LinearTask& task = product.task;
  const WholeInputs form = WholeInputs::of(task.layer.weight);
  Tiles<kFormat> tiles = product.tiles;
  tiles.data += first_panel * tiles.panel_bytes;
  const CodeStrides strides{task.in.stride, tiles.panel_bytes,
                            product.sums + ptrdiff_t{first_row} * kTaskOutputs + ptrdiff_t{first_panel} * kPanel};
  const int16_t* first_x = task.in.row<int16_t>(first_row);
  for (int begin = product.inputs.begin, end = 0; begin < product.inputs.end; begin = end) {
    end = end_of_group(begin, kFormat.group, product.inputs);
    const ptrdiff_t ahead = kFormat.bits < 16 ? bytes_ahead<kFormat>(task, tiles.panel_bytes, begin, kAhead) : 0;
    const auto add = [&](const int16_t* x) __attribute__((always_inline)) {
      add_group<kRows, kPanels, kFormat>(strides, x + begin, x + form.scale_of(begin), tiles.words(begin),
                                         tiles.scales(begin), end - begin, ahead);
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

/// Copies the blocks that hold `inputs` with 16 bits a code, so that many rows share the shifts.
template <BlockFormat kFormat, BlockFormat kWide = BlockFormat{16, kFormat.group}>
Tiles<kWide> widen_codes(const LinearTask& task, Range inputs, std::byte* to) {
  const Tiles<kFormat> tiles = tiles_of<kFormat>(task);
  const int first = inputs.begin / kBlockInputs * kBlockInputs;
  const int blocks = ceil_div(inputs.end - first, kBlockInputs);
  const Tiles<kWide> wide{to, ptrdiff_t{blocks} * kWide.tile_bytes(), first};
  for (int panel = 0; panel < task.outputs.size() / kPanel; ++panel) {
    for (int input = first; input < inputs.end; input += kBlockInputs, to += kWide.tile_bytes()) {
      const std::byte* tile = tiles.tile(input) + panel * tiles.panel_bytes;
      prefetch_inputs<kFormat, kBlockInputs>(tile + bytes_ahead<kFormat>(task, tiles.panel_bytes, input, blocks));
#pragma GCC unroll 32
      for (int pair = 0; pair < kBlockInputs / 2; ++pair) {
        for (int at = 0; at < kLine; at += sizeof(Pairs)) {
          const Pairs codes = load_pair<kFormat.bits>(tile + at, pair);
          std::memcpy(to + ptrdiff_t{pair} * kLine + at, &codes, sizeof(codes));
        }
      }
      std::memcpy(to + kWide.tile_scales(), tile + kFormat.tile_scales(), kFormat.tile_bytes() - kFormat.tile_scales());
    }
  }
  return wide;
}

/// Sums one leaf for the task's rows and outputs, into `sums` [rows][kTaskOutputs].
template <BlockFormat kFormat>
void sum_leaf_of_codes(const LinearTask& task, const Leaf& leaf, float* sums) {
  constexpr int kChunk = 3 * kBlockInputs;
  constexpr BlockFormat kWide{16, kFormat.group};
  static_assert(kChunk / kBlockInputs * kWide.bytes() <= sizeof(float) * kWidenedInputs);
  std::memset(sums, 0, sizeof(float) * task.in.count * kTaskOutputs);
  for (const Range& run : leaf.runs) {
    if (task.in.count <= 3 * kTileRows) {
      multiply_codes<kFormat>({task, tiles_of<kFormat>(task), run, sums});
      continue;
    }
    for (Range chunk{run.begin, 0}; chunk.begin < run.end; chunk.begin = chunk.end) {
      chunk.end = min_of(chunk.begin / kBlockInputs * kBlockInputs + kChunk, run.end);
      multiply_codes<kWide>({task, widen_codes<kFormat>(task, chunk, widening_scratch<std::byte>(task)), chunk, sums});
    }
  }
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
