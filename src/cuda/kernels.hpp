#pragma once

// Launchers for the kernels in kernels/ and hopper/. Those named after a Backend operation do what it describes.

#include "backend/ops.hpp"
#include "cuda/sizes.hpp"
#include "cuda/stream.hpp"

namespace shardwise::cuda {

/// The architecture of the code that the current device would run, such as 90.
cudaError_t loaded_architecture(int& architecture);

/// Reads `bytes`, a multiple of 1 MiB, and does nothing else.
void read_memory(Stream& stream, const std::byte* data, size_t bytes);

// step.cu

/// What changes with every step, besides its batch.
struct StepHeader {
  uint64_t number = 0;         // From 1.
  Sampled* sampled = nullptr;  // Where the results go, in pinned host memory.
  TopLogit* top_logits = nullptr;
  float* logits = nullptr;
};

/// Copies a step's description from pinned memory. It starts with `row_count` BatchRows, which are proposed on the way.
void stage_step(Stream& stream, const std::byte* from, std::byte* to, size_t bytes, int row_count,
                const SequenceSlot* slots);

void embed(Stream& stream, const Step& step, const Tables& tables, Rows addend, Rows out);
void rotary_angles(Stream& stream, const Step& step, const Rotary& rotary, Rows out);
void select_outputs(Stream& stream, const Step& step, Rows in, Rows out);
void cap_logits(Stream& stream, Rows logits, float cap);

// heads.cu

void adjust_heads(Stream& stream, const HeadRules& rules, Rows qkv);

// experts.cu

ExpertTiles route(Stream& stream, const Routing& routing, Rows in, Rows sorted);
void combine_experts(Stream& stream, const Choices& choices, int only, Partials from,
                     Partials to);  // Negative for all.

// Linear layers. They write one result for each part of `order`, one below the other. With `keeps_order`, all give
// the same bits.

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

// epilogue.cu

/// Applies the layer's bias, activation and gate to a finished product. `out` may be `product` if not gated.
void linear_epilogue(Stream& stream, Rows product, const Linear& layer, Rows out);

// residual.cu

inline constexpr int kMaxHidden = 20480;  // A block keeps a row in its registers.

struct Exchange;

/// Applies `update` with the sum of every rank's partials. One rank passes no `exchange`, and a norm alone
/// passes no partials either.
void update_residual(Stream& stream, Partials mine, const ResidualUpdate& update, const Exchange* exchange);

// Attention. The tensor-core kernels need a 16-bit type and sm_80; the plain ones run anywhere.

inline constexpr int kMaxHeadSize = 256;

inline bool has_tensor_cores(const Stream& stream, DType dtype) {
  return stream.architecture() >= 80 && dtype != DType::Float32;
}

struct AttentionArguments {
  Step step;
  Attention layer;
  Rows qkv;
  Rows out;
};

/// Rotates queries in place and stores keys and values, for the rows from `first_row` on.
void append_to_cache(Stream& stream, const AttentionArguments& arguments, int first_row);

/// Where blocks that share a sequence leave their results for the last of them to merge.
struct ChunkScratch {
  float* results = nullptr;
  int* arrivals = nullptr;  // [sequences, heads], zero between launches.
};

/// All of attention for the sequences of one row, their part of append_to_cache included.
void decode_attention(Stream& stream, const AttentionArguments& arguments, ChunkScratch scratch);

/// The other sequences, after append_to_cache. `as_decoded` gives each row the bits that it would have alone.
void prefill_attention(Stream& stream, const AttentionArguments& arguments, bool as_decoded);

/// The same, faster, if the stream has warpgroups.
void wgmma_attention(Stream& stream, const AttentionArguments& arguments);

/// Every sequence, after append_to_cache.
void plain_attention(Stream& stream, const AttentionArguments& arguments, bool as_decoded);

// sample.cu

/// `header` is in device memory, so that one graph can serve many steps.
void sample(Stream& stream, const Step& step, Rows logits, const StepHeader* header);

}  // namespace shardwise::cuda
