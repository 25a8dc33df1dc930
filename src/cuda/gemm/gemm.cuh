#pragma once

// What the kernels that give each other's bits have in common: how a leaf is cut, and what follows the sums.

#include "cuda/gemm/launchers.hpp"
#include "cuda/kernels/activation.cuh"
#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {

inline constexpr int kMaxGridY = 65535;
inline constexpr int kPieces = 4;  // Of 16 bytes, in a slab.

/// A leaf as a list of slabs: 64 bytes of a row, of which four neighbouring threads take a piece each.
template <class T>
class Slabs {
 public:
  static constexpr int kWidth = kPieces * sizeof(uint4) / sizeof(T);

  __device__ explicit Slabs(const Leaf& leaf)
      : first_(leaf.runs[0]), second_(leaf.runs[1]), first_count_(ceil_div(first_.size(), kWidth)) {}

  __device__ int count() const { return first_count_ + ceil_div(second_.size(), kWidth); }

  /// This thread's first column in a slab.
  __device__ int column(int slab) const {
    const int start = slab < first_count_ ? first_.begin : second_.begin - first_count_ * kWidth;
    return start + slab * kWidth + thread_index() % kPieces * (kWidth / kPieces);
  }

  __device__ bool present(int slab) const { return column(slab) < (slab < first_count_ ? first_.end : second_.end); }

 private:
  Range first_;
  Range second_;
  int first_count_;
};

/// Starts a product's kernel. The first product of some experts holds later kernels back until the routing is done, so
/// that those can read it, and fetch their weights, before they wait.
__device__ __forceinline__ void begin_product(const Linear& layer) {
  if (layer.has_experts() && !layer.tiles.are_used) pdl_wait();
  pdl_launch_dependents();
}

/// The tokens that a block takes, which may be none, and the first row of their weights.
struct TokenTile {
  int first;
  int count;
  int weights;

  /// With `reads_ahead` the whole block must call it, and tiles that are used already are read without a wait.
  __device__ TokenTile(const Linear& layer, int rows, int index, int size, bool reads_ahead = false)
      : first(index * size), count(min(size, rows - first)), weights(0) {
    if (!layer.has_experts()) return;
    const int parts = ceil_div(layer.tiles.rows, size);
    const ExpertTile* listed = layer.tiles.tiles + index / parts;
    const ExpertTile tile = reads_ahead && layer.tiles.are_used ? read_ahead(listed) : (pdl_wait(), *listed);
    first = tile.first + index % parts * size;
    count = min(size, tile.first + tile.count - first);
    weights = tile.expert * layer.outputs_each;
  }

 private:
  // L1 may still have the last layer's. One request a block goes to L2: one a warp took 5 us more, all for one line.
  static __device__ __forceinline__ ExpertTile read_ahead(const ExpertTile* listed) {
    __shared__ int words[3];
    if (thread_index() < 3) words[thread_index()] = __ldcg(reinterpret_cast<const int*>(listed) + thread_index());
    __syncthreads();
    return {words[0], words[1], words[2]};
  }
};

/// The column that result `index` of a band of the matrix goes to.
__device__ __forceinline__ int result_column(const Linear& layer, int first_output, int index) {
  return (layer.gated ? first_output / 2 : first_output) + index;
}

/// Stores one result of a band, `offset` elements after `to`. `total` gives the sum and bias of a row of that band.
template <class T, class Total>
__device__ __forceinline__ void store_result(const Linear& layer, int index, Total total, std::byte* to, DType dtype,
                                             ptrdiff_t offset) {
  __builtin_assume(__isGlobal(to));
  float value = total(layer.gated ? gate_row(index) : index);
  if (layer.gate_limit > 0) value = limited_gate(value, layer.gate_limit);
  if (layer.activation != Activation::None) value = activate(layer.activation, value);
  if (layer.gated) {
    const float up = total(gate_row(index) + kGateGroup);
    value *= layer.gate_limit > 0 ? limited_up(up, layer.gate_limit, layer.up_offset) : up;
  }
  if (dtype == DType::Float32) {
    reinterpret_cast<float*>(to)[offset] = value;
  } else {
    reinterpret_cast<T*>(to)[offset] = T(value);
  }
}

/// The same into the row `out`, if that has a column for it.
template <class T, class Total>
__device__ __forceinline__ void write_result(const Linear& layer, int first_output, int index, Total total, Rows out) {
  const int column = result_column(layer, first_output, index);
  if (column < out.width) store_result<T>(layer, index, total, out.data, out.dtype, column);
}

}  // namespace shardwise::cuda
