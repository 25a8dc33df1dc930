#pragma once

#include <cstdint>

// Marks a function that host code, CUDA kernels and the per-instruction-set CPU kernels all share.
// It is always inlined, so that the linker can never hand one instruction set's copy to another.
#ifdef __CUDACC__
#define SHARDWISE_SHARED __host__ __device__ __forceinline__
#else
#define SHARDWISE_SHARED inline __attribute__((always_inline))
#endif

namespace shardwise {

template <class T>
SHARDWISE_SHARED constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
SHARDWISE_SHARED constexpr T round_up(T value, T unit) {
  return ceil_div(value, unit) * unit;
}

template <class T>
SHARDWISE_SHARED constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <class T>
SHARDWISE_SHARED constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

/// The half-open interval [begin, end).
struct Range {
  int begin = 0;
  int end = 0;

  SHARDWISE_SHARED constexpr int size() const { return end - begin; }
  SHARDWISE_SHARED constexpr bool contains(int index) const { return begin <= index && index < end; }
};

/// What two ranges share. Its size is zero or less if they share nothing.
SHARDWISE_SHARED constexpr Range overlap(Range a, Range b) { return {max_of(a.begin, b.begin), min_of(a.end, b.end)}; }

/// Part `index` of `count` things cut into `parts` runs whose lengths differ by at most one.
/// The cuts nest: every edge for `parts` is also an edge for each multiple of `parts`.
SHARDWISE_SHARED constexpr Range even_part(int count, int parts, int index) {
  return {static_cast<int>(int64_t{count} * index / parts), static_cast<int>(int64_t{count} * (index + 1) / parts)};
}

/// The size of the fewest even parts that have at most `most`.
SHARDWISE_SHARED constexpr int even_share(int count, int most) { return ceil_div(count, ceil_div(count, most)); }

}  // namespace shardwise
