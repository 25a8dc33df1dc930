#pragma once

// Linear layers. They write one result for each part of `order`, one below the other. With `keeps_order`, all give
// the same bits.

#include <span>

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
void plain_quantized_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out);

/// For a lone row, a matrix that is not quantised, and tensor cores. The first adds to a float32 row. The second does
/// an update that has nothing to add, and multiplies its normed row.
inline constexpr int kMaxNormedRow = 2048;  // A wider one gains nothing.
void add_row_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows sums);
void normed_row_gemm(Stream& stream, const ResidualUpdate& update, const Linear& layer, const SumOrder& order,
                     Rows out);

/// For quantised weights on tensor cores, in orders of their own: one for a lone row, and one for tens of rows where
/// the stream has no warpgroups. That uses as much of `scratch` as helps.
void quantized_gemv(Stream& stream, Rows in, const Linear& layer, Rows out);
void mma_quantized_gemm(Stream& stream, Rows in, const Linear& layer, Rows out, std::span<std::byte> scratch);

/// For more, in a 16-bit type, if the stream has warpgroups. Without `keeps_order`, the second takes only leaves that
/// cut all of the inputs, in order and between blocks.
void wgmma_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order);
void wgmma_quantized_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out,
                          bool keeps_order);

/// For enough rows to give every multiprocessor a tile, likewise. One that `adds` does so to a float32 `out`. The
/// second keeps the order, but does nothing and returns false unless it has all leaves, in whole slabs. An expert's
/// tiles may have up to kPersistentTokens, and half as many there.
inline constexpr int kPersistentTokens = 256;
void persistent_gemm(Stream& stream, Rows in, const Linear& layer, Rows out, bool adds);
bool persistent_ordered_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool adds);

/// For more, where warpgroups are lacking and the matrix is not quantised. Does nothing, and returns false, if its
/// tiles would leave most of the GPU idle.
bool blocked_gemm(Stream& stream, Rows in, const Linear& layer, const SumOrder& order, Rows out, bool keeps_order);

/// A product's inputs in E4M3, each row divided by a power of two of its own. Each 32 lie in the order in which tensor
/// cores meet a tile's codes, and the last 32 are filled up with zeros.
struct Fp8Inputs {
  std::byte* codes = nullptr;
  float* scales = nullptr;
  int count = 0;
  int width = 0;  // With the zeros.
};

/// `scratch` has ScratchBytes::fp8_inputs.
inline Fp8Inputs place_fp8_inputs(Rows in, std::byte* scratch) {
  const int width = round_up(in.width, 32);
  return {scratch, reinterpret_cast<float*>(scratch + size_t{1} * in.count * width), in.count, width};
}

void round_to_fp8(Stream& stream, Rows in, const Fp8Inputs& out);

/// Whether it has 16-bit results, a norm, at most one bias, and nothing else. Only these may go to update_many_rows and
/// normed_row_gemm.
bool is_usual_update(const ResidualUpdate& update);

/// What update_residual does for a lone rank, faster if rows are many, and in an order of its own. If `rounded` has
/// codes, it does round_to_fp8 too.
void update_many_rows(Stream& stream, Partials mine, const ResidualUpdate& update, const Fp8Inputs& rounded);

/// Products of those and Fp8 weights in groups of kFp8Slab or more: with warpgroups, and for other cards from sm_89.
void wgmma_fp8_gemm(Stream& stream, const Fp8Inputs& in, const Linear& layer, Rows out);
void persistent_fp8_gemm(Stream& stream, const Fp8Inputs& in, const Linear& layer, Rows out, bool adds);
void mma_fp8_gemm(Stream& stream, const Fp8Inputs& in, const Linear& layer, Rows out);

#define SHARDWISE_HAS_FP8_MMA (CUDART_VERSION >= 12040)  // Older toolkits lack Ada's instruction.

/// Tensor cores keep few bits of a sum of fp8 products, so after this many it joins one in float32, with its scale.
/// Only Hopper's sum_whole_rows does without. Slabs count from the whole matrix's first input, so a part's first may
/// start before the part does.
inline constexpr int kFp8Slab = 128;
SHARDWISE_SHARED int first_fp8_slab(const Matrix& matrix) { return -(matrix.scales.lead % kFp8Slab); }

/// Writes a quantised matrix in the model's type.
void expand_weights(Stream& stream, const Matrix& from, std::byte* to);

/// Applies the layer's bias, activation and gate to a finished product, or to the sum of its float32 parts. `out` may
/// be `product` if not gated.
void linear_epilogue(Stream& stream, Partials product, const Linear& layer, Rows out);

}  // namespace shardwise::cuda
