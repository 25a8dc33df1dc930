#pragma once

// Single passes over long rows.

#include "cpu/kernels.hpp"
#include "cpu/kernels/simd.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

/// How far a pass over activations prefetches. Other cores hold their lines, which takes as long as memory does.
inline constexpr int kValuesAhead = 1024;

/// For a pass over `all` that reads `now` next.
SHARDWISE_SHARED void prefetch_pass(const float* values, Range now, Range all) {
  const int end = min_of(now.end + kValuesAhead, all.end);
  for (int i = now.begin == all.begin ? now.begin : now.begin + kValuesAhead; i < end; i += kPanel)
    __builtin_prefetch(values + i);
}

/// Calls `visit` on every vector of a row, filling the last one's spare lanes with the lowest float.
template <class Visitor>
SHARDWISE_SHARED void for_each_vector(const float* values, int count, Visitor visit) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    __builtin_prefetch(values + i + kValuesAhead);
    visit(load(values + i));
  }
  Vec last = splat(-__FLT_MAX__);
  for (int lane = 0; i + lane < count; ++lane) last[lane] = values[i + lane];
  visit(last);
}

inline RowSummary summarize(const float* values, int count) {
  Vec largest = splat(-__FLT_MAX__);
  Vec poison{};  // Zero times NaN or infinity is NaN.
  for_each_vector(values, count, [&](Vec value) {
    largest = max(value, largest);
    poison += value * 0.0F;
  });
  return {max_lanes(largest), sum_lanes(poison) == 0};
}

inline float sum_exp(const float* values, int count, float shift) {
  Vec sum{};
  for_each_vector(values, count, [&](Vec value) { sum += exp(value - shift); });
  return sum_lanes(sum);
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
