// Attention for runs of tokens, a page of keys at a time with a running softmax, so that scores never reach
// memory. A block takes a tile of queries of one head, and each warp 16 of them. A page's values arrive while
// its scores are computed, and the next page's keys while its values are summed.

#include "cuda/attention/cache_codes.cuh"
#include "cuda/attention/softmax.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kPrefillThreads = 4 * kWarp;
constexpr int kRows = kPageTokens;  // Of every tile: queries, keys and values.
constexpr int kKeyTiles = kPageTokens / 8;

/// The usual padding keeps load_matrices free of bank conflicts.
template <class T, int kSize, int kPadding = 8>
struct alignas(16) Tile {
  static constexpr int kStride = kSize + kPadding;
  T at[kRows * kStride];

  /// Starts copying `rows` x `width` elements. The rest becomes zero, whatever the memory there holds.
  __device__ void fetch(const T* from, ptrdiff_t stride, int rows, int width) {
    constexpr int kLanes = kSize % 64 == 0 ? 8 : 4;  // For a row.
    const int first = thread_index() % kLanes * 8;
#pragma unroll 1
    for (int row = thread_index() / kLanes; row < kRows; row += kPrefillThreads / kLanes) {
#pragma unroll
      for (int d = 0; d < kSize; d += 8 * kLanes) {
        copy_async(at + row * kStride + first + d, from + row * stride + first + d, row < rows && first + d < width);
      }
    }
  }
};

/// Fills a tile from a page: `fetch`, wait_for_copies, `finish`, and then a barrier.
template <class T, int kSize, class Stored>
class TileFiller {
 public:
  /// `from` is the first key or value of the page, at the tile's first dimension.
  template <class AnyTile>
  __device__ void fetch(AnyTile& tile, const Stored* from, const CacheScale* scales, int stride, int rows, int width) {
    if constexpr (kIsCoded<Stored>) {
      widener_.fetch(from, scales, stride, rows, width, places(tile));
    } else {
      tile.fetch(from, stride, rows, width);
    }
  }

  template <class AnyTile>
  __device__ void finish(AnyTile& tile) const {
    if constexpr (kIsCoded<Stored>) widener_.finish(places(tile));
  }

 private:
  template <class AnyTile>
  static __device__ auto places(AnyTile& tile) {
    return [&tile](int row, int d) { return tile.at + row * AnyTile::kStride + d; };
  }

  PageWidener<T, kSize> widener_;
};

template <class T, int kSize>
__device__ __forceinline__ void add_values(RunningSoftmax<T, kSize, kPageTokens>& state, const Tile<T, kSize>& tile) {
  constexpr int kStride = Tile<T, kSize>::kStride;
  const T* values = tile.at + quarters_down(kStride);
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

/// A warp's 16 queries.
template <class Element, class Cached, int kSize>
struct Queries {
  using T = Element;
  using Stored = Cached;
  static constexpr int kKeySize = kSize;
  static constexpr int kValueSize = kSize;  // A block's share of a head's output.
  static constexpr int kShares = 1;
  static constexpr int kBlocks = kSize > 128 ? 2 : 3;  // On a multiprocessor.
  using KeyTile = Tile<T, kSize>;
  static constexpr int kStride = KeyTile::kStride;
  RunningSoftmax<T, kSize, kPageTokens> state;

  __device__ void multiply_keys(const KeyTile& query_tile, const KeyTile& key_tile) {
    const T* queries = query_tile.at + 16 * warp_index() * kStride + quarters_down(kStride);
    const T* keys = key_tile.at + quarters_across(kStride);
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

  __device__ void add_page(const Tile<T, kSize>& values, const Attention& layer, const Scorer& scorer,
                           const QueryTile& queries, int start, bool /*is_last*/) {
    state.shrink(state.weigh(layer, scorer, queries, start));
    add_values(state, values);
  }

  __device__ void write(const Scorer& scorer, Rows out) const { state.write(scorer, out); }
};

/// The same with every rounding of decode_attention: its order of dimensions, its totals and its chunks. That takes
/// twice the registers for the output, so two blocks share the largest heads.
template <class Element, class Cached, int kSize>
struct QueriesAsDecoded {
  using T = Element;
  using Stored = Cached;
  static constexpr int kKeySize = kSize;
  static constexpr int kValueSize = min_of(kSize, 128);
  static constexpr int kShares = kSize / kValueSize;
  static constexpr int kBlocks = kSize > 64 ? 2 : 3;
  // Two rows' pieces then cover all banks.
  using KeyTile = Tile<T, kSize, kIsCoded<Stored> ? 8 : kSize % 64 == 0 ? 32 : 0>;
  RunningSoftmax<T, kValueSize, kPageTokens> state;
  float totals[4] = {};
  float merged[kValueSize / 8][4] = {};
  ChunkMerger mergers[2];

  __device__ void multiply_keys(const KeyTile& queries, const KeyTile& keys) {
#pragma unroll
    for (int d = 0; d < kSize; d += 32) {
      const auto piece = [&](const KeyTile& tile, int row) {
        return *reinterpret_cast<const uint4*>(
            &tile.at[(row + lane_index() / 4) * KeyTile::kStride + key_piece<Stored>(d)]);
      };
      const uint4 low = piece(queries, 16 * warp_index());
      const uint4 high = piece(queries, 16 * warp_index() + 8);
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; ++tile) mma_32<T>(state.scores[tile], low, high, piece(keys, 8 * tile));
    }
  }

  __device__ void add_page(const Tile<T, kValueSize>& values, const Attention& layer, const Scorer& scorer,
                           const QueryTile& queries, int start, bool is_last) {
    const float2 shrink = state.template weigh<true>(layer, scorer, queries, start);
    state.shrink(shrink);
    totals[0] *= shrink.x;
    totals[2] *= shrink.y;
    const uint32_t ones = pack_pair<T>(1, 1);
#pragma unroll
    for (int key = 0; key < kPageTokens; key += 16) mma<T>(totals, state.weights(key), ones, ones);
    add_values(state, values);
    if (!is_last && (start + kPageTokens) % chunk_keys(kSize) != 0) return;

#pragma unroll
    for (int side = 0; side < 2; ++side) mergers[side].take(state.largest[side], totals[2 * side]);
#pragma unroll
    for (int i = 0; i < kValueSize / 2; ++i) {
      merged[i / 4][i % 4] = mergers[i % 4 / 2].joined(merged[i / 4][i % 4], state.output[i / 4][i % 4]);
    }
    state = {};
    totals[0] = totals[2] = 0;
  }

  __device__ void write(const Scorer& scorer, Rows out) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float scale = fast_inverse(scorer.with_sink(mergers[side].total, mergers[side].largest));
      state.write_side(out, side, [&](int tile, int i) { return merged[tile][i] * scale; });
    }
  }
};

template <class Warp>
struct PrefillTiles {
  Warp::KeyTile queries;
  Warp::KeyTile keys;
  Tile<typename Warp::T, Warp::kValueSize> values;
};

template <class Warp>
__global__ void __launch_bounds__(kPrefillThreads, Warp::kBlocks) prefill_kernel(const AttentionArguments arguments) {
  using T = Warp::T;
  using Stored = Warp::Stored;
  extern __shared__ uint4 shared_memory[];
  auto& shared = *reinterpret_cast<PrefillTiles<Warp>*>(shared_memory);
  begin_kernel();
  const QueryTile tile(arguments.step, kRows);
  if (tile.rows.size() == 0) return;

  const Attention& layer = arguments.layer;
  const int size = layer.head_stride;
  const int head = static_cast<int>(blockIdx.x) / Warp::kShares;
  const int skipped = static_cast<int>(blockIdx.x) % Warp::kShares * Warp::kValueSize;  // Dimensions of the output.
  const CachedHead<Stored> cache(arguments, tile.first, layer.kv_head_of(head));
  const Scorer scorer(layer, head);
  const auto [begin, end] = tile.keys(layer);

  shared.queries.fetch(arguments.qkv.row<T>(tile.rows.begin) + head * size, arguments.qkv.stride, tile.rows.size(),
                       size);
  const Stored* keys = cache.keys(begin);
  TileFiller<T, Warp::kKeySize, Stored> key_filler;
  TileFiller<T, Warp::kValueSize, Stored> value_filler;
  key_filler.fetch(shared.keys, keys, cache.key_scale(keys, 0), size, end - begin, size);
  Warp warp;
  for (int start = begin; start < end; start += kPageTokens) {
    const int next = start + kPageTokens;
    const Stored* values = keys + kPageTokens * size + skipped;
    const CacheScale* value_scales = cache.value_scale(keys, 0);
    if (next < end) keys = cache.keys(next);
    wait_for_copies();
    key_filler.finish(shared.keys);
    __syncthreads();
    value_filler.fetch(shared.values, values, value_scales, size, end - start, size - skipped);
#pragma unroll
    for (int i = 0; i < 4 * kKeyTiles; ++i) warp.state.scores[i / 4][i % 4] = 0;
    warp.multiply_keys(shared.queries, shared.keys);
    wait_for_copies();
    value_filler.finish(shared.values);
    __syncthreads();
    if (next < end) key_filler.fetch(shared.keys, keys, cache.key_scale(keys, 0), size, end - next, size);
    warp.add_page(shared.values, layer, scorer, tile, start, next >= end);
  }
  warp.write(scorer, tile.warp_output(arguments, head).columns(skipped, size - skipped));
}

template <class Warp>
void launch(Stream& stream, const AttentionArguments& arguments) {
  dim3 grid = QueryTile::grid(arguments, kRows);
  grid.x *= Warp::kShares;
  stream.launch(prefill_kernel<Warp>, {grid, kPrefillThreads, sizeof(PrefillTiles<Warp>)}, arguments);
}

}  // namespace

void prefill_attention(Stream& stream, const AttentionArguments& arguments, bool as_decoded) {
  with_16_bit_type(arguments.layer.cache_type, [&]<class T>(T) {
    with_stored<T>(arguments.layer, [&]<class Stored>(Stored) {
      with_head_size<Stored>(arguments.layer, [&](auto size) {
        constexpr int kSize = decltype(size)::value;
        (as_decoded ? launch<QueriesAsDecoded<T, Stored, kSize>> : launch<Queries<T, Stored, kSize>>)(stream,
                                                                                                      arguments);
      });
    });
  });
}

}  // namespace shardwise::cuda
