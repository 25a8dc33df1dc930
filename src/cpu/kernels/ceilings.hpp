#pragma once

// Kernels that do nothing but read or compute, for the benchmark to compare the others with.

#include "cpu/kernels/simd.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

// Several streams keep more cache misses in flight than one.
inline float read(const std::byte* data, size_t bytes) {
  constexpr size_t kStreams = 4;
  constexpr int kAhead = kHasTiles ? 1024 : 256;  // Xeons with AMX read fastest so.
  constexpr int kLocality = kHasTiles ? 3 : 2;
  const auto* values = reinterpret_cast<const float*>(data);
  const size_t length = bytes / sizeof(float) / kStreams;
  Vec sum[kStreams] = {};
  for (size_t i = 0; i < length; i += kLanes) {
#pragma GCC unroll 4
    for (size_t stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(values + stream * length + i + kAhead, 0, kLocality);
      sum[stream] += load(values + stream * length + i);
    }
  }
  return sum_lanes(sum[0] + sum[1] + sum[2] + sum[3]);
}

inline float multiply_add(int count, float factor) {
  Vec sum[kAccumulators];
  for (int i = 0; i < kAccumulators; ++i) sum[i] = lane_numbers() + static_cast<float>(i);
  for (int done = 0; done < count; done += kAccumulators * kLanes) {
#pragma GCC unroll 24
    for (Vec& value : sum) value = fma(value, splat(factor), splat(factor));
  }
  Vec total{};
#pragma GCC unroll 24
  for (const Vec& value : sum) total += value;
  return sum_lanes(total);
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
