// Attention for runs of tokens, a page of keys at a time with a running softmax, so that scores never reach
// memory. A block takes a tile of queries of one head, and each warp 16 of them. A page's values arrive while
// its scores are computed, and the next page's keys while its values are summed.

#include "cuda/kernels/softmax.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kThreads = 4 * kWarp;
constexpr int kRows = kPageTokens;  // Of every tile: queries, keys and values.
constexpr int kKeyTiles = kPageTokens / 8;

template <class T, int kSize>
struct alignas(16) Tile {
  static constexpr int kStride = kSize + 8;  // Keeps load_matrices free of bank conflicts.
  T at[kRows * kStride];

  /// Starts copying `rows` x `width` elements. The rest becomes zero, whatever the memory there holds.
  __device__ void fetch(const T* from, ptrdiff_t stride, int rows, int width) {
#pragma unroll
    for (int i = 0; i < kRows * kSize / 8; i += kThreads) {
      const int row = (i + thread_index()) / (kSize / 8);
      const int d = (i + thread_index()) % (kSize / 8) * 8;
      const bool present = row < rows && d < width;
      copy_async(at + row * kStride + d, from + (present ? row * stride + d : 0), present);
    }
  }
};

template <class T, int kSize>
struct SharedTiles {
  Tile<T, kSize> queries;
  Tile<T, kSize> keys;
  Tile<T, kSize> values;
};

/// A warp's 16 queries.
template <class T, int kSize>
struct Queries {
  static constexpr int kStride = Tile<T, kSize>::kStride;
  RunningSoftmax<T, kSize, kPageTokens> state;

  __device__ void multiply_keys(const SharedTiles<T, kSize>& shared) {
    const T* queries = shared.queries.at + 16 * warp_index() * kStride + quarters_down(kStride);
    const T* keys = shared.keys.at + quarters_across(kStride);
#pragma unroll
    for (int d = 0; d < kSize; d += 16) {
      const uint4 query = load_matrices<false>(queries + d);
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; tile += 2) {
        const uint4 key = load_matrices<false>(keys + 8 * tile * kStride + d);
        mma<T>(state.scores[tile], query, key.x, key.y);
        mma<T>(state.scores[tile + 1], query, key.z, key.w);
      }
    }
  }

  __device__ void add_page(const SharedTiles<T, kSize>& shared, const Attention& layer, const Scorer& scorer,
                           int position, int start, bool /*is_last*/) {
    state.weigh(layer, scorer, position, start);
    add_values(shared);
  }

  __device__ void add_values(const SharedTiles<T, kSize>& shared) {
    const T* values = shared.values.at + quarters_down(kStride);
#pragma unroll
    for (int key = 0; key < kPageTokens; key += 16) {
      const uint4 weights = state.weights(key);
#pragma unroll
      for (int d = 0; d < kSize; d += 16) {
        const uint4 value = load_matrices<true>(values + key * kStride + d);
        mma<T>(state.output[d / 8], weights, value.x, value.y);
        mma<T>(state.output[d / 8 + 1], weights, value.z, value.w);
      }
    }
  }

  __device__ void write(Rows out) const { state.write(out); }
};

/// The same with every rounding of decode_attention: its order of dimensions, its totals and its chunks.
template <class T, int kSize>
struct QueriesAsDecoded : Queries<T, kSize> {
  using Base = Queries<T, kSize>;
  using Base::kStride;
  using Base::state;
  float totals[4] = {};
  float merged[kSize / 8][4] = {};
  ChunkMerger mergers[2];

  __device__ void multiply_keys(const SharedTiles<T, kSize>& shared) {
#pragma unroll
    for (int d = 0; d < kSize; d += 32) {
      const auto piece = [&](const Tile<T, kSize>& tile, int row) {
        return *reinterpret_cast<const uint4*>(&tile.at[(row + lane_index() / 4) * kStride + d + lane_index() % 4 * 8]);
      };
      const uint4 low = piece(shared.queries, 16 * warp_index());
      const uint4 high = piece(shared.queries, 16 * warp_index() + 8);
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; ++tile)
        mma_32<T>(state.scores[tile], low, high, piece(shared.keys, 8 * tile));
    }
  }

  __device__ void add_page(const SharedTiles<T, kSize>& shared, const Attention& layer, const Scorer& scorer,
                           int position, int start, bool is_last) {
    const float2 shrink = state.template weigh<true>(layer, scorer, position, start);
    totals[0] *= shrink.x;
    totals[2] *= shrink.y;
    const uint32_t ones = pack_pair<T>(1, 1);
#pragma unroll
    for (int key = 0; key < kPageTokens; key += 16) mma<T>(totals, state.weights(key), ones, ones);
    this->add_values(shared);
    if (!is_last && (start + kPageTokens) % chunk_keys(kSize) != 0) return;

#pragma unroll
    for (int side = 0; side < 2; ++side) mergers[side].take(state.largest[side], totals[2 * side]);
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      merged[i / 4][i % 4] = mergers[i % 4 / 2].joined(merged[i / 4][i % 4], state.output[i / 4][i % 4]);
    }
    state = {};
    totals[0] = totals[2] = 0;
  }

  __device__ void write(Rows out) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      state.write_side(out, side, [&](int tile, int i) { return merged[tile][i] / mergers[side].total; });
    }
  }
};

template <class T, int kSize, bool kAsDecoded>
__global__ void __launch_bounds__(kThreads, kSize > (kAsDecoded ? 64 : 128) ? 2 : 3)
    prefill_kernel(const AttentionArguments arguments) {
  extern __shared__ uint4 shared_memory[];
  auto& shared = *reinterpret_cast<SharedTiles<T, kSize>*>(shared_memory);
  begin_kernel();
  const QueryTile tile(arguments.step, kRows);
  if (tile.rows.size() == 0) return;

  const Attention& layer = arguments.layer;
  const int size = layer.head_stride;
  const CachedHead<T> cache(arguments, tile.first, layer.kv_head_of(tile.head()));
  const Scorer scorer(layer, tile.head());
  const auto [begin, end] = tile.keys(layer);

  shared.queries.fetch(arguments.qkv.row<T>(tile.rows.begin) + tile.head() * size, arguments.qkv.stride,
                       tile.rows.size(), size);
  const T* keys = cache.keys(begin);
  shared.keys.fetch(keys, size, end - begin, size);
  std::conditional_t<kAsDecoded, QueriesAsDecoded<T, kSize>, Queries<T, kSize>> queries;
  for (int start = begin; start < end; start += kPageTokens) {
    const int next = start + kPageTokens;
    const T* values = keys + kPageTokens * size;
    if (next < end) keys = cache.keys(next);
    wait_for_copies();
    __syncthreads();
    shared.values.fetch(values, size, end - start, size);
#pragma unroll
    for (int i = 0; i < 4 * kKeyTiles; ++i) queries.state.scores[i / 4][i % 4] = 0;
    queries.multiply_keys(shared);
    wait_for_copies();
    __syncthreads();
    if (next < end) shared.keys.fetch(keys, size, end - next, size);
    queries.add_page(shared, layer, scorer, tile.first.position + 16 * warp_index(), start, next >= end);
  }
  queries.write(tile.warp_output(arguments));
}

}  // namespace

void prefill_attention(Queue& queue, const AttentionArguments& arguments, bool as_decoded) {
  with_16_bit_type(arguments.layer.cache_type, [&]<class T>(T) {
    with_ceiling<64, 96, 128, kMaxHeadSize>(arguments.layer.head_stride, [&](auto size) {
      constexpr int kSize = decltype(size)::value;
      queue.launch(as_decoded ? prefill_kernel<T, kSize, true> : prefill_kernel<T, kSize, false>,
                   {QueryTile::grid(arguments, kRows), kThreads, sizeof(SharedTiles<T, kSize>)}, arguments);
    });
  });
}

}  // namespace shardwise::cuda
