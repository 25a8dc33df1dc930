#pragma once

// A warp chooses one token's experts.

#include "cuda/kernels/common.cuh"

namespace shardwise::cuda {

__device__ __forceinline__ uint32_t largest_in_warp(uint32_t value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, value);
#else
  return reduce_lanes(value, [](uint32_t a, uint32_t b) { return max(a, b); });
#endif
}

/// Lane l holds experts l, l + 32 and so on, kEach at most.
template <int kEach>
class Chooser {
 public:
  /// It may be built before pdl_wait().
  __device__ explicit Chooser(const Routing& routing) : routing_(routing), count_(routing.logits.width) {
    const float* bias = routing.router.choice_bias;
#pragma unroll
    for (int i = 0; i < kEach; ++i) preferences_[i] = bias != nullptr && expert(i) < count_ ? bias[expert(i)] : 0;
  }

  /// Writes the token's row of the choices' experts and weights.
  __device__ void choose(int token, int32_t* experts, float* weights) {
    const Router& router = routing_.router;
    const float* logits = routing_.logits.row<float>(token);
    const bool scores = router.choice_bias != nullptr || router.limits_groups();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float logit = expert(i) < count_ ? logits[expert(i)] : 0;
      preferences_[i] = scores ? router.own_score(logit) + preferences_[i] : logit;
    }
    if (router.limits_groups()) mask_groups();
    if (router.token_experts == nullptr) {
      take_best(experts);
    } else {
      for (int i = lane_index(); i < routing_.choices.top_k; i += kWarp) experts[i] = routing_.fixed_choice(token, i);
    }
    __syncwarp();
    weigh(logits, experts, weights);
    if (routing_.choices.has_extra && lane_index() == 0) weights[routing_.choices.top_k] = routing_.extra_weight(token);
  }

 private:
  static __device__ int expert(int i) { return i * kWarp + lane_index(); }

  __device__ float best_two_of(Range experts) const {
    float best = -INFINITY;
    float second = -INFINITY;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float own = experts.contains(expert(i)) ? preferences_[i] : -INFINITY;
      second = fmaxf(second, fminf(best, own));
      best = fmaxf(best, own);
    }
    const float top = reduce_lanes(best, Max{});
    const bool holds_top = lane_index() == __ffs(static_cast<int>(__ballot_sync(kAllLanes, best == top))) - 1;
    return top + reduce_lanes(holds_top ? second : best, Max{});
  }

  /// Lane g ranks group g.
  __device__ void mask_groups() {
    const Router& router = routing_.router;
    const int size = count_ / router.groups;
    uint64_t own = 0;
    for (int group = 0; group < router.groups; ++group) {
      const float score = best_two_of({group * size, (group + 1) * size});
      if (group == lane_index()) own = rank_expert(score, group);
    }
    int better = 0;
    for (int group = 0; group < router.groups; ++group) better += __shfl_sync(kAllLanes, own, group) > own ? 1 : 0;
    const unsigned kept = __ballot_sync(kAllLanes, better < router.top_groups);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (expert(i) < count_ && (kept >> expert(i) / size & 1) == 0) preferences_[i] = -INFINITY;
    }
  }

  /// In the order of rank_expert, whose two halves are compared one after the other.
  __device__ void take_best(int32_t* experts) const {
    uint32_t keys[kEach];  // Zero for those that are absent or taken.
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      keys[i] = expert(i) < count_ ? max(static_cast<uint32_t>(rank_expert(preferences_[i], 0) >> 32), 1U) : 0;
    for (int choice = 0; choice < routing_.choices.top_k; ++choice) {
      uint32_t best = 0;
      int place = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        place = keys[i] > best ? i : place;
        best = max(best, keys[i]);
      }
      const bool ties = best == largest_in_warp(best);
      const int winner = expert_of(largest_in_warp(ties ? INT32_MAX - expert(place) : 0));
#pragma unroll
      for (int i = 0; i < kEach; ++i) keys[i] = expert(i) == winner ? 0 : keys[i];
      if (lane_index() == 0) experts[choice] = winner;
    }
  }

  __device__ void weigh(const float* logits, const int32_t* experts, float* weights) const {
    const Router& router = routing_.router;
    const int top_k = routing_.choices.top_k;
    const float largest = logits[experts[0]];
    const auto score = [&](int expert) { return router.raw_score(logits[expert], largest); };
    float total = router.score == RouterScore::Softmax ? 0 : 1;
    if (routing_.normalizes) {
      total = router.epsilon;
      for (int first = 0; first < top_k; first += kWarp) {
        const float own = first + lane_index() < top_k ? score(experts[first + lane_index()]) : 0;
#pragma unroll 8
        for (int lane = 0; lane < min(top_k - first, kWarp); ++lane) total += __shfl_sync(kAllLanes, own, lane);
      }
    } else if (router.score == RouterScore::Softmax) {
      for (int expert = lane_index(); expert < count_; expert += kWarp) total += score(expert);
      total = reduce_lanes(total, Sum{});
    }
    for (int i = lane_index(); i < top_k; i += kWarp) weights[i] = router.weight(score(experts[i]), total, experts[i]);
  }

  const Routing& routing_;
  int count_;
  float preferences_[kEach];
};

}  // namespace shardwise::cuda
