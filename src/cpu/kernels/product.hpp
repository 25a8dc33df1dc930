#pragma once

// The one matrix product of the CPU back end. Linear layers and both halves of attention use it.

#include "cpu/kernels.hpp"
#include "cpu/kernels/simd.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

inline constexpr int kPanelVectors = kPanel / kLanes;
inline constexpr int kTileRows = min_of(6, kAccumulators / kPanelVectors);
inline constexpr int kGroup = 4;  // Inputs in one turn of the innermost loop.
inline constexpr int kLine = 64;

inline constexpr ptrdiff_t kSumsSize = ptrdiff_t{kTaskRows} * kTaskOutputs;

/// The part of a linear task's scratch that follows the sums.
template <class T>
SHARDWISE_SHARED T* widening_scratch(const LinearTask& task) {
  return reinterpret_cast<T*>(task.scratch + 4 * kSumsSize);
}

/// A product over pairs counts each pair as one input.
template <class Weight>
inline constexpr int kInputsIn = 1;
template <>
inline constexpr int kInputsIn<BFloat16Pair> = 2;

/// How far a single pass over weights prefetches. Xeons need a long way to reach their bandwidth, which costs Zen 3 a
/// tenth of its own.
SHARDWISE_SHARED int stream_bytes(int rows) {
#ifdef __AVX512F__
  if (kHasTiles || __builtin_cpu_is("intel")) return 4096;
#endif
  return 384 * rows;
}

/// Panels that the product after this one will read, with as many inputs. This one brings them into the cache.
struct Upcoming {
  const std::byte* data;
  ptrdiff_t panel_bytes;
  int group_bytes;  // What kGroup inputs of a panel take.

  template <class Weight>
  SHARDWISE_SHARED static Upcoming at(const Weight* weights, ptrdiff_t panel_stride) {
    constexpr int kBytes = sizeof(Weight);
    return {reinterpret_cast<const std::byte*>(weights), panel_stride * kBytes, kGroup * kPanel * kBytes};
  }

  /// Prefetches what goes with one group of inputs, and moves on.
  template <int kPanels, int kFetches, int kLocality = 2>
  SHARDWISE_SHARED void fetch() {
#pragma GCC unroll 16
    for (int i = 0; i < kPanels * kFetches; ++i) {
      __builtin_prefetch(data + i / kFetches * panel_bytes + ptrdiff_t{i % kFetches} * kLine, 0, kLocality);
    }
    data += group_bytes;
  }
};

/// The same for weights that are read once, and soon. They go straight to the first-level cache.
struct UpcomingPass : Upcoming {
  template <int kPanels, int kFetches>
  SHARDWISE_SHARED void fetch() {
    Upcoming::fetch<kPanels, kFetches, 3>();
  }
};

/// Upcoming weights, and the next tile's inputs too, whose rows have no gaps.
struct UpcomingBlock : Upcoming {
  const float* inputs = nullptr;

  template <int kPanels, int kFetches>
  SHARDWISE_SHARED void fetch() {
    Upcoming::fetch<kPanels, kFetches>();
    for (int i = 0; i < kTileRows * kGroup; i += kLine / sizeof(float)) __builtin_prefetch(inputs + i);
    inputs += ptrdiff_t{kTileRows} * kGroup;
  }
};

/// For memory that is wanted whole. It is fetched as kFetches streams, each in the order of its addresses,
/// which lets the hardware run ahead. One stream alone gets only four fifths of the bandwidth.
struct UpcomingStreams {
  const std::byte* data;
  ptrdiff_t panel_bytes;  // How far one panel's work takes each stream.
  ptrdiff_t stream_bytes;

  template <int kPanels, int kFetches>
  SHARDWISE_SHARED void fetch() {
#pragma GCC unroll 16
    for (int i = 0; i < kPanels * kFetches; ++i) {
      __builtin_prefetch(data + i % kFetches * stream_bytes + ptrdiff_t{i / kFetches} * kLine, 0, kHasTiles ? 3 : 2);
    }
    data += ptrdiff_t{kPanels} * kLine;
  }
};

/// sums[row][output] (+)= the sum over k < depth of x[row][k] * weights[output's panel][k][output's lane].
/// It prefetches up to kFetches lines of each panel for a group of inputs.
template <class Weight, int kFetches = sizeof(Weight), class Ahead = Upcoming>
struct Product {
  const float* x;
  ptrdiff_t x_stride;
  const Weight* weights;
  ptrdiff_t panel_stride;
  int depth;
  float* sums;
  ptrdiff_t sum_stride;
  bool resume;  // Continue from `sums` instead of from zero.
  Ahead upcoming;

  template <int kOtherFetches, class Other>
  SHARDWISE_SHARED Product<Weight, kOtherFetches, Other> fetching(Other other) const {
    return {x, x_stride, weights, panel_stride, depth, sums, sum_stride, resume, other};
  }
};

/// Keeps kRows x kPanels panels of sums in registers for the whole depth.
template <int kRows, int kPanels, class Weight, int kFetches, class Ahead>
void multiply_tile(const Product<Weight, kFetches, Ahead>& product, int first_row, int first_panel) {
  constexpr int kVectors = kPanels * kPanelVectors;
  const ptrdiff_t x_stride = product.x_stride;
  const ptrdiff_t panel_stride = product.panel_stride;
  const ptrdiff_t sum_stride = product.sum_stride;
  const float* x = product.x + first_row * x_stride;
  const Weight* weights = product.weights + first_panel * panel_stride;
  float* sums = product.sums + first_row * sum_stride + ptrdiff_t{first_panel} * kPanel;
  Ahead upcoming = product.upcoming;
  upcoming.data += first_panel * upcoming.panel_bytes;

  Vec sum[kRows][kVectors];
#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    const float* saved = sums + i / kVectors * sum_stride + ptrdiff_t{i % kVectors} * kLanes;
    sum[i / kVectors][i % kVectors] = product.resume ? load(saved) : Vec{};
  }

  const auto step = [&]() __attribute__((always_inline)) {
    // Three rows by four vectors leave four of AVX2's registers. They hold the rows' values and one weight at a time.
    constexpr int kHeld = kRows * kVectors == kAccumulators && kRows < kVectors ? 1 : kVectors;
#pragma GCC unroll 16
    for (int first = 0; first < kVectors; first += kHeld) {
      Vec weight[kHeld];
#pragma GCC unroll 16
      for (int v = first; v < first + kHeld; ++v) {
        weight[v - first] = load(weights + v / kPanelVectors * panel_stride + v % kPanelVectors * kLanes);
      }
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        const Vec value = splat(x[row * x_stride]);
#pragma GCC unroll 16
        for (int v = 0; v < kHeld; ++v) {
          if constexpr (kInputsIn<Weight> == 2) {
            accumulate_pairs(sum[row][first + v], value, weight[v]);
          } else {
            accumulate(sum[row][first + v], value, weight[v]);
          }
        }
      }
    }
    ++x;
    weights += kPanel;
  };
  int left = product.depth;
  for (; left >= kGroup; left -= kGroup) {
    upcoming.template fetch<kPanels, kFetches>();
#pragma GCC unroll 4
    for (int i = 0; i < kGroup; ++i) step();
  }
#pragma GCC unroll 1
  for (; left > 0; --left) step();

#pragma GCC unroll 24
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(sums + i / kVectors * sum_stride + ptrdiff_t{i % kVectors} * kLanes, sum[i / kVectors][i % kVectors]);
  }
}

/// Covers `panels` with the widest tiles that fit the registers.
template <int kRows, int kPanels = 4, class AnyProduct>
void multiply_panels(const AnyProduct& product, int first_row, Range panels) {
  if constexpr (kRows * kPanels * kPanelVectors <= kAccumulators) {
    for (; panels.size() >= kPanels; panels.begin += kPanels) {
      multiply_tile<kRows, kPanels>(product, first_row, panels.begin);
    }
  }
  if constexpr (kPanels > 1) multiply_panels<kRows, kPanels / 2>(product, first_row, panels);
}

template <int kRows = kTileRows, class AnyProduct>
void multiply_rows(const AnyProduct& product, Range rows, int panels) {
  if (rows.size() == kRows) {
    multiply_panels<kRows>(product, rows.begin, {0, panels});
  } else if constexpr (kRows > 1) {
    multiply_rows<kRows - 1>(product, rows, panels);
  }
}

/// The tiles share the prefetching out, so that memory is busy for as long as the arithmetic lasts.
template <class Weight, int kFetches = sizeof(Weight), class Ahead = Upcoming>
void multiply(Product<Weight, kFetches, Ahead> product, int rows, int panels) {
  const int tiles = ceil_div(rows, kTileRows);
  product.upcoming.group_bytes = ceil_div(product.upcoming.group_bytes, tiles);
  for (int tile = 0, first = 0; tile < tiles; ++tile) {
    const int count = (rows + tile) / tiles;
    if constexpr (requires { product.upcoming.inputs; })
      product.upcoming.inputs = product.x + (first + count) * product.x_stride;
    multiply_rows(product, {first, first + count}, panels);
    product.upcoming.data += ptrdiff_t{product.depth / kGroup} * product.upcoming.group_bytes;
    first += count;
  }
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
