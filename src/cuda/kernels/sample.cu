// Chooses tokens as backend/sampling.hpp describes. A block takes one row of logits.

#include "cuda/kernels/launchers.hpp"
#include "cuda/kernels/sample.cuh"

namespace shardwise::cuda {
namespace {

using namespace sampling;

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
  const bool keeps_raw = output.wants_logprob && output.changes_logits();
  __shared__ float own_raw;
  if (keeps_raw) {
    const float own = step.logit_processor(output).keep_raw(logits, thread_index(), kThreads);
    if (thread_index() == 0) own_raw = own;
    __syncthreads();
  }
  if (output.changes_logits()) {
    step.logit_processor(output).apply(logits, {0, count}, thread_index(), kThreads, [] { __syncthreads(); });
    mine = scan(candidates, poison);
    best = best_in_block(mine);
    if (!can_choose(best.score)) return {failure_of(best.score)};
  }
  sampled.token = best.token;
  sampled.logit = best.score;
  if (options.temperature > 0) {
    const float threshold =
        fmaxf(filter(candidates, options, best.score, mine.score), min_p_threshold(options, best.score));
    const NoiseKey noise_key = step.noise_key(output);
    Choice choice;
    choice.offer_with_noise(0, best.token, noise_key);  // A good first offer spares most others their noise.
    candidates.for_each([&](float logit, int32_t token) {
      if (logit >= threshold) choice.offer_with_noise((logit - best.score) / options.temperature, token, noise_key);
    });
    sampled.token = best_in_block(choice).token;
    sampled.logit = logits[sampled.token];
  }
  if (keeps_raw) sampled.logit = step.logit_processor(output).raw_logit(sampled.token, own_raw, sampled.logit);
  return sampled;
}

/// With kCompact, `logits` has rows only for the outputs that need them, and the other outputs are left alone.
template <bool kCompact>
__global__ void __launch_bounds__(kThreads) sample_kernel(Step step, Rows logits, const StepHeader* header) {
  const int index = static_cast<int>(blockIdx.x);
  const Output output = step.outputs[index];
  const StepHeader results = *header;
  const int position = step.sampled_position(output);
  if (kCompact && !output.needs_whole_row()) return begin_kernel();
  const int place = kCompact ? whole_rows_before(step, index) : index;
  begin_kernel();
  float* row = logits.row<float>(place);
  if (output.copy_to >= 0) {
    float* copy = results.logits + ptrdiff_t{output.copy_to} * logits.width;
    for (int i = thread_index(); i < logits.width; i += kThreads) copy[i] = row[i];
  }
  const Sampled sampled = choose(step, output, row, logits.width, results.top_logits);
  if (thread_index() == 0) step.record(index, sampled, position, results.sampled);
}

}  // namespace

void sample(Stream& stream, const Step& step, Rows logits, const StepHeader* header) {
  stream.launch(sample_kernel<false>, {dim3(step.output_count), kThreads}, step, logits, header);
}

void sample_whole_rows(Stream& stream, const Step& step, Rows whole, const StepHeader* header) {
  stream.launch(sample_kernel<true>, {dim3(step.output_count), kThreads}, step, whole, header);
}

}  // namespace shardwise::cuda
