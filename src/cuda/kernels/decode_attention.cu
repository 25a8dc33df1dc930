// Attention for sequences that bring one new token, fused with its rotation and its entry into the cache.
//
// A block takes one chunk of one key/value head, with up to eight of the query heads that read it. Chunk edges
// depend on the position alone, and the last block to finish merges the chunks in order, so a sequence's bits
// do not depend on the batch. Old keys go to registers and old values to shared memory while the kernel that
// makes the query is still running.

#include "cuda/kernels/attention.cuh"
#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kHeads = 8;  // The narrow side of a matrix instruction.

template <class T, int kSize>
struct SharedTiles {
  static constexpr int kChunk = chunk_keys(kSize);
  // The paddings keep each access free of bank conflicts.
  alignas(16) T values[kChunk][kSize + 8];
  alignas(16) T queries[kHeads][kSize + 32];
  alignas(16) T new_key[kSize];
  alignas(16) T weights[kHeads][kChunk + 8];
  float largest[kWarps][kHeads];
  float total[kWarps][kHeads];
  bool is_last;
};

/// One block's work, in the order that the kernel calls it.
template <class T, int kSize>
class Chunk {
 public:
  using Shared = SharedTiles<T, kSize>;
  static constexpr int kChunk = Shared::kChunk;
  static constexpr int kKeyRows = kChunk / kWarps / 8;  // Keys of which a lane holds a part.
  static constexpr int kSlabs = kSize / 32;

  __device__ Chunk(const AttentionArguments& arguments, int head_tiles, Shared& shared)
      : arguments_(arguments),
        layer_(arguments.layer),
        shared_(shared),
        index_(static_cast<int>(blockIdx.z)),
        row_(arguments.step.rows[index_]),
        kv_head_(static_cast<int>(blockIdx.x) / head_tiles),
        stores_token_(blockIdx.x % head_tiles == 0),
        cache_(arguments, row_, kv_head_) {
    const Range readers = layer_.readers(kv_head_);
    const int first_head = readers.begin + static_cast<int>(blockIdx.x) % head_tiles * kHeads;
    heads_ = {first_head, min(first_head + kHeads, readers.end)};
    const int first_key = layer_.first_visible(row_.position);
    chunks_ = {first_key / kChunk, row_.position / kChunk + 1};
    start_ = (chunks_.begin + static_cast<int>(blockIdx.y)) * kChunk;
    old_keys_ = {max(first_key - start_, 0), min(row_.position - start_, kChunk)};
  }

  __device__ bool has_work() const { return heads_.size() > 0 && start_ <= row_.position; }

  __device__ void fetch_cache() {
    const int stride = layer_.head_stride;
    const int first = warp_index() * 8 * kKeyRows;
    const T* keys = cache_.keys(min(start_ + first, row_.position));
#pragma unroll
    for (int i = 0; i < kKeyRows * kSlabs; ++i) {
      const int key = i / kSlabs * 8 + lane_index() / 4;
      const int d = i % kSlabs * 32 + lane_index() % 4 * 8;
      keys_[i / kSlabs][i % kSlabs] =
          load_streaming(keys + key * stride + d, old_keys_.contains(first + key) && d < stride);
    }
#pragma unroll
    for (int page = 0; page < kChunk; page += kPageTokens) {
      if (page > own_key()) break;
      const T* values = cache_.values(start_ + page);
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) {
        const int key = (i * kThreads + thread_index()) / (kSize / 8);
        const int d = (i * kThreads + thread_index()) % (kSize / 8) * 8;
        const bool present = old_keys_.contains(page + key) && d < stride;
        if (page + key == own_key()) continue;
        copy_async(&shared_.values[page + key][d], values + (present ? key * stride + d : 0), present);
      }
    }
  }

  /// Brings in the queries, and the new key and value if they fall in this chunk.
  __device__ void take_new_token() {
    const T* qkv = arguments_.qkv.template row<T>(index_);
    const bool owns_token = own_key() < kChunk;
    const int stride = layer_.head_stride;
    const int d = thread_index() % kSize;
    constexpr int kAtOnce = kThreads / kSize;  // Heads that the block's threads cover.
    const int first = thread_index() / kSize;
    const bool active = first < kAtOnce;
    const bool present = active && d < stride;

    T key(0.0F);
    T value(0.0F);
    if (owns_token && present && first == 0) {
      key = rotated(layer_, index_, qkv + layer_.key_column(kv_head_), d);
      value = qkv[layer_.value_column(kv_head_) + d];
    }
    T queries[kHeads / kAtOnce];
#pragma unroll
    for (int i = 0; i < kHeads / kAtOnce; ++i) {
      const int head = heads_.begin + first + i * kAtOnce;
      queries[i] = present && head < heads_.end ? rotated(layer_, index_, qkv + head * stride, d) : T(0.0F);
    }
#pragma unroll
    for (int i = 0; i < kHeads / kAtOnce; ++i) {
      if (active) shared_.queries[first + i * kAtOnce][d] = queries[i];
    }
    if (owns_token && first == 0) {
      shared_.new_key[d] = key;
      shared_.values[own_key()][d] = value;
      if (present && stores_token_) {
        cache_.keys(row_.position)[d] = key;
        cache_.values(row_.position)[d] = value;
      }
    }
    __syncthreads();
  }

  /// Leaves the softmax weights in shared memory, with their largest score and total for each warp.
  __device__ void weigh() {
    float scores[kKeyRows / 2][4] = {};
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int d = slab * 32 + lane_index() % 4 * 8;
#pragma unroll
      for (int i = 0; i < kKeyRows; ++i) {
        if (my_key(i) == own_key()) keys_[i][slab] = *reinterpret_cast<const uint4*>(&shared_.new_key[d]);
      }
      const uint4 query = *reinterpret_cast<const uint4*>(&shared_.queries[lane_index() / 4][d]);
#pragma unroll
      for (int tile = 0; tile < kKeyRows / 2; ++tile) {
        mma_32<T>(scores[tile], keys_[2 * tile][slab], keys_[2 * tile + 1][slab], query);
      }
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Scorer scorer(layer_, min(heads_.begin + my_head(side), heads_.end - 1));
      float largest = kNoScore;
#pragma unroll
      for (int i = 0; i < kKeyRows; ++i) {
        float& score = scores[i / 2][i % 2 * 2 + side];
        score = scorer.masked(score, own_key() - my_key(i));
        largest = fmaxf(largest, score);
      }
      largest = reduce_lanes<4>(largest, Max{});
      if (lane_index() < 4) shared_.largest[warp_index()][my_head(side)] = largest;
    }
    __syncthreads();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      largest_[side] = over_warps(shared_.largest, side, Max{});
      float total = 0;
#pragma unroll
      for (int i = 0; i < kKeyRows; ++i) {
        const T weight(exp2f(scores[i / 2][i % 2 * 2 + side] - largest_[side]));
        shared_.weights[my_head(side)][my_key(i)] = weight;
        total += static_cast<float>(weight);
      }
      total = reduce_lanes<4>(total, Sum{});
      if (lane_index() < 4) shared_.total[warp_index()][my_head(side)] = total;
    }
    wait_for_copies();
    __syncthreads();
  }

  /// Sums the weighted values, each warp for 16 dimensions at a time. A sequence's only chunk writes the output.
  __device__ void sum_values(float* results) {
    for (int d = 16 * warp_index(); d < layer_.head_stride; d += 16 * kWarps) {
      float sums[4] = {};
      const T* values = &shared_.values[0][d] + quarters_across(kSize + 8);
      const T* weights = &shared_.weights[lane_index() / 4][lane_index() % 4 * 2];
      for (int page = old_keys_.begin / kPageTokens * kPageTokens; page < kChunk && page <= own_key();
           page += kPageTokens) {
#pragma unroll
        for (int key = page; key < page + kPageTokens; key += 16) {
          mma<T>(sums, load_matrices<true>(values + key * (kSize + 8)),
                 *reinterpret_cast<const uint32_t*>(weights + key),
                 *reinterpret_cast<const uint32_t*>(weights + key + 8));
        }
      }
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int head = heads_.begin + my_head(side);
        if (head >= heads_.end) continue;
        const float total = over_warps(shared_.total, side, Sum{});
        const int dimension = d + lane_index() / 4;
        if (chunks_.size() == 1) {
          output(head)[dimension] = T(sums[side] / total);
          output(head)[dimension + 8] = T(sums[2 + side] / total);
          continue;
        }
        float* result = result_of(results, start_ / kChunk, head);
        result[dimension] = sums[side];
        result[dimension + 8] = sums[2 + side];
        if (dimension == 0) *reinterpret_cast<float2*>(result + layer_.head_stride) = {largest_[side], total};
      }
    }
  }

  __device__ void merge_if_last(ChunkScratch scratch) {
    if (chunks_.size() == 1) return;
    __syncthreads();
    if (thread_index() == 0) {
      __threadfence();
      auto* arrivals = reinterpret_cast<unsigned*>(scratch.arrivals) + index_ * layer_.heads.size() + heads_.begin;
      const unsigned others = chunks_.size() - 1;
      shared_.is_last = atomicInc(arrivals, others) == others;  // The last one also wraps it to zero.
      __threadfence();
    }
    __syncthreads();
    if (!shared_.is_last) return;

    const int pairs = layer_.head_stride / 2;
    for (int i = thread_index(); i < heads_.size() * pairs; i += kThreads) {
      const int head = heads_.begin + i / pairs;
      float largest = kNoScore;
      float total = 0;
      float2 sum{};
      constexpr int kAhead = 8;  // Chunks loaded before any is used.
      for (int first = chunks_.begin; first < chunks_.end; first += kAhead) {
        float2 parts[kAhead];
        float2 tails[kAhead];
#pragma unroll
        for (int j = 0; j < kAhead; ++j) {
          const auto* result = reinterpret_cast<const float2*>(result_of(scratch.results, first + j, head));
          parts[j] = first + j < chunks_.end ? __ldcg(result + i % pairs) : float2{};
          tails[j] = first + j < chunks_.end ? __ldcg(result + pairs) : float2{kNoScore, 0};
        }
#pragma unroll
        for (int j = 0; j < kAhead; ++j) {
          const float top = fmaxf(largest, tails[j].x);
          const float kept = exp2f(largest - top);
          const float added = exp2f(tails[j].x - top);
          sum = {fmaf(sum.x, kept, parts[j].x * added), fmaf(sum.y, kept, parts[j].y * added)};
          total = fmaf(total, kept, tails[j].y * added);
          largest = top;
        }
      }
      reinterpret_cast<uint32_t*>(output(head))[i % pairs] = pack_pair<T>(sum.x / total, sum.y / total);
    }
  }

 private:
  __device__ int own_key() const { return row_.position - start_; }
  static __device__ int my_key(int i) { return (warp_index() * kKeyRows + i) * 8 + lane_index() / 4; }
  static __device__ int my_head(int side) { return lane_index() % 4 * 2 + side; }
  __device__ T* output(int head) const { return arguments_.out.template row<T>(index_) + head * layer_.head_stride; }

  template <class Combine>
  static __device__ float over_warps(const float (&by_warp)[kWarps][kHeads], int side, Combine combine) {
    float value = by_warp[0][my_head(side)];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) value = combine(value, by_warp[warp][my_head(side)]);
    return value;
  }

  // Page tables do not overlap, so slots numbered from them do not either, given one spare for each sequence.
  __device__ float* result_of(float* results, int chunk, int head) const {
    const ptrdiff_t slot = row_.page_table / (kChunk / kPageTokens) + index_ + chunk;
    return results + (slot * layer_.heads.size() + head) * (layer_.head_stride + kResultTail);
  }

  const AttentionArguments& arguments_;
  const Attention& layer_;
  Shared& shared_;
  int index_;  // Of the sequence, and of its row.
  BatchRow row_;
  int kv_head_;
  bool stores_token_;
  CachedHead<T> cache_;
  Range heads_;
  Range chunks_;    // All that the query sees.
  int start_;       // Position of this chunk's first key.
  Range old_keys_;  // The visible ones that are already in the cache, counted from start_.
  uint4 keys_[kKeyRows][kSlabs];
  float largest_[2];
};

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 2)
    decode_kernel(const AttentionArguments arguments, int head_tiles, ChunkScratch scratch) {
  extern __shared__ uint4 shared_memory[];
  release_next_kernel();
  Chunk<T, kSize> chunk(arguments, head_tiles, *reinterpret_cast<SharedTiles<T, kSize>*>(shared_memory));
  if (!chunk.has_work()) return;
  chunk.fetch_cache();
  wait_for_inputs();
  chunk.take_new_token();
  chunk.weigh();
  chunk.sum_values(scratch.results);
  chunk.merge_if_last(scratch);
}

}  // namespace

void decode_attention(Queue& queue, const AttentionArguments& arguments, ChunkScratch scratch) {
  const Attention& layer = arguments.layer;
  const int keys = chunk_keys(layer.head_stride);
  int chunks = ceil_div(arguments.step.single_context, keys);
  if (layer.window > 0) chunks = min_of(chunks, ceil_div(layer.window - 1, keys) + 1);
  const int head_tiles = ceil_div(min_of(layer.group, layer.heads.size()), kHeads);
  const dim3 grid(layer.kv_heads.size() * head_tiles, chunks, arguments.step.single_count);
  with_16_bit_type(layer.cache_type, [&]<class T>(T) {
    with_ceiling<64, 96, 128, kMaxHeadSize>(layer.head_stride, [&](auto size) {
      constexpr int kSize = decltype(size)::value;
      queue.launch(decode_kernel<T, kSize>, {grid, kThreads, sizeof(SharedTiles<T, kSize>)}, arguments, head_tiles,
                   scratch);
    });
  });
}

}  // namespace shardwise::cuda
