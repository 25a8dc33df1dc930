#pragma once

#include "cuda/kernels/common.cuh"

namespace shardwise::cuda {

/// x * sigmoid(gate)
__device__ __forceinline__ float weigh_by_sigmoid(float x, float gate) {
  float sigmoid = 0;  // Unlike __expf and __fdividef, these need no care for subnormal numbers.
  asm("{.reg .f32 e; ex2.approx.ftz.f32 e, %1; add.rn.f32 e, e, 1.0; rcp.approx.ftz.f32 %0, e;}"
      : "=f"(sigmoid)
      : "f"(gate * -1.44269504F));
  return __fmul_rn(x, sigmoid);
}

__device__ __forceinline__ float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::None:
      break;
    case Activation::Relu:
      return x < 0 ? 0 : x;
    case Activation::ReluSquared:
      return x < 0 ? 0 : x * x;
    case Activation::Gelu:
      return 0.5F * x * (1 + erff(x * 0.70710678F));
    case Activation::GeluTanh:  // (1 + tanh(u)) / 2 = sigmoid(2u)
      return weigh_by_sigmoid(x, 1.59576912F * x * fmaf(x * x, 0.044715F, 1));
    case Activation::QuickGelu:
      return weigh_by_sigmoid(x, 1.702F * x);
    case Activation::Silu:
      return weigh_by_sigmoid(x, x);
  }
  return x;
}

/// Branches once for all values, so that their instructions can interleave.
template <int kCount>
__device__ __forceinline__ void activate(Activation activation, Float4 (&values)[kCount]) {
  using enum Activation;
  constexpr Activation kAll[] = {Relu, ReluSquared, Gelu, GeluTanh, QuickGelu, Silu};
#pragma unroll
  for (const Activation known : kAll) {
    if (activation != known) continue;
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) values[i / 4].at[i % 4] = activate(known, values[i / 4].at[i % 4]);
  }
}

/// What Linear::gate_limit does to a gate and to its up value. NaN stays NaN.
__device__ __forceinline__ float limited_gate(float gate, float limit) { return gate > limit ? limit : gate; }
__device__ __forceinline__ float limited_up(float up, float limit, float offset) {
  return (fabsf(up) > limit ? copysignf(limit, up) : up) + offset;
}

template <class Limited, int kCount, class... Rest>
__device__ __forceinline__ void apply_limit(Limited limited, float limit, Float4 (&values)[kCount], Rest... rest) {
  if (limit == 0) return;
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) values[i / 4].at[i % 4] = limited(values[i / 4].at[i % 4], limit, rest...);
}

/// Turns the sums of a gated layer's gate rows into its results.
template <int kCount>
__device__ __forceinline__ void apply_gate(const Linear& layer, Float4 (&gates)[kCount], Float4 (&ups)[kCount]) {
  apply_limit(limited_gate, layer.gate_limit, gates);
  apply_limit(limited_up, layer.gate_limit, ups, layer.up_offset);
  activate(layer.activation, gates);
#pragma unroll
  for (int i = 0; i < kCount; ++i) gates[i] = gates[i] * ups[i];
}

/// The row of a gated matrix that holds the gate for `output`. Its up row is kGateGroup further on.
__device__ __forceinline__ int gate_row(int output) {
  return output / kGateGroup * 2 * kGateGroup + output % kGateGroup;
}

}  // namespace shardwise::cuda
