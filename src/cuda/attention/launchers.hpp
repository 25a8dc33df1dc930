#pragma once

// Attention. The tensor-core kernels need a 16-bit type and sm_80; the plain ones run anywhere.

#include "backend/heads.hpp"
#include "cuda/sizes.hpp"
#include "cuda/stream.hpp"

namespace shardwise::cuda {

/// Whether it takes wide_attention in place of the other tensor-core kernels.
inline bool is_wide(const Attention& layer) { return layer.latent > 0 || layer.head_stride > kMaxUsualHeadSize; }

struct AttentionArguments {
  Step step;
  Attention layer;
  Rows qkv;
  Rows out;
};

/// Whether the rules are no more than HeadNorms, of heads that append_to_cache can norm.
bool can_fuse_norms(const HeadRules& rules, const Attention& layer);

/// Rotates queries in place and stores keys and values, for the rows from `first_row` on.
void append_to_cache(Stream& stream, const AttentionArguments& arguments, int first_row);

/// Where blocks that share a sequence leave their results for the last of them to merge.
struct ChunkScratch {
  float* results = nullptr;
  int* arrivals = nullptr;  // [sequences, heads], zero between launches.
};

/// Attention for the sequences that decode. If each has one row, their part of append_to_cache is included.
void decode_attention(Stream& stream, const AttentionArguments& arguments, ChunkScratch scratch);

/// The same for one row each, faster where there are many keys, but with bits that depend on the batch. It does
/// nothing, and returns false, if the step or the heads do not suit it.
bool streaming_attention(Stream& stream, const AttentionArguments& arguments, ChunkScratch scratch);

/// The other sequences, after append_to_cache. `as_decoded` gives each row the bits that it would have alone.
void prefill_attention(Stream& stream, const AttentionArguments& arguments, bool as_decoded);

/// The same, faster, if the stream has warpgroups. It needs a word that is zero between launches.
void wgmma_attention(Stream& stream, const AttentionArguments& given, int* taken);

/// Both take every sequence, after append_to_cache. `results` are those of ChunkScratch.
void wide_attention(Stream& stream, const AttentionArguments& arguments, float* results, bool as_decoded);
void plain_attention(Stream& stream, const AttentionArguments& arguments, bool as_decoded);

void sum_head_squares(Stream& stream, const HeadRules& rules, Rows qkv, Rows out);
void adjust_heads(Stream& stream, const Step& step, const HeadRules& rules, Rows qkv);
void append_latents(Stream& stream, const Step& step, const LatentEntry& entry, Rows projected);
void multiply_heads(Stream& stream, Rows in, const HeadLinear& layer, Rows out);

}  // namespace shardwise::cuda
