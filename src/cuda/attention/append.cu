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

/// For the neighbouring lanes, a power of two, that have all of a head between them.
template <class T>
__device__ __forceinline__ void norm_head(const Attention& layer, Pack<T, 4> (&held)[2],
                                          const Pack<T, 4> (&weights)[2]) {
  const int lanes = layer.head_stride / 8;
  const unsigned all = (kAllLanes >> (kWarp - lanes)) << (lane_index() & -lanes);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto value = static_cast<float>(held[i / 4].at[i % 4]);
    squares = fmaf(value, value, squares);
  }
#pragma unroll
  for (int gap = 1; gap < kWarp; gap *= 2) squares += gap < lanes ? __shfl_xor_sync(all, squares, gap) : 0;
  const float factor = rms_factor(layer, squares);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    held[i / 4].at[i % 4] = normed(layer, held[i / 4].at[i % 4], factor, weights[i / 4].at[i % 4]);
}

/// The same for the heads from `first` on, of which a lane has the dimensions from `low` and from `high` on.
template <class T, int kCount>
__device__ __forceinline__ void norm_heads(const Attention& layer, Pack<T, 4> (&held)[kCount][2], int first,
                                           int queries, int low, int high) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto* weights =
        reinterpret_cast<const Pack<T, 4>*>(first + i < queries ? layer.norms.query : layer.norms.key);
    norm_head(layer, held[i], {weights[low / 4], weights[high / 4]});
  }
}

/// In place. A thread takes kPairs neighbouring pairs of a head, of a few heads at a time.
template <int kPairs, bool kHalves, bool kNorms = false, class T>
__device__ __forceinline__ void rotate_pairs(const Attention& layer, int index, Range kv_heads, T* qkv) {
  constexpr int kBatch = 3;  // Heads loaded before any is stored.
  using Part = Pack<T, kPairs>;
  const Range queries = layer.readers(kv_heads);
  const int heads = queries.size() + (layer.appends ? kv_heads.size() : 0);
  const auto column_of = [&](int head) {
    return head < queries.size() ? (queries.begin + head) * layer.head_stride
                                 : layer.key_column(kv_heads.begin + head - queries.size());
  };
  const int pairs = layer.rotary_pairs;
  const int parts = pairs / kPairs;
  for (int task = thread_index(); task < parts * ceil_div(heads, kBatch); task += kAppendThreads) {
    const int head = task / parts * kBatch;
    const int pair = task % parts * kPairs;
    const float2* angles = reinterpret_cast<const float2*>(layer.rotary) + index * pairs + pair;
    const auto place_of = [&](int second) { return kHalves ? pair + second * pairs : 2 * pair + second * kPairs; };
    const auto part_of = [&](int i, int second) -> Part& {
      return *reinterpret_cast<Part*>(qkv + column_of(min(head + i, heads - 1)) + place_of(second));
    };
    Part held[kBatch][2];
    float2 angle[kPairs];
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i) held[i / 2][i % 2] = part_of(i / 2, i % 2);
#pragma unroll
    for (int j = 0; j < kPairs; ++j) angle[j] = angles[j];
    if constexpr (kNorms) norm_heads(layer, held, head, queries.size(), place_of(0), place_of(1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (head + i >= heads) break;
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        const auto element = [&](int place) -> T& { return held[i][place / kPairs].at[place % kPairs]; };
        T& first = element(kHalves ? j : 2 * j);
        T& second = element(kHalves ? kPairs + j : 2 * j + 1);
        const float2 values{static_cast<float>(first), static_cast<float>(second)};
        first = T(fmaf(values.x, angle[j].x, -values.y * angle[j].y));
        second = T(fmaf(values.y, angle[j].x, values.x * angle[j].y));
      }
      part_of(i, 0) = held[i][0];
      part_of(i, 1) = held[i][1];
    }
  }
}

template <class T>
__device__ __forceinline__ void rotate_heads(const Attention& layer, int index, Range kv_heads, T* qkv) {
  const bool halves = layer.rotary_layout == RotaryLayout::Halves;
  if (layer.rotary_pairs % 4 == 0)
    return halves ? rotate_pairs<4, true>(layer, index, kv_heads, qkv)
                  : rotate_pairs<4, false>(layer, index, kv_heads, qkv);
  halves ? rotate_pairs<1, true>(layer, index, kv_heads, qkv) : rotate_pairs<1, false>(layer, index, kv_heads, qkv);
}

template <class T, bool kNorms>
__global__ void append_kernel(AttentionArguments arguments, int first_row) {
  pdl_launch_dependents();
  const Attention& layer = arguments.layer;
  const int index = first_row + static_cast<int>(blockIdx.x);
  const Range kv_heads = even_part(layer.kv_heads.size(), static_cast<int>(gridDim.y), static_cast<int>(blockIdx.y));
  const BatchRow row = arguments.step.rows[index];
  T* keys = settled(CachedHead<T>(arguments, row, 0).keys(row.position));  // Of the first head, unless it has codes.
  T* qkv = arguments.qkv.row<T>(index);
  if (kNorms) prefetch_norms<T>(layer);
  pdl_wait();
  if (layer.appends)
    replace_nans_of_drafts(arguments.step, index, qkv + layer.value_column(kv_heads.begin),
                           kv_heads.size() * layer.head_stride);
  kNorms ? rotate_pairs<4, true, true>(layer, index, kv_heads, qkv) : rotate_heads(layer, index, kv_heads, qkv);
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

bool can_fuse_norms(const HeadRules& rules, const Attention& layer) {
  const int size = layer.head_stride;
  const auto is_plain = [&](const Norm& norm) {
    return norm.weight != nullptr && norm.bias == nullptr && norm.kind == NormKind::Rms && norm.width == size &&
           norm.epsilon == rules.query_norm.epsilon && norm.offset == rules.query_norm.offset;
  };
  const bool has_more = rules.limit > 0 || rules.value_norm.weight != nullptr || rules.values_from_keys ||
                        rules.temperature.gain != 0 || rules.spans();
  return is_plain(rules.query_norm) && is_plain(rules.key_norm) && !has_more && layer.appends && layer.latent == 0 &&
         (size == 64 || size == 128 || size == 256) && 2 * layer.rotary_pairs == size &&
         layer.rotary_layout == RotaryLayout::Halves;
}

void append_to_cache(Stream& stream, const AttentionArguments& arguments, int first_row) {
  constexpr int kBlocksEach = 2;  // For a multiprocessor.
  const Attention& layer = arguments.layer;
  if (!layer.appends && layer.rotary_pairs == 0) return;
  const int rows = arguments.step.row_count - first_row;
  const int shares = std::clamp(kBlocksEach * stream.multiprocessors() / rows, 1, layer.kv_heads.size());
  with_type(arguments.qkv.dtype, [&]<class T>(T) {
    stream.launch(layer.norms.query != nullptr ? append_kernel<T, true> : append_kernel<T, false>,
                  {dim3(rows, shares), kAppendThreads}, arguments, first_row);
  });
}

}  // namespace shardwise::cuda
