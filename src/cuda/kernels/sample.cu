// Chooses tokens as backend/sampling.hpp describes. A block takes one row of logits.
//
// Nothing is sorted. A cheap bound picks the few logits that can survive the filters and copies them to shared
// memory; bisection then finds the exact thresholds among them, or in the whole row if they are too many.

#include <cfloat>

#include "cuda/kernels/common.cuh"
#include "cuda/kernels/launchers.hpp"

namespace shardwise::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kMaxCandidates = 4096;
using Weight = unsigned long long;

/// Maps floats to integers of the same order.
__device__ uint32_t ordered_bits(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0F);  // The addition turns -0 into +0.
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
}

__device__ float from_ordered_bits(uint32_t bits) {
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

__device__ Choice best_in_block(Choice choice) {
  const Weight key = Weight{ordered_bits(choice.score)} << 32 | static_cast<uint32_t>(INT32_MAX - choice.token);
  const Weight best = reduce_block(key, [](Weight a, Weight b) { return max(a, b); }, Weight{0});
  return {from_ordered_bits(best >> 32), INT32_MAX - static_cast<int32_t>(best & INT32_MAX)};
}

/// This thread's largest logit. `poison` becomes NaN if any is not finite.
__device__ Choice scan(const Candidates& row, float& poison) {
  Choice best;
  row.for_each([&](float logit, int32_t token) {
    if (logit > best.score) best = {logit, token};  // A thread meets its tokens in rising order.
    poison = fmaf(logit, 0, poison);
  });
  return best;
}

/// The logits at or above `floor`, in shared memory if they fit.
__device__ Candidates narrow(const Candidates& row, float floor) {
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
__device__ float top_k_threshold(Candidates& candidates, int k, float largest, float thread_largest) {
  float threshold = -INFINITY;
  if (k <= kThreads) {  // If k threads hold a logit this large, so does the row.
    threshold = bisect(threshold, largest, [&](float x) { return __syncthreads_count(thread_largest >= x) >= k; });
    candidates = narrow(candidates, threshold);
  }
  return bisect(threshold, largest, [&](float x) {
    if (candidates.tokens != nullptr && candidates.count <= kThreads)
      return __syncthreads_count(thread_index() < candidates.count && candidates.logits[thread_index()] >= x) >= k;
    return candidates.sum([&](float logit) { return logit >= x ? 1 : 0; }) >= k;
  });
}

/// Writes the k logits that precede all others.
__device__ void find_top(Candidates candidates, int k, float largest, float thread_largest, TopLogit* top) {
  __shared__ int written;
  if (thread_index() == 0) written = 0;
  // Of logits that equal the threshold, the lowest ids are taken. This brackets the last such id.
  Range last{-1, candidates.count - 1};
  const float threshold = top_k_threshold(candidates, k, largest, thread_largest);
  const auto is_taken = [&](float logit, int32_t token, int32_t limit) {
    return logit > threshold || (logit == threshold && token <= limit);
  };
  const auto count_up_to = [&](int32_t limit) {
    int count = 0;
    candidates.for_each([&](float logit, int32_t token) { count += is_taken(logit, token, limit) ? 1 : 0; });
    return reduce_block(count, Sum{}, 0);
  };
  const bool has_ties = count_up_to(last.end) > k;
  while (has_ties && last.size() > 1) {
    const int middle = last.begin + last.size() / 2;
    last = count_up_to(middle) >= k ? Range{last.begin, middle} : Range{middle, last.end};
  }
  candidates.for_each([&](float logit, int32_t token) {
    if (is_taken(logit, token, last.end)) top[atomicAdd(&written, 1)] = {token, logit};
  });
  __syncthreads();  // Penalties change the row next.
}

/// The lowest logit that top-k and top-p keep. Narrows `candidates` on the way.
__device__ float filter(Candidates& candidates, const SamplingOptions& options, float largest, float thread_largest) {
  const auto weight_from = [&](float threshold) {
    return candidates.sum([&](float logit) {
      return logit >= threshold ? Weight{fixed_weight((logit - largest) / options.temperature)} : 0;
    });
  };
  const bool limits_count = options.top_k > 0 && options.top_k < candidates.count;
  float threshold = limits_count ? top_k_threshold(candidates, options.top_k, largest, thread_largest) : -INFINITY;
  if (options.top_p >= 1) return threshold;

  const Weight needed = nucleus_weight(weight_from(threshold), options.top_p);
  if (!limits_count) {
    // Walk down until the weight is there. The search ends, because weights are zero from 28 steps down.
    float depth = 4;
    while (weight_from(threshold = largest - depth * options.temperature) < needed) depth += 3;
    candidates = narrow(candidates, threshold);
  }
  return bisect(threshold, largest, [&](float x) { return weight_from(x) >= needed; });
}

__device__ Sampled choose(const Step& step, const Output& output, float* logits, int count, TopLogit* top_logits) {
  Candidates candidates{logits, nullptr, count};
  float poison = 0;
  Choice mine = scan(candidates, poison);
  if (__syncthreads_or(poison != 0) != 0) return {};
  Choice best = best_in_block(mine);
  Sampled sampled;
  if (output.wants_logprob) {
    sampled.log_sum = best.score + logf(candidates.sum([&](float logit) { return __expf(logit - best.score); }));
  }
  if (output.top.size() > 0)
    find_top(candidates, output.top.size(), best.score, mine.score, top_logits + output.top.begin);
  if (output.given_token != kNoToken) return {output.given_token, logits[output.given_token], sampled.log_sum};

  const SamplingOptions& options = output.options;
  const auto processor = [&] { return LogitProcessor{output, step.rule_words, step.rows[output.row].token}; };
  if (output.changes_logits()) {
    processor().apply(logits, thread_index(), kThreads, [] { __syncthreads(); });
    mine = scan(candidates, poison);
    best = best_in_block(mine);
    if (best.score == -INFINITY) return {kAllBanned};
    if (!(fabsf(best.score) < FLT_MAX)) return {};  // An extreme penalty can overflow.
  }
  sampled.token = best.token;
  sampled.logit = best.score;
  if (options.temperature > 0) {
    const float threshold =
        fmaxf(filter(candidates, options, best.score, mine.score), min_p_threshold(options, best.score));
    const uint64_t noise_key = step.noise_key(output);
    Choice choice;
    choice.offer_with_noise(0, best.token, noise_key);  // A good first offer spares most others their noise.
    candidates.for_each([&](float logit, int32_t token) {
      if (logit >= threshold) choice.offer_with_noise((logit - best.score) / options.temperature, token, noise_key);
    });
    sampled.token = best_in_block(choice).token;
    sampled.logit = logits[sampled.token];
  }
  if (output.wants_logprob) sampled.logit = processor().undo(sampled.logit, sampled.token);
  return sampled;
}

__global__ void __launch_bounds__(kThreads) sample_kernel(Step step, Rows logits, const StepHeader* header) {
  const int index = static_cast<int>(blockIdx.x);
  const Output output = step.outputs[index];
  const StepHeader results = *header;
  const int position = step.rows[output.row].position;
  begin_kernel();
  float* row = logits.row<float>(index);
  if (output.copy_to >= 0) {
    float* copy = results.logits + ptrdiff_t{output.copy_to} * logits.width;
    for (int i = thread_index(); i < logits.width; i += kThreads) copy[i] = row[i];
  }
  const Sampled sampled = choose(step, output, row, logits.width, results.top_logits);
  if (thread_index() != 0) return;
  results.sampled[index] = sampled;
  step.slots[index] = slot_after(sampled, position);
}

}  // namespace

void sample(Stream& stream, const Step& step, Rows logits, const StepHeader* header) {
  stream.launch(sample_kernel, {dim3(step.output_count), kThreads}, step, logits, header);
}

}  // namespace shardwise::cuda
