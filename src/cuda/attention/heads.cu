// Limits and norms for queries, keys and values. A warp takes one head of one row.

#include "cuda/attention/launchers.hpp"
#include "cuda/kernels/common.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kHeadWarps = 4;
constexpr int kEach = kMaxHeadSize / kWarp;

template <class T>
__global__ void heads_kernel(HeadRules rules, Rows qkv) {
  pdl_launch_dependents();
  const int index = static_cast<int>(blockIdx.y) * kHeadWarps + warp_index();
  const Norm norm = index < rules.heads ? rules.query_norm : rules.key_norm;
  const bool is_normed = norm.weight != nullptr && index < rules.heads + rules.kv_heads;
  const auto load = [](const void* from, int width, float (&to)[kEach]) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int d = i * kWarp + lane_index();
      to[i] = from != nullptr && d < width ? static_cast<float>(static_cast<const T*>(from)[d]) : 0;
    }
  };
  float weight[kEach];
  float bias[kEach];
  load(norm.weight, norm.width, weight);
  load(norm.bias, norm.width, bias);
  pdl_wait();
  if (index * rules.head_stride >= qkv.width || (!is_normed && rules.limit == 0)) return;

  T* head = qkv.row<T>(static_cast<int>(blockIdx.x)) + index * rules.head_stride;
  float x[kEach];
  load(head, rules.head_stride, x);
  float sum = 0;
#pragma unroll
  for (float& value : x) {
    if (rules.limit > 0 && fabsf(value) > rules.limit) value = copysignf(rules.limit, value);
    sum += value;
  }
  if (is_normed) {
    const auto count = static_cast<float>(norm.width);
    const float mean = norm.kind == NormKind::Layer ? reduce_lanes(sum, Sum{}) / count : 0;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      x[i] = i * kWarp + lane_index() < norm.width ? x[i] - mean : 0;
      squares = fmaf(x[i], x[i], squares);
    }
    const float scale = rsqrtf(reduce_lanes(squares, Sum{}) / count + norm.epsilon);
#pragma unroll
    for (int i = 0; i < kEach; ++i) x[i] = fmaf(x[i] * scale, weight[i] + norm.offset, bias[i]);
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (const int d = i * kWarp + lane_index(); d < rules.head_stride) head[d] = T(x[i]);
  }
}

}  // namespace

void adjust_heads(Stream& stream, const HeadRules& rules, Rows qkv) {
  const dim3 grid(qkv.count, ceil_div(qkv.width / rules.head_stride, kHeadWarps));
  with_type(qkv.dtype, [&]<class T>(T) { stream.launch(heads_kernel<T>, {grid, kHeadWarps * kWarp}, rules, qkv); });
}

}  // namespace shardwise::cuda
