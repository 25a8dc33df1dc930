#pragma once

// What follows the sums of a kernel that leaves them in shared memory, as [token][output].

#include "cuda/gemm/gemm.cuh"

namespace shardwise::cuda {

struct Corner {
  TokenTile tokens;
  int output;
};

/// For any thread of the block: the bias of one of the tile's outputs.
template <class Tile>
__device__ __forceinline__ typename Tile::T load_bias(const Linear& layer, Corner corner) {
  using T = typename Tile::T;
  const int output =
      min(corner.tokens.weights + corner.output + thread_index() % Tile::kOutputs, layer.weight.outputs - 1);
  return layer.bias != nullptr ? reinterpret_cast<const T*>(layer.bias)[output] : T(0.0F);
}

/// Where sum `i` of a warp's 16 outputs goes, from their first on.
template <int kStride>
__device__ __forceinline__ int place_of_sum(int i) {
  return (i / 4 * 8 + lane_index() % 4 * 2 + i % 2) * kStride + i / 2 % 2 * 8 + lane_index() / 4;
}

template <int kStride, int kTiles>
__device__ __forceinline__ void store_sums(const float (&sums)[kTiles][4], float* to) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) to[place_of_sum<kStride>(i)] = sums[i / 4][i % 4];
}

/// Applies the bias, activation and gate to what `sums(token, row)` gives. A thread has four columns of the result, and
/// `blocks`, at most kBlocks, share the tokens out, of which this is `block`.
template <class Tile, int kBlocks, class Sums>
__device__ __forceinline__ void finish_tile(const Linear& layer, Rows all, Corner corner, const float* biases,
                                            Sums sums, int block = 0, int blocks = 1) {
  constexpr int kAtOnce = kBlocks > 2 ? 2 : 4;  // Tokens.
  const int shift = layer.gated ? 1 : 0;
  const Rows out = all.rows(corner.tokens.first, corner.tokens.count);
  constexpr int kQuads = Tile::kOutputs / 4;
  const int output = (thread_index() << shift) % kQuads * 4 >> shift;
  const int row = shift != 0 ? gate_row(output) : output;
  const int column = (corner.output >> shift) + output;
  const int step = Tile::kSummers / kQuads * blocks << shift;
  if (column >= out.width) return;

#pragma unroll 1
  for (int first = (thread_index() << shift) / kQuads * blocks + block; first < out.count; first += kAtOnce * step) {
    const auto total = [&](int i, int at) {
      return sums(min(first + i * step, out.count - 1), at) + load_float4(biases + at);
    };
    Float4 values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) values[i] = total(i, row);
    if (shift != 0) {
      Float4 ups[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) ups[i] = total(i, row + kGateGroup);
      apply_gate(layer, values, ups);
    } else {
      activate(layer.activation, values);
    }
    const auto store = [&]<class Out>(Out) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * step < out.count) store_float4(out.row<Out>(first + i * step) + column, values[i]);
      }
    };
    out.dtype == DType::Float32 ? store(float{}) : store(typename Tile::T{});
  }
}

}  // namespace shardwise::cuda
