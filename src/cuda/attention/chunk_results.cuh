#pragma once

// How blocks that share a decoding sequence's keys leave their results, and find out which of them is to merge those.

#include "cuda/attention/attention.cuh"

namespace shardwise::cuda {

/// The slot of a sequence's first chunk. Page tables do not overlap, so slots numbered from them do not either, given
/// one spare for each sequence.
template <int kSize>
__device__ __forceinline__ ptrdiff_t first_result_slot(const BatchRow& row, int sequence) {
  return row.page_table / (chunk_keys(kSize) / kPageTokens) + sequence;
}

/// For a whole block that has written its results. The last of them all leaves `count` at zero.
__device__ __forceinline__ bool arrives_last(int* count, unsigned others) {
  __syncthreads();
  if (others == 0) return true;
  unsigned earlier = 0;
#if __CUDA_ARCH__ >= 800
  if (thread_index() == 0)
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(count), "r"(others) : "memory");
#endif
  return __syncthreads_or(static_cast<int>(earlier == others)) != 0;
}

}  // namespace shardwise::cuda
