// Rotates a step's queries and keys, and stores its keys and values in the cache. A block takes a row.

#include "cuda/attention/cache_codes.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kAppendThreads = 256;

/// A warp takes a key or a value.
template <class T>
__device__ void store_codes(const AttentionArguments& arguments, const BatchRow& row, T* qkv) {
  const Attention& layer = arguments.layer;
  for (int i = warp_index(); i < 2 * layer.kv_heads.size(); i += kAppendThreads / kWarp) {
    const CachedHead<CacheCode> cache(arguments, row, i / 2);
    const CacheCode* page = cache.page(row.position);
    const bool is_key = i % 2 == 0;
    store_head(qkv + (is_key ? layer.key_column(i / 2) : layer.value_column(i / 2)), layer.head_stride,
               is_key ? cache.keys(row.position) : cache.values(row.position),
               is_key ? cache.key_scale(page, row.position) : cache.value_scale(page, row.position));
  }
}

template <class T>
__global__ void append_kernel(AttentionArguments arguments, int first_row) {
  begin_kernel();
  const Attention& layer = arguments.layer;
  const int index = first_row + static_cast<int>(blockIdx.x);
  const BatchRow row = arguments.step.rows[index];
  T* qkv = arguments.qkv.row<T>(index);

  // Keys follow queries in the row, so one loop turns both in place.
  const int pairs = layer.rotary_pairs;
  const int heads = layer.heads.size() + (layer.appends ? layer.kv_heads.size() : 0);
  const bool halves = layer.rotary_layout == RotaryLayout::Halves;
  const auto* angles = reinterpret_cast<const float2*>(layer.rotary) + index * pairs;
  for (int pair = lane_index(); pair < pairs; pair += kWarp) {
    const float2 angle = angles[pair];
    T* first = qkv + (halves ? pair : 2 * pair);
    T* second = first + (halves ? pairs : 1);
    constexpr int kBatch = 4;  // Heads loaded before any is stored.
    for (int head = warp_index() * kBatch; head < heads; head += kAppendThreads / kWarp * kBatch) {
      float2 values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int offset = (head + i) * layer.head_stride;
        if (head + i < heads) values[i] = {static_cast<float>(first[offset]), static_cast<float>(second[offset])};
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (head + i >= heads) break;
        const int offset = (head + i) * layer.head_stride;
        first[offset] = T(fmaf(values[i].x, angle.x, -values[i].y * angle.y));
        second[offset] = T(fmaf(values[i].y, angle.x, values[i].x * angle.y));
      }
    }
  }
  if (!layer.appends) return;
  __syncthreads();
  if (layer.has_codes()) return store_codes(arguments, row, qkv);

  using Piece = Pack<T, sizeof(uint4) / sizeof(T)>;
  const int pieces = layer.head_stride * static_cast<int>(sizeof(T)) / static_cast<int>(sizeof(Piece));
  for (int i = thread_index(); i < layer.kv_heads.size() * pieces; i += kAppendThreads) {
    const int kv_head = i / pieces;
    const CachedHead<T> cache(arguments, row, kv_head);
    const Piece key = reinterpret_cast<const Piece*>(qkv + layer.key_column(kv_head))[i % pieces];
    const Piece value = reinterpret_cast<const Piece*>(qkv + layer.value_column(kv_head))[i % pieces];
    reinterpret_cast<Piece*>(cache.keys(row.position))[i % pieces] = key;
    reinterpret_cast<Piece*>(cache.values(row.position))[i % pieces] = value;
  }
}

}  // namespace

void append_to_cache(Stream& stream, const AttentionArguments& arguments, int first_row) {
  if (!arguments.layer.appends && arguments.layer.rotary_pairs == 0) return;
  with_type(arguments.qkv.dtype, [&]<class T>(T) {
    stream.launch(append_kernel<T>, {dim3(arguments.step.row_count - first_row), kAppendThreads}, arguments, first_row);
  });
}

}  // namespace shardwise::cuda
