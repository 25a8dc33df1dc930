#pragma once

// A residual of several streams, and the n-gram embeddings that are added to it.

#include "backend/ngrams.hpp"
#include "backend/streams.hpp"
#include "cuda/stream.hpp"

namespace shardwise::cuda {

/// `dtype` is the activations'.
void write_streams(Stream& stream, const StreamWrite& job, DType dtype);
void sum_gated_streams(Stream& stream, Rows gates, Rows normed, Rows out);
void collapse_streams(Stream& stream, const StreamCollapse& job);

/// Returns false, and launches nothing, unless the job is within the limits in sizes.hpp.
bool gate_few_rows(Stream& stream, const StreamGate& job, float* sums);

void embed_ngrams(Stream& stream, const Step& step, const NgramTable& table, Rows out);
void inject_ngrams(Stream& stream, const Step& step, const NgramInjection& job);

}  // namespace shardwise::cuda
