// Attention for runs of tokens, a page of keys at a time with a running softmax, so that scores never reach
// memory. A block takes a tile of queries of one head, and each warp 16 of them. A page's values arrive while
// its scores are computed, and the next page's keys while its values are summed.

#include "cuda/kernels/attention.cuh"
#include "cuda/kernels/tensor_core.cuh"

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

/// A warp's 16 queries. A lane holds parts of rows g and g + 8, called sides 0 and 1.
template <class T, int kSize>
struct WarpState {
  static constexpr int kStride = Tile<T, kSize>::kStride;

  float scores[kKeyTiles][4];
  float output[kSize / 8][4] = {};
  float largest[2] = {kNoScore, kNoScore};
  float total[2] = {};

  __device__ void multiply_keys(const SharedTiles<T, kSize>& shared) {
    const T* queries = shared.queries.at + 16 * warp_index() * kStride + quarters_down(kStride);
    const T* keys = shared.keys.at + quarters_across(kStride);
#pragma unroll
    for (int i = 0; i < 4 * kKeyTiles; ++i) scores[i / 4][i % 4] = 0;
#pragma unroll
    for (int d = 0; d < kSize; d += 16) {
      const uint4 query = load_matrices<false>(queries + d);
#pragma unroll
      for (int tile = 0; tile < kKeyTiles; tile += 2) {
        const uint4 key = load_matrices<false>(keys + 8 * tile * kStride + d);
        mma<T>(scores[tile], query, key.x, key.y);
        mma<T>(scores[tile + 1], query, key.z, key.w);
      }
    }
  }

  /// Turns products into weights. `distance` leads from the page's first key to the warp's first query.
  __device__ void weigh(const Scorer& scorer, int distance, bool at_edge) {
    distance += lane_index() / 4 - lane_index() % 4 * 2;
    if (at_edge || !scorer.is_plain()) {
#pragma unroll
      for (int i = 0; i < 4 * kKeyTiles; ++i) {
        scores[i / 4][i % 4] = scorer.masked(scores[i / 4][i % 4], distance + i / 2 % 2 * 8 - i / 4 * 8 - i % 2);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kKeyTiles; ++i) scores[i / 4][i % 4] *= scorer.scale();
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float top = largest[side];
#pragma unroll
      for (int i = 0; i < 2 * kKeyTiles; ++i) top = fmaxf(top, scores[i / 2][2 * side + i % 2]);
      top = reduce_lanes<1, 2>(top, Max{});
      const float shrink = fast_exp2(largest[side] - top);
      largest[side] = top;
      total[side] *= shrink;
#pragma unroll
      for (int i = 0; i < kSize / 4; ++i) output[i / 2][2 * side + i % 2] *= shrink;
#pragma unroll
      for (int i = 0; i < 2 * kKeyTiles; ++i) {
        float& score = scores[i / 2][2 * side + i % 2];
        score = fast_exp2(score - top);
        total[side] += score;
      }
    }
  }

  __device__ void add_values(const SharedTiles<T, kSize>& shared) {
    const T* values = shared.values.at + quarters_down(kStride);
#pragma unroll
    for (int tile = 0; tile < kKeyTiles; tile += 2) {
      const uint4 weights{pack_pair<T>(scores[tile][0], scores[tile][1]),
                          pack_pair<T>(scores[tile][2], scores[tile][3]),
                          pack_pair<T>(scores[tile + 1][0], scores[tile + 1][1]),
                          pack_pair<T>(scores[tile + 1][2], scores[tile + 1][3])};
#pragma unroll
      for (int d = 0; d < kSize; d += 16) {
        const uint4 value = load_matrices<true>(values + 8 * tile * kStride + d);
        mma<T>(output[d / 8], weights, value.x, value.y);
        mma<T>(output[d / 8 + 1], weights, value.z, value.w);
      }
    }
  }

  /// `out` is the block's rows of its head.
  __device__ void write(Rows out) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float scale = 1 / reduce_lanes<1, 2>(total[side], Sum{});
      const int row = 16 * warp_index() + 8 * side + lane_index() / 4;
#pragma unroll
      for (int d = 0; d < kSize; d += 8) {
        if (row >= out.count || d >= out.width) break;
        reinterpret_cast<uint32_t*>(out.row<T>(row) + d)[lane_index() % 4] =
            pack_pair<T>(output[d / 8][2 * side] * scale, output[d / 8][2 * side + 1] * scale);
      }
    }
  }

  static __device__ float fast_exp2(float x) {
    float result = 0;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }
};

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, kSize > 128 ? 2 : 3) prefill_kernel(const AttentionArguments arguments) {
  extern __shared__ uint4 shared_memory[];
  auto& shared = *reinterpret_cast<SharedTiles<T, kSize>*>(shared_memory);
  begin_kernel();
  const QueryTile tile(arguments.step, kRows);
  if (tile.rows.size() == 0) return;

  const Attention& layer = arguments.layer;
  const int head = static_cast<int>(blockIdx.x);
  const int size = layer.head_stride;
  const CachedHead<T> cache(arguments, tile.first, layer.kv_head_of(head));
  const Scorer scorer(layer, head);
  const int end = tile.first.position + tile.rows.size();
  const int begin = layer.first_visible(tile.first.position) / kPageTokens * kPageTokens;
  const int warp_position = tile.first.position + 16 * warp_index();

  shared.queries.fetch(arguments.qkv.row<T>(tile.rows.begin) + head * size, arguments.qkv.stride, tile.rows.size(),
                       size);
  const T* keys = cache.keys(begin);
  shared.keys.fetch(keys, size, end - begin, size);
  WarpState<T, kSize> state;
  for (int start = begin; start < end; start += kPageTokens) {
    const int next = start + kPageTokens;
    const T* values = keys + kPageTokens * size;
    if (next < end) keys = cache.keys(next);
    wait_for_copies();
    __syncthreads();
    shared.values.fetch(values, size, end - start, size);
    state.multiply_keys(shared);
    wait_for_copies();
    __syncthreads();
    if (next < end) shared.keys.fetch(keys, size, end - next, size);
    state.weigh(scorer, warp_position - start,
                next - 1 > warp_position || start < layer.first_visible(warp_position + 15));
    state.add_values(shared);
  }
  state.write(arguments.out.rows(tile.rows.begin, tile.rows.size()).columns(head * size, size));
}

}  // namespace

void prefill_attention(Queue& queue, const AttentionArguments& arguments) {
  with_16_bit_type(arguments.layer.cache_type, [&]<class T>(T) {
    with_ceiling<64, 96, 128, kMaxHeadSize>(arguments.layer.head_stride, [&](auto size) {
      constexpr int kSize = decltype(size)::value;
      queue.launch(prefill_kernel<T, kSize>,
                   {QueryTile::grid(arguments, kRows), kThreads, sizeof(SharedTiles<T, kSize>)}, arguments);
    });
  });
}

}  // namespace shardwise::cuda
