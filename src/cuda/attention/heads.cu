// Limits, norms and temperatures for queries, keys and values.

#include "cuda/attention/attention.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kHeadWarps = 4;

/// A lane's dimensions of a head.
template <class T, int kEach>
struct HeadValues {
  float at[kEach];

  HeadValues() = default;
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

  /// A limit of 0 is none.
  __device__ void clamp(float limit) {
#pragma unroll
    for (float& value : at) {
      if (limit > 0 && fabsf(value) > limit) value = copysignf(limit, value);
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
__device__ void make_value(const HeadRules& rules, HeadValues<T, kEach> value, T* key) {
  const Norm& norm = rules.value_norm;
  const int size = rules.head_stride;
  if (norm.weight != nullptr) value.scale(norm, value.centre(norm), {norm.weight, size}, {norm.bias, size});
  value.store(key + rules.kv_heads * size, size);
}

/// Grid z is the kind: queries, keys or values. A warp takes kAtOnce neighbouring heads of it.
template <class T, int kEach, int kAtOnce>
__global__ void heads_kernel(Step step, const SHARDWISE_GRID_CONSTANT HeadRules rules, Rows qkv) {
  using Head = HeadValues<T, kEach>;
  pdl_launch_dependents();
  const auto row = static_cast<int>(blockIdx.x);
  const int first = (static_cast<int>(blockIdx.y) * kHeadWarps + warp_index()) * kAtOnce;
  const int size = rules.head_stride;
  const bool is_query = blockIdx.z == 0;
  const bool is_value = blockIdx.z == 2;
  const int count = is_query ? rules.heads : rules.kv_heads;
  const Norm& norm = is_query ? rules.query_norm : is_value ? rules.value_norm : rules.key_norm;
  const bool spans = rules.spans() && !is_value;
  const bool makes_value = rules.values_from_keys && !is_query;
  const float temperature =
      is_query && rules.temperature.gain != 0 ? rules.temperature.at(step.rows[row].position_id) : 1;
  if (first >= count || (norm.weight == nullptr && rules.limit == 0 && !makes_value && temperature == 1))
    return pdl_wait();
  const Head weight(norm.weight + (spans ? sizeof(T) * size * first : 0), size);
  const Head bias(norm.bias, size);
  T* heads = settled(qkv.row<T>(row) + (first + (is_query ? 0 : rules.heads) + (is_value ? rules.kv_heads : 0)) * size);
  pdl_wait();

  Head loaded[kAtOnce];
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) loaded[i] = {heads + min(i, count - 1 - first) * size, size};
#pragma unroll
  for (int i = 0; i < kAtOnce; ++i) {
    if (first + i >= count) break;
    Head& x = loaded[i];
    x.clamp(rules.limit);
    if (makes_value) make_value(rules, x, heads + i * size);
    if (norm.weight != nullptr) x.scale(norm, spans ? rules.spanning.sum(row, is_query) : x.centre(norm), weight, bias);
#pragma unroll
    for (float& value : x.at) value *= temperature;
    x.store(heads + i * size, size);
  }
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
  constexpr int kManyRows = 128;
  const bool changes_values = !rules.values_from_keys && (rules.value_norm.weight != nullptr || rules.limit > 0);
  const bool takes_several = qkv.count >= kManyRows && !rules.spans();
  with_type(qkv.dtype, [&]<class T>(T) {
    with_ceiling<128, kMaxUsualHeadSize, kMaxHeadSize>(rules.head_stride, [&](auto size) {
      constexpr int kEach = decltype(size)::value / kWarp;
      constexpr int kSeveral = decltype(size)::value > kMaxUsualHeadSize ? 1 : 8;
      const int block_heads = kHeadWarps * (takes_several ? kSeveral : 1);
      const dim3 grid(qkv.count, ceil_div(max_of(rules.heads, rules.kv_heads), block_heads), changes_values ? 3 : 2);
      stream.launch(takes_several ? heads_kernel<T, kEach, kSeveral> : heads_kernel<T, kEach, 1>,
                    {grid, kHeadWarps * kWarp}, step, rules, qkv);
    });
  });
}

}  // namespace shardwise::cuda
