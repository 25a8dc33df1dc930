#pragma once

// Linear layers. They write one result for each part of `order`, one below the other. With `keeps_order`, all give
// the same bits.

#include "backend/ops.hpp"
#include "cuda/stream.hpp"

namespace shardwise::cuda {

/// The most rows that meet the same weights.
inline int rows_together(Rows in, const Linear& layer) { return layer.has_experts() ? layer.tiles.rows : in.count; }

/// How many tiles of `size` rows a kernel must provide for.
SHARDWISE_SHARED int count_token_tiles(int rows, const Linear& layer, int size) {
  return layer.has_experts() ? layer.tiles.count * ceil_div(layer.tiles.rows, size) : ceil_div(rows, size);
}

/// Whether a float32 product runs as three TF32 products. Only Hopper's tensor cores are sure to be fast enough.
inline bool splits_floats(const Stream& stream, DType dtype, bool keeps_order) {
  return keeps_order && dtype == DType::Float32 && stream.has_warpgroups();
}

/// For a few rows, though they take any number.
void small_m_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order);
void quantized_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order);

/// For more, in a 16-bit type, if the stream has warpgroups.
void wgmma_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order);

/// For more, where that is lacking and the matrix is not quantised. Does nothing, and returns false, if its tiles would
/// leave most of the GPU idle.
bool blocked_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order);

/// Writes rows of a quantised matrix, from `first` on, in the model's type.
void expand_weights(Stream& stream, const Matrix& from, int first, const Matrix& to);

/// Applies the layer's bias, activation and gate to a finished product. `out` may be `product` if not gated.
void linear_epilogue(Stream& stream, Rows product, const Linear& layer, Rows out);

}  // namespace shardwise::cuda
