#pragma once

// Orders for Hopper's copy engine. Each brings a box of a tensor map to a shared address, and counts its bytes at a
// barrier.

#include "cuda/hopper/tensor_map.hpp"
#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/// L2 drops what `is_read_once` first, and so keeps the rest.
__device__ __forceinline__ void copy_panel(uint32_t to, const CUtensorMap& from, int row, int column, uint32_t barrier,
                                           bool is_read_once = false) {
  if (is_read_once) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
        "l"(&from), "r"(column), "r"(row), "r"(barrier), "l"(evict_first())
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
        "l"(&from), "r"(column), "r"(row), "r"(barrier)
        : "memory");
  }
}

/// The same to both blocks of a cluster of two, at the same addresses in each.
__device__ __forceinline__ void copy_panel_to_pair(uint32_t to, const CUtensorMap& from, int row, int column,
                                                   uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
      "l"(&from), "r"(column), "r"(row), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

/// The box of a FloatingMap that starts at a column of the `rows` at `address`. If those are fewer than the map's, it
/// starts further down in a tensor that starts as much earlier, and so reaches over its end.
class FloatingBox {
 public:
  __device__ __forceinline__ FloatingBox(const FloatingMap& map, const void* address, int rows, int column)
      : map_(map.map), column_(column), absent_(FloatingMap::kRows - min(max(rows, 0), FloatingMap::kRows)) {
    const uint64_t place =
        static_cast<uint64_t>(static_cast<const std::byte*>(address) - map.origin - absent_ * map.row_bytes) / 16;
    fine_ = static_cast<int>(place % FloatingMap::kFineSteps);
    coarse_ = static_cast<int>(place / FloatingMap::kFineSteps);
  }

  /// Absent rows read as zeros.
  __device__ __forceinline__ void fetch(uint32_t to, uint32_t barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
        "l"(&map_), "r"(column_), "r"(absent_), "r"(fine_), "r"(coarse_), "r"(barrier)
        : "memory");
  }

  /// The other way. Floats can be added instead.
  __device__ __forceinline__ void store(uint32_t from, bool adds) const {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %6, 0;"
        "@p cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
        "@!p cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
        "cp.async.bulk.commit_group;}" ::"r"(from),
        "l"(&map_), "r"(column_), "r"(absent_), "r"(fine_), "r"(coarse_), "r"(static_cast<int>(adds))
        : "memory");
  }

 private:
  const CUtensorMap& map_;
  int column_;
  int absent_;
  int fine_;
  int coarse_;
};

/// Waits until this thread's stores have been read from shared memory.
__device__ __forceinline__ void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

/// Shows this thread's writes to shared memory to the tensor cores and the copy engine.
__device__ __forceinline__ void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// The same where no writes need to be seen, so that none are waited for.
__device__ __forceinline__ void meet_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

}  // namespace shardwise::cuda
