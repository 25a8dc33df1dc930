#pragma once

// Sparse attention, and what makes and chooses its keys.

#include <span>

#include "backend/sparse.hpp"
#include "cuda/attention/launchers.hpp"

namespace shardwise::cuda {

void turn_heads(Stream& stream, const HeadTurn& turn, Rows heads);
void pool_keys(Stream& stream, const Step& step, const KeyPool& pool, Rows in);

/// `scores` has score_floats().
void choose_keys(Stream& stream, const Step& step, const KeyChoice& choice, std::span<float> scores);

/// After append_to_cache. Without room for `results`, one block takes all of a row's keys, whatever the batch.
void sparse_attention(Stream& stream, const AttentionArguments& arguments, const SparseKeys& keys, float* results);

}  // namespace shardwise::cuda
