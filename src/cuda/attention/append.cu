// Rotates a step's queries and keys, and stores its keys and values in the cache. A block takes some key/value heads of
// a row, with the queries that read them: all if rows are many, and one if they are few.

#include <algorithm>

#include "cuda/attention/cache_codes.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kAppendWarps = 8;
constexpr int kAppendThreads = kAppendWarps * kWarp;

/// A warp takes a key or a value.
template <class T>
__device__ void store_codes(const AttentionArguments& arguments, const BatchRow& row, Range kv_heads, T* qkv) {
  const Attention& layer = arguments.layer;
  for (int i = 2 * kv_heads.begin + warp_index(); i < 2 * kv_heads.end; i += kAppendWarps) {
    const CachedHead<CacheCode> cache(arguments, row, i / 2);
    const CacheCode* page = cache.page(row.position);
    const bool is_key = i % 2 == 0;
    store_head(qkv + (is_key ? layer.key_column(i / 2) : layer.value_column(i / 2)), layer.head_stride,
               is_key ? cache.keys(row.position) : cache.values(row.position),
               is_key ? cache.key_scale(page, row.position) : cache.value_scale(page, row.position));
  }
}

/// In place. A warp takes 32 pairs of a few heads at a time.
template <class T>
__device__ void rotate_heads(const Attention& layer, int index, Range kv_heads, T* qkv) {
  constexpr int kBatch = 4;  // Heads loaded before any is stored.
  const Range queries = layer.readers(kv_heads);
  const int heads = queries.size() + (layer.appends ? kv_heads.size() : 0);
  const auto column_of = [&](int head) {
    return head < queries.size() ? (queries.begin + head) * layer.head_stride
                                 : layer.key_column(kv_heads.begin + head - queries.size());
  };
  const int pairs = layer.rotary_pairs;
  const int slabs = ceil_div(pairs, kWarp);
  const bool halves = layer.rotary_layout == RotaryLayout::Halves;
  for (int task = warp_index(); task < slabs * ceil_div(heads, kBatch); task += kAppendWarps) {
    const int head = task / slabs * kBatch;
    const int pair = task % slabs * kWarp + lane_index();
    if (pair >= pairs) continue;
    const float2 angle = reinterpret_cast<const float2*>(layer.rotary)[index * pairs + pair];
    T* first = qkv + (halves ? pair : 2 * pair);
    T* second = first + (halves ? pairs : 1);
    float2 values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int offset = column_of(min(head + i, heads - 1));
      values[i] = {static_cast<float>(first[offset]), static_cast<float>(second[offset])};
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (head + i >= heads) break;
      const int offset = column_of(head + i);
      first[offset] = T(fmaf(values[i].x, angle.x, -values[i].y * angle.y));
      second[offset] = T(fmaf(values[i].y, angle.x, values[i].x * angle.y));
    }
  }
}

template <class T>
__global__ void append_kernel(AttentionArguments arguments, int first_row) {
  pdl_launch_dependents();
  const Attention& layer = arguments.layer;
  const int index = first_row + static_cast<int>(blockIdx.x);
  const Range kv_heads = even_part(layer.kv_heads.size(), static_cast<int>(gridDim.y), static_cast<int>(blockIdx.y));
  const BatchRow row = arguments.step.rows[index];
  T* keys = settled(CachedHead<T>(arguments, row, 0).keys(row.position));  // Of the first head, unless it has codes.
  T* qkv = arguments.qkv.row<T>(index);
  pdl_wait();
  if (layer.appends)
    replace_nans_of_drafts(arguments.step, index, qkv + layer.value_column(kv_heads.begin),
                           kv_heads.size() * layer.head_stride);
  rotate_heads(layer, index, kv_heads, qkv);
  if (!layer.appends) return;
  __syncthreads();
  if (layer.has_codes()) return store_codes(arguments, row, kv_heads, qkv);

  using Piece = Pack<T, sizeof(uint4) / sizeof(T)>;
  const int pieces = layer.head_stride * static_cast<int>(sizeof(T)) / static_cast<int>(sizeof(Piece));
  for (int i = thread_index(); i < kv_heads.size() * pieces; i += kAppendThreads) {
    const int kv_head = kv_heads.begin + i / pieces;
    Piece* cached = reinterpret_cast<Piece*>(keys) + 2 * kv_head * kPageTokens * pieces + i % pieces;
    const Piece key = reinterpret_cast<const Piece*>(qkv + layer.key_column(kv_head))[i % pieces];
    const Piece value = reinterpret_cast<const Piece*>(qkv + layer.value_column(kv_head))[i % pieces];
    cached[0] = key;
    cached[kPageTokens * pieces] = value;
  }
}

}  // namespace

void append_to_cache(Stream& stream, const AttentionArguments& arguments, int first_row) {
  constexpr int kBlocksEach = 2;  // For a multiprocessor.
  const Attention& layer = arguments.layer;
  if (!layer.appends && layer.rotary_pairs == 0) return;
  const int rows = arguments.step.row_count - first_row;
  const int shares = std::clamp(kBlocksEach * stream.multiprocessors() / rows, 1, layer.kv_heads.size());
  with_type(arguments.qkv.dtype, [&]<class T>(T) {
    stream.launch(append_kernel<T>, {dim3(rows, shares), kAppendThreads}, arguments, first_row);
  });
}

}  // namespace shardwise::cuda
