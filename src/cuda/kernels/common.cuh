#pragma once

// Element types, vector accesses, reductions and launch ordering for every kernel.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>

#include "backend/ops.hpp"
#include "core/errors.hpp"
#include "cuda/sizes.hpp"
#include "cuda/stream.hpp"

namespace shardwise::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffff;

/// Calls `visit` with a value of the type that `dtype` names.
template <class Visitor>
void with_type(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::Float32:
      return visit(float{});
    case DType::Float16:
      return visit(__half{});
    case DType::BFloat16:
      return visit(__nv_bfloat16{});
  }
}

template <class Visitor>
void with_16_bit_type(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::Float32:
      fail(ErrorKind::State, "a 16-bit kernel was chosen for float32");
    case DType::Float16:
      return visit(__half{});
    case DType::BFloat16:
      return visit(__nv_bfloat16{});
  }
}

/// Calls `visit` with the first of the listed constants that is at least `value`, or else the last.
template <int kFirst, int... kRest, class Visitor>
void with_ceiling(int value, Visitor visit) {
  if constexpr (sizeof...(kRest) > 0) {
    if (value > kFirst) return with_ceiling<kRest...>(value, visit);
  }
  visit(std::integral_constant<int, kFirst>{});
}

/// Lets the next kernel's blocks start, so that they can fetch their weights while this one runs.
__device__ __forceinline__ void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Waits until all earlier kernels have finished. Weights, the step's description and the keys and values of
/// earlier steps may be read before it; nothing may be written.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// For kernels that have nothing to fetch ahead.
__device__ __forceinline__ void begin_kernel() {
  pdl_launch_dependents();
  pdl_wait();
}

/// Has a pointer to global memory worked out here, and kept. The compiler would rather do that again at each use, after
/// the wait.
template <class T>
__device__ __forceinline__ T* settled(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

__device__ __forceinline__ void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

/// Told that it is not negative, the compiler divides it with a shift.
__device__ __forceinline__ int thread_index() {
  const auto index = static_cast<int>(threadIdx.x);
  __builtin_assume(index >= 0 && index < 1024);
  return index;
}

__device__ __forceinline__ int block_threads() { return static_cast<int>(blockDim.x); }
__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarp); }
__device__ __forceinline__ int warp_index() { return static_cast<int>(threadIdx.x / kWarp); }

/// The sum of the lanes up to and with this one.
template <class T>
__device__ T running_sum(T value) {
#pragma unroll
  for (int gap = 1; gap < kWarp; gap *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, gap);
    if (lane_index() >= gap) value += below;
  }
  return value;
}

/// A lone decode row is known without a load, which the kernel's next ones would wait for.
__device__ __forceinline__ Range rows_of(const Step& step, int sequence) {
  return sequence < step.decode_sequences && step.max_decode_run == 1 ? Range{sequence, sequence + 1}
                                                                      : step.sequences[sequence];
}

/// Elements that move in one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T at[kCount];
};

/// Four floats that add and multiply as one.
struct alignas(16) Float4 {
  float at[4];

  __device__ Float4 operator+(const Float4& other) const {
    return {{at[0] + other.at[0], at[1] + other.at[1], at[2] + other.at[2], at[3] + other.at[3]}};
  }
  __device__ Float4 operator*(const Float4& other) const {
    return {{at[0] * other.at[0], at[1] * other.at[1], at[2] * other.at[2], at[3] * other.at[3]}};
  }
  __device__ Float4 operator*(float factor) const {
    return {{__fmul_rn(at[0], factor), __fmul_rn(at[1], factor), __fmul_rn(at[2], factor), __fmul_rn(at[3], factor)}};
  }
};

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

template <class T>
__device__ __forceinline__ Float4 load_float4(const T* from) {
  const auto pack = *reinterpret_cast<const Pack<T, 4>*>(from);
  return {{static_cast<float>(pack.at[0]), static_cast<float>(pack.at[1]), static_cast<float>(pack.at[2]),
           static_cast<float>(pack.at[3])}};
}

/// Four entries of a bias or a norm's parameters, or zeros if there is none.
template <class T>
__device__ __forceinline__ Float4 load_float4_or_zero(Vector vector, int column) {
  return vector != nullptr ? load_float4(reinterpret_cast<const T*>(vector) + column) : Float4{};
}

template <class T>
__device__ __forceinline__ void store_float4(T* to, const Float4& quad) {
  *reinterpret_cast<Pack<T, 4>*>(to) = {{T(quad.at[0]), T(quad.at[1]), T(quad.at[2]), T(quad.at[3])}};
}

/// For a whole block.
__device__ __forceinline__ void copy_row(Rows from, Rows to) {
  const auto count = static_cast<int>(from.width * size_of(from.dtype) / sizeof(uint4));
  for (int i = thread_index(); i < count; i += block_threads()) to.row<uint4>(0)[i] = from.row<uint4>(0)[i];
}

/// cap * tanh(x / cap). Infinity becomes NaN, so that an overflow still shows.
__device__ __forceinline__ float capped(float x, float cap) {
  const float rest = __fdividef(2, __fadd_rn(__expf(__fmul_rn(x, 2 / cap)), 1));
  return fmaf(x, 0, fmaf(-cap, rest, cap));
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Combines the lanes whose numbers differ only in the bits from kLow to kHigh. All of them get the result.
template <int kLow = 1, int kHigh = kWarp / 2, class T, class Combine>
__device__ __forceinline__ T reduce_lanes(T value, Combine combine) {
#pragma unroll
  for (int bit = kLow; bit <= kHigh; bit *= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}

/// Combines all threads of a block of whole warps, in an order that only the block's size decides.
template <class T, class Combine>
__device__ __forceinline__ T reduce_block(T value, Combine combine, T neutral) {
  __shared__ T by_warp[kWarp];
  value = reduce_lanes(value, combine);
  if (lane_index() == 0) by_warp[warp_index()] = value;
  __syncthreads();
  value = lane_index() < block_threads() / kWarp ? by_warp[lane_index()] : neutral;
  __syncthreads();
  return reduce_lanes(value, combine);
}

/// The Team of backend/row_team.hpp.
struct WholeBlock {
  __device__ int worker() const { return thread_index(); }
  __device__ int workers() const { return block_threads(); }
  __device__ void sync() const { __syncthreads(); }
  __device__ float sum(float value) const { return reduce_block(value, Sum{}, 0.0F); }
};

}  // namespace shardwise::cuda
