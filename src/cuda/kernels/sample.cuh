#pragma once

// Searches through one row of logits, for a block of kThreads.
//
// Nothing is sorted. A cheap bound picks the few logits that can survive the filters and copies them to shared
// memory; bisection then finds the exact thresholds among them, or in the whole row if they are too many.

#include "backend/batch.hpp"
#include "cuda/kernels/common.cuh"

namespace shardwise::cuda::sampling {

inline constexpr int kThreads = 1024;
inline constexpr int kMaxCandidates = 4096;
using Weight = unsigned long long;

/// Maps floats to integers of the same order.
inline __device__ uint32_t ordered_bits(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);  // The addition turns -0 into +0.
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
}

inline __device__ float from_ordered_bits(uint32_t bits) {
  return __uint_as_float((bits >> 31) != 0 ? bits & 0x7fffffff : ~bits);
}

/// The largest threshold in [low, high] that is `enough`, given that `low` is.
template <class Test>
__device__ float bisect(float low, float high, Test enough) {
  uint32_t good = ordered_bits(low);
  uint32_t limit = ordered_bits(high);
  while (good < limit) {
    const uint32_t middle = limit - (limit - good) / 2;
    if (enough(from_ordered_bits(middle))) {
      good = middle;
    } else {
      limit = middle - 1;
    }
  }
  return from_ordered_bits(good);
}

/// The logits that are still in play: a whole row, or a list of (logit, token) in shared memory.
struct Candidates {
  const float* logits;
  const int32_t* tokens;  // Null for a whole row, whose storage is padded to a multiple of four.
  int count;

  /// Calls `visit(logit, token)` for this thread's share.
  template <class Visitor>
  __device__ __forceinline__ void for_each(Visitor visit) const {
    if (tokens != nullptr) {
      for (int i = thread_index(); i < count; i += kThreads) visit(logits[i], tokens[i]);
      return;
    }
    constexpr int kAhead = 4;  // Loads in flight.
    for (int first = 4 * thread_index(); first < count; first += 4 * kThreads * kAhead) {
      Float4 quads[kAhead];
#pragma unroll
      for (int j = 0; j < kAhead; ++j) {
        if (first + 4 * kThreads * j < count) quads[j] = load_float4(logits + first + 4 * kThreads * j);
      }
#pragma unroll
      for (int i = 0; i < 4 * kAhead; ++i) {
        const int token = first + 4 * kThreads * (i / 4) + i % 4;
        if (token < count) visit(quads[i / 4].at[i % 4], token);
      }
    }
  }

  /// The sum over the whole block of `term(logit)`.
  template <class Term>
  __device__ auto sum(Term term) const {
    decltype(term(0.0F)) total = 0;
    for_each([&](float logit, int32_t) { total += term(logit); });
    return reduce_block(total, Sum{}, decltype(total){0});
  }
};

inline __device__ Choice best_in_block(Choice choice) {
  const Weight key = Weight{ordered_bits(choice.score)} << 32 | static_cast<uint32_t>(INT32_MAX - choice.token);
  const Weight best = reduce_block(key, [](Weight a, Weight b) { return max(a, b); }, Weight{0});
  return {from_ordered_bits(best >> 32), INT32_MAX - static_cast<int32_t>(best & INT32_MAX)};
}

/// This thread's largest logit. `poison` becomes NaN if any is not finite.
inline __device__ Choice scan(const Candidates& row, float& poison) {
  Choice best;
  row.for_each([&](float logit, int32_t token) {
    if (logit > best.score) best = {logit, token};  // A thread meets its tokens in rising order.
    poison = fmaf(logit, 0, poison);
  });
  return best;
}

/// The logits at or above `floor`, in shared memory if they fit.
inline __device__ Candidates narrow(const Candidates& row, float floor) {
  __shared__ float logits[kMaxCandidates];
  __shared__ int32_t tokens[kMaxCandidates];
  __shared__ int count;
  if (thread_index() == 0) count = 0;
  __syncthreads();
  row.for_each([&](float logit, int32_t token) {
    if (logit < floor) return;
    const int slot = atomicAdd(&count, 1);
    if (slot >= kMaxCandidates) return;
    logits[slot] = logit;
    tokens[slot] = token;
  });
  __syncthreads();
  return count <= kMaxCandidates ? Candidates{logits, tokens, count} : row;
}

/// The k-th largest logit. Narrows `candidates` on the way.
inline __device__ float top_k_threshold(Candidates& candidates, int k, float largest, float thread_largest) {
  float threshold = -INFINITY;
  if (k <= kThreads) {  // If k threads hold a logit this large, so does the row.
    threshold = bisect(threshold, largest, [&](float x) { return __syncthreads_count(thread_largest >= x) >= k; });
    candidates = narrow(candidates, fmaxf(threshold, -FLT_MAX));  // A mask may leave fewer than k tokens.
  }
  return bisect(threshold, largest, [&](float x) {
    if (candidates.tokens != nullptr && candidates.count <= kThreads)
      return __syncthreads_count(thread_index() < candidates.count && candidates.logits[thread_index()] >= x) >= k;
    return candidates.sum([&](float logit) { return logit >= x ? 1 : 0; }) >= k;
  });
}

/// How many of the outputs before `index` need their whole row.
inline __device__ int whole_rows_before(const Step& step, int index) {
  int count = 0;
  for (int first = 0; first < index; first += kThreads) {
    const int other = first + thread_index();
    count += __syncthreads_count(other < index && step.outputs[other].needs_whole_row());
  }
  return count;
}

}  // namespace shardwise::cuda::sampling
