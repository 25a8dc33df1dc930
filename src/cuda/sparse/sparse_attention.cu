// Attention to the keys that each row has chosen. Rows share none, so prompts and decoding take one kernel.
//
// A block takes 16 heads of one row through tiles of 32 keys, which it gathers into shared memory. Its warps share both
// products out by dimensions. Few rows share their keys among blocks too, whose results a second kernel merges in
// order.

#include "cuda/attention/cache_codes.cuh"
#include "cuda/sparse/launchers.hpp"

namespace shardwise::cuda {
namespace sparse {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kKeys = 32;
constexpr int kListedKeys = 256;  // Whose addresses are looked up together.
constexpr int kStride = kMaxKeySize + 8;
static_assert(2 * kMaxUsualHeadSize <= kMaxKeySize);

struct Plan {
  AttentionArguments arguments;
  SparseKeys keys;
  float* results;
  int shares;
  int share;  // Keys.

  __device__ float* result_of(int row, int index, int head) const {
    const Attention& layer = arguments.layer;
    return results + ((row * shares + index) * layer.heads.size() + head) * (layer.value_width() + kResultTail);
  }

  /// From a key's first element to its value's.
  __device__ int to_value() const {
    const Attention& layer = arguments.layer;
    return layer.latent > 0 ? layer.head_stride - layer.latent : kPageTokens * layer.head_stride;
  }
};

template <class Stored>
struct Key {
  const Stored* elements;
  CacheScale scales[2];  // Of codes: its own and its value's.

  static __device__ Key find(const Plan& plan, int index, int kv_head, int key) {
    const BatchRow& row = plan.arguments.step.rows[index];
    const SparseKeys::Place place = plan.keys.place(plan.arguments.layer, row, index, key);
    Key found{};
    if (place.is_pooled) {
      found.elements = plan.keys.pooled.rows.row<const Stored>(plan.arguments.step, row, place.index);
      if constexpr (kIsCoded<Stored>)
        found.scales[0] = found.scales[1] = {found.elements[plan.keys.pooled.head_stride].bits};
      return found;
    }
    const CachedHead<Stored> cache(plan.arguments, row, kv_head);
    found.elements = cache.keys(place.index);
    if constexpr (kIsCoded<Stored>) {
      found.scales[0] = *cache.key_scale(cache.page(place.index), place.index);
      found.scales[1] = *cache.value_scale(cache.page(place.index), place.index);
    }
    return found;
  }
};

template <class T, class Stored>
struct Shared {
  alignas(16) T tiles[2][kKeys][kStride];  // A row is a latent, or a key and then its value.
  alignas(16) float scores[kWarps][kSparseHeads][kKeys + 8];
  Key<Stored> listed[kListedKeys];
};

/// Grid x is the row, y the tile of heads, and z the key/value head and the share.
template <class T, class Stored>
class Block {
 public:
  __device__ Block(const Plan& plan, Shared<T, Stored>& shared)
      : plan_(plan),
        layer_(plan.arguments.layer),
        shared_(shared),
        row_(static_cast<int>(blockIdx.x)),
        kv_head_(static_cast<int>(blockIdx.z) / plan.shares),
        share_(static_cast<int>(blockIdx.z) % plan.shares) {
    const Range readers = layer_.readers(kv_head_);
    const int first = readers.begin + static_cast<int>(blockIdx.y) * kSparseHeads;
    heads_ = {first, min(first + kSparseHeads, readers.end)};
  }

  __device__ void run() {
    const int end = min((share_ + 1) * plan_.share, plan_.keys.count(layer_, plan_.arguments.step.rows[row_]));
    pdl_wait();
    if (heads_.size() <= 0) return;
    load_queries();
    for (int first = share_ * plan_.share; first < end; first += kListedKeys) {
      const int count = min(end - first, kListedKeys);
      for (int key = thread_index(); key < count; key += kThreads)
        shared_.listed[key] = Key<Stored>::find(plan_, row_, kv_head_, first + key);
      __syncthreads();
      fetch(0, count);
      fetch(kKeys, count);
      for (int start = 0; start < count; start += kKeys) {
        wait_for_older_copies<1>();
        if constexpr (kIsCoded<Stored>) widen(start, count);
        __syncthreads();
        const T* tile = shared_.tiles[start / kKeys % 2][0];
        multiply_keys(tile);
        __syncthreads();
        add_values(tile + (layer_.latent > 0 ? plan_.to_value() : layer_.head_stride), count - start);
        __syncthreads();
        fetch(start + 2 * kKeys, count);
      }
    }
    finish();
  }

 private:
  static constexpr int kKeySteps = kMaxKeySize / 16 / kWarps;
  static constexpr int kValueSteps = kMaxHeadSize / 16 / kWarps;

  static __device__ int dimension_of(int step) { return 16 * (step * kWarps + warp_index()); }
  __device__ int head_of(int side) const { return heads_.begin + 8 * side + lane_index() / 4; }

  /// Calls `visit` with each of this thread's pieces of a tile: its place there and in the cache, its scale, and
  /// whether its key is one of the `count`.
  template <class Visitor>
  __device__ __forceinline__ void for_each_piece(int start, int count, Visitor visit) const {
#pragma unroll
    for (int row = thread_index() / 8; row < kKeys; row += kThreads / 8) {
      const Key<Stored> key = shared_.listed[min(start + row, count - 1)];
      for (int slab = 0; slab < layer_.slabs(); ++slab) {
        T* to = shared_.tiles[start / kKeys % 2][row] + slab * layer_.head_stride;
        const CacheScale scale = slab == 0 ? key.scales[0] : key.scales[1];
        for (int d = thread_index() % 8 * 8; d < layer_.head_stride; d += 64)
          visit(to + d, key.elements + slab * plan_.to_value() + d, scale, start + row < count);
      }
    }
  }

  __device__ void fetch(int start, int count) const {
    if (start < count) {
      for_each_piece(start, count, [](T* to, const Stored* from, CacheScale, bool present) {
        if constexpr (kIsCoded<Stored>) {
          copy_codes_async(to, from, present);
        } else {
          copy_async(to, from, present);
        }
      });
    }
    commit_copies();
  }

  __device__ void widen(int start, int count) const {
    for_each_piece(start, count, [](T* piece, const Stored*, CacheScale scale, bool) {
      Widener<T>::in_place(piece, Widener<T>::factors(scale.bits));
    });
  }

  __device__ void load_queries() {
    const uint32_t* rows[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const T* query =
          plan_.arguments.qkv.template row<T>(row_) + min(head_of(side), heads_.end - 1) * layer_.head_stride;
      rows[side] = reinterpret_cast<const uint32_t*>(query) + lane_index() % 4;
    }
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      const int pair = dimension_of(step) / 2;
      if (2 * pair < layer_.head_stride)
        query_[step] = {rows[0][pair], rows[1][pair], rows[0][pair + 4], rows[1][pair + 4]};
    }
  }

  __device__ float2* scores_at(int warp, int tile, int side) const {
    return reinterpret_cast<float2*>(
        &shared_.scores[warp][8 * side + lane_index() / 4][8 * tile + lane_index() % 4 * 2]);
  }

  __device__ void multiply_keys(const T* tile) const {
    float sums[kKeys / 8][4] = {};
    tile += quarters_across(kStride);
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      if (dimension_of(step) >= layer_.head_stride) break;
#pragma unroll
      for (int i = 0; i < kKeys / 8; i += 2) {
        const uint4 keys = load_matrices<false>(tile + 8 * i * kStride + dimension_of(step));
        mma<T>(sums[i], query_[step], keys.x, keys.y);
        mma<T>(sums[i + 1], query_[step], keys.z, keys.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kKeys / 8; ++i)
      *scores_at(warp_index(), i / 2, i % 2) = {sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]};
  }

  /// Every warp works the weights of a side's heads out for itself. Returns by how much their older ones shrink.
  __device__ __forceinline__ float weigh(int side, int count, float (&weights)[kKeys / 8][4]) {
    const float scale = layer_.scale * kLog2E;
    float top = largest_[side];
#pragma unroll
    for (int tile = 0; tile < kKeys / 8; ++tile) {
      float2 sum{};
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp)
        sum = {sum.x + scores_at(warp, tile, side)->x, sum.y + scores_at(warp, tile, side)->y};
      const int key = 8 * tile + lane_index() % 4 * 2;
      weights[tile][2 * side] = key < count ? sum.x * scale : -INFINITY;
      weights[tile][2 * side + 1] = key + 1 < count ? sum.y * scale : -INFINITY;
      top = fmaxf(top, fmaxf(weights[tile][2 * side], weights[tile][2 * side + 1]));
    }
    top = reduce_lanes<1, 2>(top, Max{});
    const float shrink = fast_exp2(largest_[side] - top);
    largest_[side] = top;
    total_[side] *= shrink;
#pragma unroll
    for (int i = 0; i < 2 * kKeys / 8; ++i) {
      float& weight = weights[i / 2][2 * side + i % 2];
      total_[side] += weight = fast_exp2(weight - top);
    }
    return shrink;
  }

  __device__ void add_values(const T* tile, int count) {
    float weights[kKeys / 8][4];
    const float shrinks[] = {weigh(0, count, weights), weigh(1, count, weights)};
    const uint4 operands[] = {packed<T>(weights), packed<T>(weights + 2)};
    tile += quarters_down(kStride);
#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) {
      if (dimension_of(step) >= layer_.value_width()) break;
#pragma unroll
      for (int i = 0; i < 8; ++i) output_[step][i / 4][i % 4] *= shrinks[i % 4 / 2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 values = load_matrices<true>(tile + 16 * half * kStride + dimension_of(step));
        mma<T>(output_[step][0], operands[half], values.x, values.y);
        mma<T>(output_[step][1], operands[half], values.z, values.w);
      }
    }
  }

  __device__ void finish() const {
    const int width = layer_.value_width();
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float total = reduce_lanes<1, 2>(total_[side], Sum{});
      const int head = head_of(side);
      if (head >= heads_.end) continue;
      auto* shared = plan_.shares > 1 ? reinterpret_cast<float2*>(plan_.result_of(row_, share_, head)) : nullptr;
      auto* out = reinterpret_cast<uint32_t*>(plan_.arguments.out.template row<T>(row_) + head * width);
      if (shared != nullptr && warp_index() == 0 && lane_index() % 4 == 0) shared[width / 2] = {largest_[side], total};
      const float scale = fast_inverse(Scorer(layer_, head).with_sink(total, largest_[side]));
#pragma unroll
      for (int i = 0; i < 2 * kValueSteps; ++i) {
        if (dimension_of(i / 2) >= width) break;
        const int pair = dimension_of(i / 2) / 2 + i % 2 * 4 + lane_index() % 4;
        const float2 sums{output_[i / 2][i % 2][2 * side], output_[i / 2][i % 2][2 * side + 1]};
        if (shared != nullptr) {
          shared[pair] = sums;
        } else {
          out[pair] = pack_pair<T>(sums.x * scale, sums.y * scale);
        }
      }
    }
  }

  const Plan& plan_;
  const Attention& layer_;
  Shared<T, Stored>& shared_;
  int row_;
  int kv_head_;
  int share_;
  Range heads_;
  uint4 query_[kKeySteps] = {};
  float largest_[2] = {kNoScore, kNoScore};
  float total_[2] = {};  // Of this lane's keys.
  float output_[kValueSteps][2][4] = {};
};

template <class T, class Stored>
__global__ void __launch_bounds__(kThreads, 2) sparse_kernel(const Plan plan) {
  extern __shared__ uint4 shared_memory[];
  pdl_launch_dependents();
  Block<T, Stored>(plan, *reinterpret_cast<Shared<T, Stored>*>(shared_memory)).run();
}

/// A block takes one head of one row, and a thread two of its dimensions.
template <class T>
__global__ void merge_kernel(const Plan plan) {
  constexpr int kAtOnce = 17;
  begin_kernel();
  const auto row = static_cast<int>(blockIdx.x);
  const auto head = static_cast<int>(blockIdx.y);
  const int pairs = plan.arguments.layer.value_width() / 2;
  if (thread_index() >= pairs) return;
  ChunkMerger merger;
  float2 sum{};
  for (int first = 0; first < plan.shares; first += kAtOnce) {
    float2 tails[kAtOnce];
    float2 parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto* result = reinterpret_cast<const float2*>(plan.result_of(row, first + i, head));
      tails[i] = first + i < plan.shares ? __ldcg(result + pairs) : float2{kNoScore, 0};
      parts[i] = first + i < plan.shares ? __ldcg(result + thread_index()) : float2{};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      merger.take(tails[i].x, tails[i].y);
      sum = {merger.joined(sum.x, parts[i].x), merger.joined(sum.y, parts[i].y)};
    }
  }
  const float scale = fast_inverse(Scorer(plan.arguments.layer, head).with_sink(merger.total, merger.largest));
  reinterpret_cast<uint32_t*>(plan.arguments.out.row<T>(row))[head * pairs + thread_index()] =
      pack_pair<T>(sum.x * scale, sum.y * scale);
}

constexpr int kPlainWarps = 16;

/// Without tensor cores, a block takes one head of one row. Its warps share the keys out, and merge at the end.
template <class T, class Stored>
__global__ void __launch_bounds__(kPlainWarps* kWarp) plain_kernel(const Plan plan) {
  __shared__ float outputs[kPlainWarps][kMaxHeadSize];
  begin_kernel();
  const Attention& layer = plan.arguments.layer;
  const auto row = static_cast<int>(blockIdx.x);
  const auto head = static_cast<int>(blockIdx.y);
  const int width = layer.value_width();
  const T* query = plan.arguments.qkv.row<T>(row) + head * layer.head_stride;
  const auto widened = [](Stored element, CacheScale scale) {
    if constexpr (kIsCoded<Stored>) {
      return widen_code(element, scale);
    } else {
      return static_cast<float>(element);
    }
  };
  float* output = outputs[warp_index()];
  for (int d = lane_index(); d < width; d += kWarp) output[d] = 0;
  ChunkMerger merger;
  for (int index = warp_index(); index < plan.keys.count(layer, plan.arguments.step.rows[row]); index += kPlainWarps) {
    const auto key = Key<Stored>::find(plan, row, layer.kv_head_of(head), index);
    float product = 0;
    for (int d = lane_index(); d < layer.head_stride; d += kWarp)
      product = fmaf(static_cast<float>(query[d]), widened(key.elements[d], key.scales[0]), product);
    merger.take(reduce_lanes(product, Sum{}) * layer.scale * kLog2E, 1);
    for (int d = lane_index(); d < width; d += kWarp)
      output[d] = merger.joined(output[d], widened(key.elements[plan.to_value() + d], key.scales[1]));
  }
  const float largest = reduce_block(merger.largest, Max{}, kNoScore);
  const float shrink = exp2f(merger.largest - largest);
  for (int d = lane_index(); d < width; d += kWarp) output[d] *= shrink;
  const float total = reduce_block(lane_index() == 0 ? merger.total * shrink : 0, Sum{}, 0.0F);
  if (thread_index() >= width) return;
  float sum = 0;
  for (const auto& part : outputs) sum += part[thread_index()];
  plan.arguments.out.row<T>(row)[head * width + thread_index()] =
      T(sum / Scorer(layer, head).with_sink(total, largest));
}

template <class T, class Stored>
void launch(Stream& stream, Plan plan) {
  const Attention& layer = plan.arguments.layer;
  const int rows = plan.arguments.step.row_count;
  const int tiles = ceil_div(min_of(layer.group, layer.heads.size()), kSparseHeads);
  const int most = plan.keys.most(layer, plan.arguments.step.max_context);
  const int fitting = plan.results != nullptr ? max_of(kSparseBlocks / (rows * tiles * layer.kv_heads.size()), 1) : 1;
  plan.share = max_of(round_up(ceil_div(most, fitting), kKeys), 2 * kKeys);
  plan.shares = ceil_div(most, plan.share);
  stream.launch(sparse_kernel<T, Stored>,
                {dim3(rows, tiles, layer.kv_heads.size() * plan.shares), kThreads, sizeof(Shared<T, Stored>)}, plan);
  if (plan.shares > 1)
    stream.launch(merge_kernel<T>, {dim3(rows, layer.heads.size()), round_up(layer.value_width() / 2, kWarp)}, plan);
}

}  // namespace
}  // namespace sparse

void sparse_attention(Stream& stream, const AttentionArguments& arguments, const SparseKeys& keys, float* results) {
  const Attention& layer = arguments.layer;
  const sparse::Plan plan{arguments, keys, results, 1, 0};
  if (has_tensor_cores(stream, layer.cache_type)) {
    return with_16_bit_type(layer.cache_type, [&]<class T>(T) {
      with_stored<T>(layer, [&]<class Stored>(Stored) { sparse::launch<T, Stored>(stream, plan); });
    });
  }
  const LaunchShape shape{dim3(arguments.step.row_count, layer.heads.size()), sparse::kPlainWarps * kWarp};
  with_type(layer.cache_type, [&]<class T>(T) {
    with_stored<T>(layer, [&]<class Stored>(Stored) { stream.launch(sparse::plain_kernel<T, Stored>, shape, plan); });
  });
}

}  // namespace shardwise::cuda
