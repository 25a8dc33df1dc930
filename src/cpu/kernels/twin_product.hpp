#pragma once

// Two products of few rows at once, which read their weights in the order of their addresses.
//
// A tile of product.hpp reads several short panels side by side, and relies on software prefetches. Two long streams
// let the hardware run ahead too, which reads up to a fifth faster. Each sum is the same chain as there.

#include "cpu/kernels/product.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

/// The weights of both products. The second's lie `gap` elements after the first's.
template <class Weight>
struct TwinStreams {
  const Weight* data;
  const Weight* next;  // Where the first stream goes on after `size` elements.
  ptrdiff_t size;
  ptrdiff_t gap;
  ptrdiff_t done = 0;
};

struct TwinRows {
  float* data;
  ptrdiff_t stride;
  ptrdiff_t gap;

  SHARDWISE_SHARED float* row(int twin, int index) const { return data + twin * gap + index * stride; }
};

/// sums (+)= x * the streams' next [width / kPanel][depth][kPanel] weights. `depth` is a multiple of kGroup.
template <int kRows, bool kResumes, class Weight>
void multiply_twins(TwinStreams<Weight>& streams, TwinRows x, int depth, TwinRows sums, int width) {
  constexpr int kSums = 2 * kRows * kPanelVectors;
  auto [data, next, size, gap, done] = streams;
  const ptrdiff_t ahead = min_of<ptrdiff_t>(stream_bytes(1) / sizeof(Weight), size);
  for (int first = 0; first < width; first += kPanel) {
    const auto saved = [&](int i) {
      return sums.row(i / kPanelVectors / kRows, i / kPanelVectors % kRows) + first + i % kPanelVectors * kLanes;
    };
    Vec sum[kSums];
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) sum[i] = kResumes ? load(saved(i)) : Vec{};

    for (int k = 0; k < depth; k += kGroup, done += ptrdiff_t{kGroup} * kPanel) {
      const Weight* upcoming = done + ahead < size ? data + done + ahead : next + (done + ahead - size);
      UpcomingPass{Upcoming::at(upcoming, gap)}.template fetch<2, sizeof(Weight)>();
#pragma GCC unroll 8
      for (int step = 0; step < 2 * kGroup; ++step) {
        const int twin = step % 2;
        const int input = step / 2;
        const Weight* weights = data + twin * gap + done + input * kPanel;
#pragma GCC unroll 8
        for (int i = 0; i < kRows * kPanelVectors; ++i) {
          accumulate(sum[twin * kRows * kPanelVectors + i], splat(x.row(twin, i / kPanelVectors)[k + input]),
                     load(weights + i % kPanelVectors * kLanes));
        }
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSums; ++i) store(saved(i), sum[i]);
  }
  streams.done = done;
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
