// Limits, norms and temperatures for queries, keys and values. A warp takes one head of one row.

#include "cuda/attention/launchers.hpp"
#include "cuda/kernels/common.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kHeadWarps = 4;

/// A lane's dimensions of a head.
template <class T, int kEach>
struct HeadValues {
  float at[kEach];

  __device__ HeadValues(const void* from, int width) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int d = i * kWarp + lane_index();
      at[i] = from != nullptr && d < width ? static_cast<float>(static_cast<const T*>(from)[d]) : 0;
    }
  }

  __device__ void store(T* to, int width) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (const int d = i * kWarp + lane_index(); d < width) to[d] = T(at[i]);
    }
  }

  /// Takes a layer norm's mean off, and gives the sum of squares.
  __device__ float centre(const Norm& norm) {
    float sum = 0;
#pragma unroll
    for (const float value : at) sum += value;
    const float mean = norm.kind == NormKind::Layer ? reduce_lanes(sum, Sum{}) / static_cast<float>(norm.width) : 0;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      at[i] = i * kWarp + lane_index() < norm.width ? at[i] - mean : 0;
      squares = fmaf(at[i], at[i], squares);
    }
    return reduce_lanes(squares, Sum{});
  }

  __device__ void scale(const Norm& norm, float squares, const HeadValues& weight, const HeadValues& bias) {
    const float scale = rsqrtf(squares / static_cast<float>(norm.width) + norm.epsilon);
#pragma unroll
    for (int i = 0; i < kEach; ++i) at[i] = fmaf(at[i] * scale, weight.at[i] + norm.offset, bias.at[i]);
  }
};

/// If values come from keys, a key's warp makes the value too.
template <class T, int kEach>
__global__ void heads_kernel(Step step, HeadRules rules, Rows qkv) {
  using Head = HeadValues<T, kEach>;
  pdl_launch_dependents();
  const auto row = static_cast<int>(blockIdx.x);
  const int index = static_cast<int>(blockIdx.y) * kHeadWarps + warp_index();
  const int size = rules.head_stride;
  const bool is_query = index < rules.heads;
  const bool is_value = index >= rules.heads + rules.kv_heads;
  const Norm norm = is_query ? rules.query_norm : is_value ? rules.value_norm : rules.key_norm;
  const bool spans = rules.spans() && !is_value;
  const bool makes_value = rules.values_from_keys && !is_query && !is_value;
  const size_t skipped = spans ? sizeof(T) * size * (is_query ? index : index - rules.heads) : 0;
  const Head weight(norm.weight + skipped, size);
  const Head bias(norm.bias, size);
  const float temperature =
      is_query && rules.temperature.gain != 0 ? rules.temperature.at(step.rows[row].position_id) : 1;
  pdl_wait();
  const bool is_changed = norm.weight != nullptr || rules.limit > 0 || makes_value || temperature != 1;
  if (index * size >= qkv.width || !is_changed || (is_value && rules.values_from_keys)) return;

  T* head = qkv.row<T>(row) + index * size;
  Head x(head, size);
#pragma unroll
  for (float& value : x.at) {
    if (rules.limit > 0 && fabsf(value) > rules.limit) value = copysignf(rules.limit, value);
  }
  if (makes_value) {
    const Norm& own = rules.value_norm;
    Head value = x;
    if (own.weight != nullptr) value.scale(own, value.centre(own), {own.weight, size}, {own.bias, size});
    value.store(head + rules.kv_heads * size, size);
  }
  if (norm.weight != nullptr) x.scale(norm, spans ? rules.spanning.sum(row, is_query) : x.centre(norm), weight, bias);
#pragma unroll
  for (float& value : x.at) value *= temperature;
  x.store(head, size);
}

template <class T>
__global__ void squares_kernel(HeadRules rules, Rows qkv, Rows out) {
  begin_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  const int column = static_cast<int>(blockIdx.y) * kHeadWarps + warp_index();
  const int head = row < qkv.count ? rules.head_for(column) : -1;
  float squares = 0;
  for (int d = lane_index(); head >= 0 && d < rules.head_stride; d += kWarp) {
    const auto value = static_cast<float>(qkv.row<T>(row)[head * rules.head_stride + d]);
    squares = fmaf(value, value, squares);
  }
  squares = reduce_lanes(squares, Sum{});
  if (lane_index() == 0) out.row<float>(row)[column] = squares;
}

}  // namespace

void sum_head_squares(Stream& stream, const HeadRules& rules, Rows qkv, Rows out) {
  static_assert(kTile % kHeadWarps == 0);
  with_type(qkv.dtype, [&]<class T>(T) {
    stream.launch(squares_kernel<T>, {dim3(out.count, out.width / kHeadWarps), kHeadWarps * kWarp}, rules, qkv, out);
  });
}

void adjust_heads(Stream& stream, const Step& step, const HeadRules& rules, Rows qkv) {
  const dim3 grid(qkv.count, ceil_div(qkv.width / rules.head_stride, kHeadWarps));
  with_type(qkv.dtype, [&]<class T>(T) {
    with_ceiling<kMaxUsualHeadSize, kMaxHeadSize>(rules.head_stride, [&](auto size) {
      stream.launch(heads_kernel<T, decltype(size)::value / kWarp>, {grid, kHeadWarps * kWarp}, step, rules, qkv);
    });
  });
}

}  // namespace shardwise::cuda
