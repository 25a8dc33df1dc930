// Attention for many keys of sequences that decode one token each, fused with that token's rotation and its entry into
// the cache.
//
// A block takes a share of one key/value head's keys, with up to eight of the query heads that read it. Its warps take
// tiles in turn, and meet only at the end, so loads never stop. The last block of a head merges the shares.

#include <algorithm>

#include "cuda/attention/chunk_results.cuh"
#include "cuda/attention/key_stream.cuh"

namespace shardwise::cuda {
namespace streaming {
namespace {

constexpr int kMostWarps = 8;
constexpr int kSumFloats = 512;  // For a warp. So little shared memory leaves the rest to the loads in flight.

struct Plan {
  int head_tiles;  // Blocks for the queries of one key/value head.
  int shares;      // Of a sequence,
  int span;        // or one for so many keys, if that is more.
  int slabs;       // Of sums, in shared memory.
};

/// No share is shorter than a chunk, for which ChunkScratch has room.
SHARDWISE_SHARED int count_shares(const Plan& plan, int keys, int head_size) {
  return min_of(max_of(plan.shares, keys / plan.span), ceil_div(keys, chunk_keys(head_size)));
}

template <class T, class Stored, int kSize>
class Block {
  using Keys = KeyStream<T, Stored, kSize>;
  using Operand = typename Keys::Operand;
  static constexpr int kKeys = Keys::kKeys;
  static constexpr bool kFitsQueries = !std::is_same_v<T, Operand>;

 public:
  struct Shared {
    float gains[kHeads];
    float largest[kMostWarps][kHeads];
    float totals[kMostWarps][kHeads];
    // The queries, the new key and its value. Sums take their place at the end, and may reach further.
    alignas(16) T heads[kHeads + 2][kSize + (Keys::kCoded ? 8 : 32)];

    __device__ float* sums() { return reinterpret_cast<float*>(heads); }  // [slab][head][dimension]
  };

  __device__ __forceinline__ Block(const AttentionArguments& arguments, const Plan& plan, Shared& shared)
      : arguments_(arguments),
        layer_(arguments.layer),
        shared_(shared),
        row_(arguments.step.rows[blockIdx.z]),
        kv_head_(static_cast<int>(blockIdx.x) / plan.head_tiles),
        cache_(arguments, row_, kv_head_),
        seen_{layer_.first_visible(row_.position), row_.position + 1},
        shares_(count_shares(plan, seen_.size(), kSize)),
        slabs_(plan.slabs),
        last_page_(cache_.page(row_.position)) {
    const Range readers = layer_.readers(kv_head_);
    const int first = readers.begin + static_cast<int>(blockIdx.x) % plan.head_tiles * kHeads;
    heads_ = {first, min(first + kHeads, readers.end)};
  }

  __device__ __forceinline__ void run(ChunkScratch scratch) {
    const auto share = static_cast<int>(blockIdx.y);
    if (share >= shares_ || heads_.size() <= 0) return;
    const int first = seen_.begin / kKeys;
    const int tiles = row_.position / kKeys + 1 - first;
    const auto edge = [&](int index) {
      return (first + index * (tiles / shares_) + min(index, tiles % shares_)) * kKeys;
    };
    Keys keys;
    sweep(keys, edge(share) + warp_index() * kKeys, edge(share + 1));
    gather(keys);
    float* results = scratch.results +
                     (first_result_slot<kSize>(row_, sequence()) * layer_.heads.size() + heads_.begin) * kResultFloats;
    write(results + share * result_pitch());
    if (shares_ > 1 && arrives_last(scratch.arrivals + sequence() * layer_.heads.size() + heads_.begin, shares_ - 1))
      merge(results);
  }

 private:
  static constexpr int kResultFloats = kSize + kResultTail;

  static __device__ int sequence() { return static_cast<int>(blockIdx.z); }
  static __device__ int warps() { return block_threads() / kWarp; }
  static __device__ int my_head(int side) { return lane_index() % 4 * 2 + side; }
  __device__ int head_of(int query) const { return min(heads_.begin + query, heads_.end - 1); }
  __device__ int result_pitch() const { return layer_.heads.size() * kResultFloats; }

  /// Old keys are on their way while the kernel that makes the query is still running.
  __device__ __forceinline__ void sweep(Keys& keys, int start, int end) {
    const int leap = warps() * kKeys;
    const auto page_at = [&](int position) { return cache_.page(min(position, row_.position)); };
    const auto seen_at = [&](int position) { return position < end ? seen_ : Range{}; };
    const Stored* page = page_at(start);
    const Stored* next = page_at(start + leap);
    const auto fetch = [&] {
      keys.fetch_keys(page, start, seen_at(start));
      keys.fetch_values(page, start, seen_at(start));
    };
    const bool is_old = start + kKeys <= row_.position;
    if (is_old) fetch();
    prefetch_norms<T>(layer_);
    pdl_wait();
    const bool stores = layer_.appends && end > row_.position;
    layer_.norms.query != nullptr ? take_new_token<true>(stores) : take_new_token<false>(stores);
    __syncthreads();
    if (!is_old) fetch();

    const Scorer scorers[] = {{layer_, head_of(my_head(0))}, {layer_, head_of(my_head(1))}};
    const auto gain = [&](int side) { return kFitsQueries ? shared_.gains[head_of(my_head(side)) - heads_.begin] : 1; };
    const float gains[] = {gain(0), gain(1)};
    const auto* query = reinterpret_cast<const Operand*>(shared_.heads[head_of(lane_index() / 4) - heads_.begin]);
#pragma unroll 1
    for (; start < end; start += leap) {
      keys.multiply_keys(query);
      page = next;
      next = page_at(start + 2 * leap);
      keys.fetch_keys(page, start + leap, seen_at(start + leap));
      keys.weigh(scorers, gains, start, seen_);
      keys.add_values();
      keys.fetch_values(page, start + leap, seen_at(start + leap));
    }
  }

  using Head = Pack<T, kSize / kWarp>;  // A lane's dimensions, which lie kWarp apart.

  /// The items are the queries, the key and the value. A warp loads several before it places any.
  template <bool kNorms>
  __device__ __forceinline__ void take_new_token(bool stores) {
    constexpr int kAtOnce = kSize > 128 ? 2 : 3;
    const T* qkv = arguments_.qkv.template row<T>(sequence());
    const int items = heads_.size() + (stores ? 2 : 0);
#pragma unroll 1
    for (int first = warp_index(); first < items; first += kAtOnce * warps()) {
      Head loaded[kAtOnce];
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        const int beyond = min(first + j * warps(), items - 1) - heads_.size();
        const T* from = qkv + (beyond < 0 ? (heads_.end + beyond) * kSize
                                          : layer_.key_column(kv_head_ + beyond * layer_.kv_heads.size()));
        const auto head = head_at<kNorms, kSize>(layer_, from, beyond < 0);
#pragma unroll
        for (int i = 0; i < kSize / kWarp; ++i) {
          const int d = i * kWarp + lane_index();
          const T turned = Rotation(layer_, sequence(), d)(head);
          loaded[j].at[i] = beyond > 0 ? from[d] : turned;
        }
      }
#pragma unroll
      for (int j = 0; j < kAtOnce; ++j) {
        if (const int item = first + j * warps(); item < items) place(item, loaded[j]);
      }
    }
  }

  /// Blocks that share a key and a value store the same bytes.
  __device__ __forceinline__ void place(int item, Head& head) {
    const bool is_query = item < heads_.size();
    const int values = item > heads_.size() ? kPageTokens : 0;
    Stored* cached = last_page_ + (values + row_.position % kPageTokens) * kSize;
    if (kFitsQueries && is_query) shared_.gains[item] = fit_into_half(head.at);
    T* to = shared_.heads[item];
    if constexpr (!Keys::kCoded) to = is_query ? to : cached;
#pragma unroll
    for (int i = 0; i < kSize / kWarp; ++i) to[i * kWarp + lane_index()] = head.at[i];
    if constexpr (Keys::kCoded) {
      __syncwarp();
      if (is_query) return;
      const CacheScale scale = encode_head(
          to, kSize, [&](int d, uint32_t codes, CacheScale) { *reinterpret_cast<uint32_t*>(cached + d) = codes; });
      if (lane_index() == 0) cache_.key_scale(last_page_, row_.position)[values] = scale;
    }
  }

  /// Leaves the bits of float16 numbers, and returns the power of two by which they were divided.
  static __device__ __forceinline__ float fit_into_half(T (&query)[kSize / kWarp]) {
    uint32_t largest = 0;
    for (const T value : query) largest = max(largest, CacheScale::magnitude(static_cast<float>(value)));
    const uint32_t exponent =
        max(reduce_lanes(largest, [](uint32_t a, uint32_t b) { return max(a, b); }) >> 23, 15U) - 14;
    for (T& value : query)
      value = bits_as<T>(__half_as_ushort(__half(static_cast<float>(value) * __uint_as_float((254 - exponent) << 23))));
    return __uint_as_float(exponent << 23);
  }

  __device__ float largest_of(int head) const {
    float largest = kNoScore;
#pragma unroll
    for (int warp = 0; warp < kMostWarps; ++warp)
      largest = fmaxf(largest, shared_.largest[min(warp, warps() - 1)][head]);
    return largest;
  }

  /// Brings the warps' sums to one scale, and adds them into as many slabs as there is room for.
  __device__ __forceinline__ void gather(Keys& keys) {
#pragma unroll
    for (int side = 0; side < 2 && lane_index() < 4; ++side)
      shared_.largest[warp_index()][my_head(side)] = keys.largest[side];
    __syncthreads();
    float factors[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      factors[side] = fast_exp2(keys.largest[side] - largest_of(my_head(side)));
      shared_.totals[warp_index()][my_head(side)] = reduce_lanes<4>(keys.totals[side], Sum{}) * factors[side];
    }
    for (int first = 0; first < warps(); first += slabs_) {
      const int slab = warp_index() - first;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (slab < 0 || slab >= slabs_ || my_head(side) >= heads_.size()) continue;
        float* row = shared_.sums() + (slab * heads_.size() + my_head(side)) * kSize;
#pragma unroll
        for (int tile = 0; tile < kSize / 16; tile += 2) {
          const Float4 own{{keys.sums[tile][side], keys.sums[tile][2 + side], keys.sums[tile + 1][side],
                            keys.sums[tile + 1][2 + side]}};
          auto& sum = *reinterpret_cast<Float4*>(row + Keys::dimension(tile));
          sum = own * factors[side] + (first > 0 ? sum : Float4{});
        }
      }
      __syncthreads();
    }
  }

  __device__ void write_output(int head, int pair, float2 sum, float total, float largest) const {
    const float scale = fast_inverse(Scorer(layer_, heads_.begin + head).with_sink(total, largest));
    T* out = arguments_.out.template row<T>(sequence()) + (heads_.begin + head) * kSize;
    reinterpret_cast<uint32_t*>(out)[pair] = pack_pair<T>(sum.x * scale, sum.y * scale);
  }

  /// A sequence's only share writes the output.
  __device__ __forceinline__ void write(float* results) const {
    for (int index = thread_index(); index < heads_.size() * kSize / 2; index += block_threads()) {
      const int head = index / (kSize / 2);
      const int pair = index % (kSize / 2);
      float2 sum{};
      float total = 0;
#pragma unroll
      for (int i = 0; i < kMostWarps; ++i) {
        const float2 part = i < slabs_
                                ? reinterpret_cast<const float2*>(shared_.sums())[i * heads_.size() * kSize / 2 + index]
                                : float2{};
        sum = {sum.x + part.x, sum.y + part.y};
        total += i < warps() ? shared_.totals[i][head] : 0;
      }
      if (shares_ == 1) {
        write_output(head, pair, sum, total, largest_of(head));
        continue;
      }
      auto* result = reinterpret_cast<float2*>(results + head * kResultFloats);
      result[pair] = sum;
      if (pair == 0) result[kSize / 2] = {largest_of(head), total};
    }
  }

  __device__ __forceinline__ void merge(const float* results) const {
    constexpr int kAtOnce = 16;
    for (int index = thread_index(); index < heads_.size() * kSize / 2; index += block_threads()) {
      const int head = index / (kSize / 2);
      const int pair = index % (kSize / 2);
      ChunkMerger merger;
      float2 sum{};
      for (int first = 0; first < shares_; first += kAtOnce) {
        float2 parts[kAtOnce];
        float2 tails[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const auto* result = reinterpret_cast<const float2*>(results + min(first + i, shares_ - 1) * result_pitch() +
                                                               head * kResultFloats);
          parts[i] = __ldcg(result + pair);
          tails[i] = __ldcg(result + kSize / 2);
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          merger.take(first + i < shares_ ? tails[i].x : -INFINITY, tails[i].y);
          sum = {merger.joined(sum.x, parts[i].x), merger.joined(sum.y, parts[i].y)};
        }
      }
      write_output(head, pair, sum, merger.total, merger.largest);
    }
  }

  const AttentionArguments& arguments_;
  const Attention& layer_;
  Shared& shared_;
  BatchRow row_;
  int kv_head_;
  CachedHead<Stored> cache_;
  Range seen_;
  int shares_;
  int slabs_;
  Stored* last_page_;
  Range heads_;
};

/// As many as have the registers on one multiprocessor.
SHARDWISE_SHARED constexpr int resident_warps(int head_size) { return head_size > 128 ? 8 : 12; }

template <class T, class Stored, int kSize>
__global__ void __launch_bounds__(resident_warps(kSize) * kWarp, 1)
    streaming_kernel(const SHARDWISE_GRID_CONSTANT AttentionArguments arguments, Plan plan, ChunkScratch scratch) {
  extern __shared__ uint4 shared_memory[];
  using Work = Block<T, Stored, kSize>;
  pdl_launch_dependents();
  Work(arguments, plan, *reinterpret_cast<typename Work::Shared*>(shared_memory)).run(scratch);
}

template <class T, class Stored, int kSize>
void launch(Stream& stream, LaunchShape shape, const AttentionArguments& arguments, const Plan& plan,
            ChunkScratch scratch) {
  using Shared = typename Block<T, Stored, kSize>::Shared;
  shape.shared_bytes = max_of(sizeof(Shared), offsetof(Shared, heads) + shape.shared_bytes);
  stream.launch(streaming_kernel<T, Stored, kSize>, shape, arguments, plan, scratch);
}

}  // namespace
}  // namespace streaming

bool streaming_attention(Stream& stream, const AttentionArguments& arguments, ChunkScratch scratch) {
  using namespace streaming;
  const Attention& layer = arguments.layer;
  const Step& step = arguments.step;
  const int size = layer.head_stride;
  const bool has_kernel = size == 128 || size == 256 || (size == 64 && !layer.has_codes());
  if (!has_kernel || step.max_decode_run > 1 || (layer.has_codes() && stream.architecture() < 89)) return false;
  const int head_tiles = ceil_div(min_of(layer.group, layer.heads.size()), streaming::kHeads);
  const int heads = layer.kv_heads.size() * head_tiles * step.decode_sequences;
  const int multiprocessors = stream.multiprocessors();
  // A block is slow to start and end. So short sequences must be many, and their blocks are small, so that others go
  // on.
  const int keys = layer.visible(step.mean_decode_context);
  const bool is_short = keys <= 2 * chunk_keys(size);
  if (is_short ? heads < 8 * multiprocessors : heads * ceil_div(keys, chunk_keys(size)) <= multiprocessors)
    return false;

  // A large block for each multiprocessor leaves the least to merge. Failing that, small ones go in several rounds.
  constexpr int kRounds = 2;
  const bool is_even = 8 * (multiprocessors / heads * heads) >= 7 * multiprocessors;
  const int warps = is_even ? kMostWarps : is_short ? 2 : 4;
  const int shares = is_even    ? multiprocessors / heads
                     : is_short ? 1
                                : ceil_div(kRounds * multiprocessors * resident_warps(size) / warps, heads);
  const int slab_floats = min_of(layer.group, +streaming::kHeads) * size;
  const Plan plan{head_tiles, shares, max_of(ceil_div(keys, shares), chunk_keys(size)),
                  std::clamp(kSumFloats * warps / slab_floats, 1, warps)};
  const dim3 grid(layer.kv_heads.size() * head_tiles, count_shares(plan, layer.visible(step.max_decode_context), size),
                  step.decode_sequences);
  with_16_bit_type(layer.cache_type, [&]<class T>(T) {
    const auto dense = size == 64 ? launch<T, T, 64> : size == 128 ? launch<T, T, 128> : launch<T, T, 256>;
    const auto coded = size == 128 ? launch<T, CacheCode, 128> : launch<T, CacheCode, 256>;
    (layer.has_codes() ? coded : dense)(stream, {grid, warps * kWarp, sizeof(float) * plan.slabs * slab_floats},
                                        arguments, plan, scratch);
  });
  return true;
}

}  // namespace shardwise::cuda
