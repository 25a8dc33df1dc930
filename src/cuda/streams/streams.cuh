#pragma once

#include "cuda/kernels/activation.cuh"
#include "cuda/streams/launchers.hpp"

namespace shardwise::cuda {

/// Four columns of a stream, as a StreamWrite leaves them. `weight` is the stream's.
__device__ __forceinline__ Float4 written(const StreamWrite& job, int row, int stream, int column, float weight) {
  const int width = job.width();
  Float4 sum{};
  if (job.mixes) {
    for (int of = 0; of < job.streams; ++of)
      sum = sum + load_float4(job.from.row<float>(row) + of * width + column) * job.mixing(row, of, stream);
  } else if (!job.from.empty()) {
    sum = load_float4(job.from.row<float>(row) + stream * width + column);
  }
  return job.branch.empty() ? sum : sum + load_float4(job.branch.row<float>(row) + column) * weight;
}

template <class T>
__device__ __forceinline__ Float4 norm_weights(const Norm& norm, int column) {
  return load_float4_or_zero<T>(norm.weight, column) + Float4{{norm.offset, norm.offset, norm.offset, norm.offset}};
}

}  // namespace shardwise::cuda
