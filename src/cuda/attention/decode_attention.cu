// Attention for sequences that bring one new token, fused with its rotation and its entry into the cache.
//
// A block takes chunks of one key/value head, with up to eight of the query heads that read it. Chunk edges depend
// on the position alone, and the last block to finish merges the chunks in order, so a sequence's bits do not depend
// on the batch. Old keys go to registers and old values to shared memory: the first chunk's while the kernel that
// makes the query is still running, and the next one's as soon as there is room.
//
// Within a chunk the softmax runs on from page to page, so that prefill_attention can give the same bits.

#include "cuda/attention/attention.cuh"
#include "cuda/kernels/tensor_core.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kDecodeThreads = kWarps * kWarp;
constexpr int kHeads = 8;  // The narrow side of a matrix instruction.

template <class T, int kSize>
struct SharedTiles {
  static constexpr int kChunk = chunk_keys(kSize);
  // The paddings keep each access free of bank conflicts.
  alignas(16) T values[kChunk][kSize + 8];
  alignas(16) T queries[kHeads][kSize + 32];
  alignas(16) T new_key[kSize];
  alignas(16) T new_value[kSize];
  alignas(16) T weights[kHeads][kChunk + 8];
  alignas(16) float largest[kWarps][kHeads];
  bool is_last;
};

/// One block's work: every gridDim.y-th chunk.
template <class T, int kSize>
class Block {
 public:
  using Shared = SharedTiles<T, kSize>;
  static constexpr int kChunk = Shared::kChunk;
  static constexpr int kKeyRows = kChunk / kWarps / 8;  // Keys of which a lane holds a part.
  static constexpr int kSlabs = kSize / 32;
  static constexpr int kPages = kChunk / kPageTokens;
  static constexpr int kPageWarps = kWarps / kPages;

  __device__ Block(const AttentionArguments& arguments, int head_tiles, Shared& shared)
      : arguments_(arguments),
        layer_(arguments.layer),
        shared_(shared),
        index_(static_cast<int>(blockIdx.z)),
        row_(arguments.step.rows[index_]),
        kv_head_(static_cast<int>(blockIdx.x) / head_tiles),
        stores_token_(blockIdx.x % head_tiles == 0 && layer_.appends),
        cache_(arguments, row_, kv_head_) {
    const Range readers = layer_.readers(kv_head_);
    const int first_head = readers.begin + static_cast<int>(blockIdx.x) % head_tiles * kHeads;
    heads_ = {first_head, min(first_head + kHeads, readers.end)};
    first_key_ = layer_.first_visible(row_.position);
    chunks_ = {first_key_ / kChunk, row_.position / kChunk + 1};
    start_ = (chunks_.begin + static_cast<int>(blockIdx.y)) * kChunk;
  }

  __device__ bool has_work() const { return heads_.size() > 0 && start_ <= row_.position; }

  __device__ void run(ChunkScratch scratch) {
    const int leap = static_cast<int>(gridDim.y) * kChunk;
    T* pages = look_up(start_);
    T* next_pages = look_up(start_ + leap);
    fetch_keys(start_, pages);
    fetch_values(pages);
    pdl_wait();
    take_new_token();
    for (;;) {
      const bool goes_on = start_ + leap <= row_.position;
      if (own_key() < kChunk) store_new_token(pages);
      pages = next_pages;
      next_pages = look_up(start_ + 2 * leap);
      float scores[kKeyRows / 2][4] = {};
      multiply_keys(scores);
      if (goes_on) fetch_keys(start_ + leap, pages);
      weigh(scores);
      sum_values(scratch.results);
      if (!goes_on) break;
      start_ += leap;
      __syncthreads();
      fetch_values(pages);
    }
    if (chunks_.size() > 1 && arrives_last(scratch.arrivals)) merge(scratch.results);
  }

 private:
  __device__ bool is_cached(int position) const { return position >= first_key_ && position < row_.position; }

  /// Lane i gets the keys of a chunk's page i. This goes first, since a load returns only after those before it.
  __device__ T* look_up(int start) const {
    return cache_.keys(min(start / kPageTokens + lane_index() % kPages, row_.position / kPageTokens) * kPageTokens);
  }

  __device__ T* key_in(T* pages, int key) const {
    const uint64_t page = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(pages), key / kPageTokens);
    return bits_as<T*>(page) + key % kPageTokens * layer_.head_stride;
  }

  __device__ void fetch_keys(int start, T* pages) {
    const int stride = layer_.head_stride;
    const int first = start + warp_index() * 8 * kKeyRows;
    const T* keys = key_in(pages, first - start);
#pragma unroll
    for (int i = 0; i < kKeyRows * kSlabs; ++i) {
      const int key = i / kSlabs * 8 + lane_index() / 4;
      const int d = i % kSlabs * 32 + lane_index() % 4 * 8;
      keys_[i / kSlabs][i % kSlabs] = load_streaming(keys + key * stride + d, is_cached(first + key) && d < stride);
    }
  }

  __device__ void fetch_values(T* pages) {
    const int stride = layer_.head_stride;
#pragma unroll
    for (int page = 0; page < kChunk; page += kPageTokens) {
      if (page > own_key()) break;
      const T* values = key_in(pages, page) + kPageTokens * stride;
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) {
        const int key = (i * kDecodeThreads + thread_index()) / (kSize / 8);
        const int d = (i * kDecodeThreads + thread_index()) % (kSize / 8) * 8;
        if (page + key == own_key()) continue;
        copy_async(&shared_.values[page + key][d], values + key * stride + d,
                   is_cached(start_ + page + key) && d < stride);
      }
    }
  }

  /// Brings in the queries, and the new key and value. An earlier layer may have cached those already.
  __device__ void take_new_token() {
    constexpr int kAtOnce = kDecodeThreads / kSize;  // Heads that the block's threads cover.
    const T* qkv = arguments_.qkv.template row<T>(index_);
    const int stride = layer_.head_stride;
    const int d = thread_index() % kSize;
    const int first = thread_index() / kSize;
    const Rotation rotate(layer_, index_, min(d, stride - 1));
    const T* keys = layer_.appends ? qkv + layer_.key_column(kv_head_) : cache_.keys(row_.position);
    const T* values = layer_.appends ? qkv + layer_.value_column(kv_head_) : keys + kPageTokens * stride;
    const T turned = rotate(keys);
    const T key = layer_.appends ? turned : keys[min(d, stride - 1)];
    const T value = values[min(d, stride - 1)];
    T queries[kHeads / kAtOnce];
#pragma unroll
    for (int i = 0; i < kHeads / kAtOnce; ++i) {
      queries[i] = rotate(qkv + min(heads_.begin + first + i * kAtOnce, heads_.end - 1) * stride);
    }
    const auto padded = [&](T element) { return d < stride ? element : T(0.0F); };
#pragma unroll
    for (int i = 0; i < kHeads / kAtOnce; ++i) {
      if (first < kAtOnce) shared_.queries[first + i * kAtOnce][d] = padded(queries[i]);
    }
    if (first == 0) {
      shared_.new_key[d] = padded(key);
      shared_.new_value[d] = padded(value);
    }
    __syncthreads();
  }

  __device__ void store_new_token(T* pages) {
    T* key = key_in(pages, own_key());
    const int d = thread_index();
    if (d < kSize) shared_.values[own_key()][d] = shared_.new_value[d];
    if (d >= layer_.head_stride || !stores_token_) return;
    key[d] = shared_.new_key[d];
    key[kPageTokens * layer_.head_stride + d] = shared_.new_value[d];
  }

  __device__ void multiply_keys(float (&scores)[kKeyRows / 2][4]) {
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
  }

  /// Leaves the softmax weights in shared memory, with the largest score of each warp.
  __device__ void weigh(float (&scores)[kKeyRows / 2][4]) {
    const Scorer scorers[2] = {{layer_, min(heads_.begin + my_head(0), heads_.end - 1)},
                               {layer_, min(heads_.begin + my_head(1), heads_.end - 1)}};
#pragma unroll
    for (int side = 0; side < 2; ++side) {  // Its branches would keep the sides below from interleaving.
      scorers[side].adjust<kKeyRows>([&](int i) -> float& { return scores[i / 2][i % 2 * 2 + side]; },
                                     [&](int i) { return start_ + my_key(i); });
    }
    float tops[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float largest = kNoScore;
#pragma unroll
      for (int i = 0; i < kKeyRows; ++i) {
        float& score = scores[i / 2][i % 2 * 2 + side];
        score = scorers[side].masked(score, own_key() - my_key(i), row_.position - first_key_ + 1);
        largest = fmaxf(largest, score);
      }
      tops[side] = reduce_lanes<4>(largest, Max{});
    }
    if (lane_index() < 4) *reinterpret_cast<float2*>(&shared_.largest[warp_index()][my_head(0)]) = {tops[0], tops[1]};
    __syncthreads();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float largest = kNoScore;
      float mine = kNoScore;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        largest = fmaxf(largest, shared_.largest[warp][my_head(side)]);
        largest_[warp / kPageWarps][side] = largest;
        if (warp / kPageWarps == warp_index() / kPageWarps) mine = largest;
      }
#pragma unroll
      for (int i = 0; i < kKeyRows; ++i) {
        shared_.weights[my_head(side)][my_key(i)] = T(fast_exp2(scores[i / 2][i % 2 * 2 + side] - mine));
      }
    }
    wait_for_copies();
    __syncthreads();
  }

  /// Sums the weighted values, each warp for 16 dimensions at a time. A sequence's only chunk writes the output.
  __device__ void sum_values(float* results) {
    for (int d = 16 * warp_index(); d < layer_.head_stride; d += 16 * kWarps) {
      float sums[4] = {};
      float totals[4] = {};
      const uint32_t ones = pack_pair<T>(1, 1);
      const T* values = &shared_.values[0][d] + quarters_across(kSize + 8);
      const T* weights = &shared_.weights[lane_index() / 4][lane_index() % 4 * 2];
#pragma unroll
      for (int page = 0; page < kPages; ++page) {
        const int first = page * kPageTokens;
        if (start_ + first + kPageTokens <= first_key_ || first > own_key()) continue;
#pragma unroll
        for (int side = 0; side < 2 && page > 0; ++side) {
          const float shrink = fast_exp2(largest_[max(page - 1, 0)][side] - largest_[page][side]);
          sums[side] *= shrink;
          sums[2 + side] *= shrink;
          totals[side] *= shrink;
        }
#pragma unroll
        for (int key = first; key < first + kPageTokens; key += 16) {
          const uint32_t low = *reinterpret_cast<const uint32_t*>(weights + key);
          const uint32_t high = *reinterpret_cast<const uint32_t*>(weights + key + 8);
          mma<T>(sums, load_matrices<true>(values + key * (kSize + 8)), low, high);
          mma<T>(totals, {ones, ones, ones, ones}, low, high);
        }
      }
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int head = heads_.begin + my_head(side);
        if (head >= heads_.end) continue;
        const float total = totals[side];
        const int dimension = d + lane_index() / 4;
        if (chunks_.size() == 1) {
          const float scale = fast_inverse(Scorer(layer_, head).with_sink(total, largest_[kPages - 1][side]));
          output(head)[dimension] = T(sums[side] * scale);
          output(head)[dimension + 8] = T(sums[2 + side] * scale);
          continue;
        }
        float* result = result_of(results, start_ / kChunk, head);
        result[dimension] = sums[side];
        result[dimension + 8] = sums[2 + side];
        if (dimension == 0)
          *reinterpret_cast<float2*>(result + layer_.head_stride) = {largest_[kPages - 1][side], total};
      }
    }
  }

  __device__ bool arrives_last(int* arrivals) {
    const unsigned others = min(chunks_.size(), static_cast<int>(gridDim.y)) - 1;
    __syncthreads();
    if (others == 0) return true;
    if (thread_index() == 0) {
      __threadfence();
      auto* count = reinterpret_cast<unsigned*>(arrivals) + index_ * layer_.heads.size() + heads_.begin;
      shared_.is_last = atomicInc(count, others) == others;  // The last one also wraps it to zero.
      __threadfence();
    }
    __syncthreads();
    return shared_.is_last;
  }

  /// A warp takes 64 dimensions of a head, and loads 32 chunks before it uses any.
  __device__ void merge(float* results) {
    const int pairs = layer_.head_stride / 2;
    const int slices = ceil_div(pairs, kWarp);
    const int pitch = layer_.heads.size() * (pairs + kResultTail / 2);
    for (int task = warp_index(); task < heads_.size() * slices; task += kWarps) {
      const int head = heads_.begin + task / slices;
      const int pair = min(task % slices * kWarp + lane_index(), pairs - 1);
      ChunkMerger merger;
      float2 sum{};
      for (int first = chunks_.begin; first < chunks_.end; first += kWarp) {
        const auto* result = reinterpret_cast<const float2*>(result_of(results, first, head));
        const int count = chunks_.end - first;
        const float2 tail = lane_index() < count ? __ldcg(result + lane_index() * pitch + pairs) : float2{kNoScore, 0};
        float2 parts[kWarp];
        result += pair;
#pragma unroll
        for (int j = 0; j < kWarp; ++j, result += pitch) {
          asm volatile("" : "+l"(result));  // Or the compiler keeps all 32 offsets, and spills them.
          parts[j] = j < count ? __ldcg(result) : float2{};
        }
#pragma unroll
        for (int j = 0; j < kWarp; ++j) {
          if (j % 4 == 0 && j >= count) break;
          merger.take(__shfl_sync(kAllLanes, tail.x, j), __shfl_sync(kAllLanes, tail.y, j));
          sum = {merger.joined(sum.x, parts[j].x), merger.joined(sum.y, parts[j].y)};
        }
      }
      if (task % slices * kWarp + lane_index() >= pairs) continue;
      const float scale = fast_inverse(Scorer(layer_, head).with_sink(merger.total, merger.largest));
      reinterpret_cast<uint32_t*>(output(head))[pair] = pack_pair<T>(sum.x * scale, sum.y * scale);
    }
  }

  __device__ int own_key() const { return row_.position - start_; }
  static __device__ int my_key(int i) { return (warp_index() * kKeyRows + i) * 8 + lane_index() / 4; }
  static __device__ int my_head(int side) { return lane_index() % 4 * 2 + side; }
  __device__ T* output(int head) const { return arguments_.out.template row<T>(index_) + head * layer_.head_stride; }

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
  Range chunks_;  // All that the query sees.
  int start_;     // Position of the present chunk's first key.
  int first_key_;
  uint4 keys_[kKeyRows][kSlabs];
  float largest_[kPages][2];  // Up to the end of each page.
};

template <class T, int kSize>
__global__ void __launch_bounds__(kDecodeThreads, 2)
    decode_kernel(const AttentionArguments arguments, int head_tiles, ChunkScratch scratch) {
  extern __shared__ uint4 shared_memory[];
  pdl_launch_dependents();
  Block<T, kSize> block(arguments, head_tiles, *reinterpret_cast<SharedTiles<T, kSize>*>(shared_memory));
  if (block.has_work()) block.run(scratch);
}

}  // namespace

void decode_attention(Stream& stream, const AttentionArguments& arguments, ChunkScratch scratch) {
  const Attention& layer = arguments.layer;
  const int keys = chunk_keys(layer.head_stride);
  int chunks = ceil_div(arguments.step.max_decode_context, keys);
  if (layer.window > 0) chunks = min_of(chunks, ceil_div(layer.window - 1, keys) + 1);
  const int head_tiles = ceil_div(min_of(layer.group, layer.heads.size()), kHeads);
  // Enough blocks to even out sequences of unequal length, but few enough that each finds several chunks.
  constexpr int kBlocksEach = 16;  // For a multiprocessor.
  const int heads = layer.kv_heads.size() * head_tiles;
  const int sharers = max_of(1, kBlocksEach * stream.multiprocessors() / (heads * arguments.step.decode_rows));
  const dim3 grid(heads, min_of(chunks, sharers), arguments.step.decode_rows);
  with_16_bit_type(layer.cache_type, [&]<class T>(T) {
    with_ceiling<64, 96, 128, kMaxUsualHeadSize>(layer.head_stride, [&](auto size) {
      constexpr int kSize = decltype(size)::value;
      stream.launch(decode_kernel<T, kSize>, {grid, kDecodeThreads, sizeof(SharedTiles<T, kSize>)}, arguments,
                    head_tiles, scratch);
    });
  });
}

}  // namespace shardwise::cuda
