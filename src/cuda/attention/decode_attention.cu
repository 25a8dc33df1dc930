// Attention for sequences that decode. If each brings one token, it is fused with that token's rotation and its entry
// into the cache.
//
// A block takes chunks of one key/value head, with up to eight of the query heads that read it. Chunk edges depend
// on the position alone, and the last block to finish merges the chunks in order, so a sequence's bits do not depend
// on the batch. Old keys go to registers and old values to shared memory: the first chunk's while the kernel that
// makes the query is still running, and the next one's as soon as there is room.
//
// Within a chunk the softmax runs on from page to page, so that prefill_attention can give the same bits.
//
// With drafts (kRuns), the step's tokens are in the cache already. The queries of all of a run's tokens then share a
// block's keys and values, eight at a time, and each has the arithmetic that it would have alone. A second kernel
// merges their chunks.
//
// The codes of an fp8 cache are widened in registers, on their way into each product. They take half the room, so
// blocks have half the warps, and twice as many share a multiprocessor.

#include <algorithm>

#include "cuda/attention/cache_codes.cuh"
#include "cuda/attention/chunk_results.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kHeads = 8;     // The narrow side of a matrix instruction.
constexpr int kRunTiles = 4;  // The most tiles of so many queries that a block takes.

template <class Stored, int kSize>
constexpr int kChunkWarps = kIsCoded<Stored> && kSize <= 128 ? 4 : 8;
constexpr int kResidentWarps = 16;

template <class T, class Stored, int kSize, int kQueries>
struct SharedTiles {
  static constexpr int kChunk = chunk_keys(kSize);
  static constexpr int kPiece = sizeof(uint4) / sizeof(Stored);
  // The paddings keep each access free of bank conflicts.
  alignas(16) Stored values[kChunk][kSize + kPiece];
  alignas(16) T queries[kQueries][kSize + (kIsCoded<Stored> ? 8 : 32)];
  alignas(16) T new_key[kSize];
  alignas(16) T new_value[kSize];
  alignas(16) T weights[kHeads][kChunk + 8];
  alignas(16) float largest[kChunkWarps<Stored, kSize>][kHeads];
};

template <class T, int kSize, int kQueries>
struct CodedTiles : SharedTiles<T, CacheCode, kSize, kQueries> {
  alignas(16) CacheCode new_codes[kSize];                 // Of the key.
  alignas(16) uint16_t value_factors[chunk_keys(kSize)];  // As Widener takes them.
};

/// How the queries that read one key/value head are shared among blocks.
struct QueryShares {
  int blocks;
  int each;
};

/// One block's work: every gridDim.y-th chunk. A run's queries are numbered token by token.
template <class T, class Stored, int kSize, bool kRuns>
class Block {
 public:
  static constexpr bool kCoded = kIsCoded<Stored>;
  static constexpr int kQueries = kRuns ? kRunTiles * kHeads : kHeads;
  using Shared = std::conditional_t<kCoded, CodedTiles<T, kSize, kQueries>, SharedTiles<T, T, kSize, kQueries>>;
  static constexpr int kWarps = kChunkWarps<Stored, kSize>;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kPiece = Shared::kPiece;
  static constexpr int kChunk = Shared::kChunk;
  static constexpr int kKeyRows = kChunk / kWarps / 8;  // Keys of which a lane holds a part.
  static constexpr int kSlabs = kSize / (4 * kPiece);
  static constexpr int kScales = ceil_div(8 * kKeyRows, kWarp);  // Keys whose scales a lane holds.
  static constexpr int kValueTiles = kCoded ? 2 : 1;             // Of 16 dimensions, that one load brings.
  static constexpr int kPages = kChunk / kPageTokens;
  static constexpr int kPageWarps = kWarps / kPages;

  __device__ Block(const AttentionArguments& arguments, QueryShares shares, Shared& shared)
      : arguments_(arguments),
        layer_(arguments.layer),
        shared_(shared),
        index_(static_cast<int>(blockIdx.z)),
        rows_(kRuns ? arguments.step.sequences[index_] : Range{index_, index_ + 1}),
        row_(arguments.step.rows[rows_.begin]),
        kv_head_(static_cast<int>(blockIdx.x) / shares.blocks),
        stores_token_(blockIdx.x % shares.blocks == 0 && layer_.appends),
        cache_(arguments, row_, kv_head_),
        readers_(layer_.readers(kv_head_)),
        cached_end_(row_.position) {
    const int first = static_cast<int>(blockIdx.x) % shares.blocks * shares.each;
    queries_ = {first, min(first + shares.each, rows_.size() * readers_.size())};
    first_key_ = layer_.first_visible(row_.position);
    chunks_ = {first_key_ / kChunk, last_position() / kChunk + 1};
    start_ = (chunks_.begin + static_cast<int>(blockIdx.y)) * kChunk;
  }

  __device__ bool has_work() const { return queries_.size() > 0 && start_ <= last_position(); }

  __device__ void run(ChunkScratch scratch) {
    const int leap = static_cast<int>(gridDim.y) * kChunk;
    Stored* pages = look_up(start_);
    Stored* next_pages = look_up(start_ + leap);
    fetch_keys(start_, pages);
    fetch_values(pages);
    if (!kRuns) prefetch_norms<T>(layer_);
    pdl_wait();
    if constexpr (kRuns) {
      take_run(pages);
    } else {
      layer_.norms.query != nullptr ? take_new_token<true>() : take_new_token<false>();
    }
    for (;;) {
      const bool goes_on = start_ + leap <= last_position();
      if (!kRuns && own_key() < kChunk) store_new_token(pages);
      pages = next_pages;
      if constexpr (!kCoded) next_pages = look_up(start_ + 2 * leap);
      if constexpr (kCoded) take_scales();
      attend_to_chunk(scratch.results, [&] {
        if (goes_on) fetch_keys(start_ + leap, pages);
      });
      if (!goes_on) break;
      start_ += leap;
      if constexpr (kCoded) next_pages = look_up(start_ + leap);  // Earlier, it would be spilled, and so awaited.
      __syncthreads();
      fetch_values(pages);
    }
    if (kRuns || chunks_.size() == 1) return;
    int* arrivals = scratch.arrivals + index_ * layer_.heads.size() + head_of(0);
    if (arrives_last(arrivals, min(chunks_.size(), static_cast<int>(gridDim.y)) - 1)) merge(scratch.results);
  }

  /// A run has too many queries for the last block alone.
  __device__ void merge_run(float* results) {
    pdl_wait();
    if (queries_.size() > 0 && chunks_.size() > 1) merge(results);
  }

 private:
  /// Calls `replace_keys` as soon as the keys have served.
  template <class Replace>
  __device__ __forceinline__ void attend_to_chunk(float* results, Replace replace_keys) {
    for (int tile = 0;; tile += kHeads) {
      const bool is_last = !kRuns || tile + kHeads >= queries_.size();
      float scores[kKeyRows / 2][4] = {};
      multiply_keys(scores, tile);
      if (is_last) replace_keys();
      weigh(scores, tile);
      sum_values(results, tile);
      if (is_last) break;
    }
  }

  __device__ bool is_cached(int position) const { return position >= first_key_ && position < cached_end_; }
  __device__ bool is_new(int position) const { return position >= cached_end_ && position <= last_position(); }

  /// Lane i gets the keys of a chunk's page i. This goes first, since a load returns only after those before it.
  __device__ Stored* look_up(int start) const {
    return cache_.keys(min(start / kPageTokens + lane_index() % kPages, last_position() / kPageTokens) * kPageTokens);
  }

  __device__ Stored* key_in(Stored* pages, int key) const {
    const uint64_t page = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(pages), key / kPageTokens);
    return bits_as<Stored*>(page) + key % kPageTokens * layer_.head_stride;
  }

  /// With kNew it adds the run's own keys to those that it has fetched.
  template <bool kNew = false>
  __device__ void fetch_keys(int start, Stored* pages) {
    const auto is_wanted = [&](int position) { return kNew ? is_new(position) : is_cached(position); };
    const int stride = layer_.head_stride;
    const int first = start + warp_index() * 8 * kKeyRows;
    const Stored* keys = key_in(pages, first - start);
    if constexpr (kCoded) {
      const CacheScale* scales = cache_.key_scale(keys - first % kPageTokens * stride, first) + lane_index();
#pragma unroll
      for (int i = 0; i < kScales; ++i) {
        const bool is_loaded = holds_scale() && is_wanted(start + scaled_key(i));
        if (kNew && !is_loaded) continue;
        key_scales_[i] = load_scale(scales + i * kWarp, is_loaded);
        value_scales_[i] = load_scale(scales + kPageTokens + i * kWarp, is_loaded);
      }
    }
#pragma unroll
    for (int i = 0; i < kKeyRows * kSlabs; ++i) {
      const int key = i / kSlabs * 8 + lane_index() / 4;
      const int d = (i % kSlabs * 4 + lane_index() % 4) * kPiece;
      uint4& held = keys_[i / kSlabs][i % kSlabs];
      held = load_streaming(keys + key * stride + d, is_wanted(first + key) && d < stride, kNew ? held : uint4{});
    }
  }

  __device__ void fetch_values(Stored* pages) {
    const int stride = layer_.head_stride;
#pragma unroll
    for (int page = 0; page < kChunk; page += kPageTokens) {
      if (page > own_key()) break;
      const Stored* values = key_in(pages, page) + kPageTokens * stride;
#pragma unroll
      for (int i = 0; i < kPageTokens * kSize / kPiece / kThreads; ++i) {
        const int key = (i * kThreads + thread_index()) / (kSize / kPiece);
        const int d = (i * kThreads + thread_index()) % (kSize / kPiece) * kPiece;
        if (is_new(start_ + page + key)) continue;
        copy_async(&shared_.values[page + key][d], values + key * stride + d,
                   is_cached(start_ + page + key) && d < stride);
      }
    }
  }

  /// Brings in the queries, and what the first chunk has of the run's keys and values.
  __device__ void take_run(Stored* pages) {
    const int stride = layer_.head_stride;
    const Range fresh = overlap({row_.position, last_position() + 1}, {start_, start_ + kChunk});
    if (fresh.size() > 0) fetch_keys<true>(start_, pages);
    for (int i = thread_index(); i < fresh.size() * (kSize / kPiece); i += kThreads) {
      const int position = fresh.begin + i / (kSize / kPiece);
      const int d = i % (kSize / kPiece) * kPiece;
      copy_async(&shared_.values[position - start_][d], cache_.values(position) + d, d < stride);
    }
    cached_end_ = last_position() + 1;
    constexpr int kEach = sizeof(uint4) / sizeof(T);
    for (int i = thread_index(); i < round_up(queries_.size(), kHeads) * (kSize / kEach); i += kThreads) {
      const int query = i / (kSize / kEach);
      const int d = i % (kSize / kEach) * kEach;
      const T* own = arguments_.qkv.template row<T>(rows_.begin + token_of(query)) + head_of(query) * stride;
      *reinterpret_cast<uint4*>(&shared_.queries[query][d]) =
          d < stride ? *reinterpret_cast<const uint4*>(own + d) : uint4{};
    }
    __syncthreads();
  }

  /// Brings in the queries, and the new key and value. An earlier layer may have cached those already.
  template <bool kNorms>
  __device__ void take_new_token() {
    constexpr int kAtOnce = kThreads / kSize;  // Heads that the block's threads cover.
    const T* qkv = arguments_.qkv.template row<T>(index_);
    const int stride = layer_.head_stride;
    const int d = thread_index() % kSize;
    const int first = thread_index() / kSize;
    const Rotation rotate(layer_, index_, min(d, stride - 1));
    const T* cached = qkv;  // Codes are left to store_new_token, and a query stands in for them.
    if constexpr (!kCoded) cached = layer_.appends ? qkv : cache_.keys(row_.position);
    const T* keys = layer_.appends ? qkv + layer_.key_column(kv_head_) : cached;
    const T* values = layer_.appends ? qkv + layer_.value_column(kv_head_) : keys + (kCoded ? 0 : kPageTokens * stride);
    const T turned = rotate(head_at<kNorms, kSize>(layer_, keys, false));
    const T key = layer_.appends ? turned : keys[min(d, stride - 1)];
    const T value = values[min(d, stride - 1)];
    T queries[kHeads / kAtOnce];
#pragma unroll
    for (int i = 0; i < kHeads / kAtOnce; ++i) {
      queries[i] = rotate(head_at<kNorms, kSize>(layer_, qkv + head_of(first + i * kAtOnce) * stride, true));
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

  /// The warp that multiplies the new key encodes it, and another the value.
  __device__ void store_new_token(CacheCode* pages) {
    const int stride = layer_.head_stride;
    const int owner = own_key() / (8 * kKeyRows);
    const bool of_value = warp_index() == (owner + 1) % kWarps;
    if (warp_index() != owner && !of_value) return;
    CacheCode* page = key_in(pages, own_key() / kPageTokens * kPageTokens);
    CacheCode* cached = page + (own_key() % kPageTokens + (of_value ? kPageTokens : 0)) * stride;
    CacheScale* cached_scale = cache_.key_scale(page, own_key()) + (of_value ? kPageTokens : 0);
    CacheCode* own = of_value ? shared_.values[own_key()] : shared_.new_codes;
    const auto word = [](CacheCode* codes) { return reinterpret_cast<uint32_t*>(codes); };
    uint32_t scale = 0;
    if (layer_.appends) {
      scale =
          encode_head(of_value ? shared_.new_value : shared_.new_key, kSize, [&](int d, uint32_t codes, CacheScale) {
            *word(own + d) = codes;
            if (stores_token_ && d < stride) *word(cached + d) = codes;
          }).bits;
      if (stores_token_ && lane_index() == 0) cached_scale->bits = scale;
    } else {
      scale = load_scale(cached_scale, true);
      for (int d = 4 * lane_index(); d < kSize; d += 4 * kWarp)
        *word(own + d) = d < stride ? __ldcg(word(cached + d)) : 0;
    }
    if (of_value && lane_index() == 0) shared_.value_factors[own_key()] = Widener<T>::factors(scale);
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      if (!of_value && scaled_key(i) == own_key()) key_scales_[i] = scale;
    }
    __syncwarp();
  }

  __device__ bool has_keys() const { return warp_index() * 8 * kKeyRows / kPageTokens <= own_key() / kPageTokens; }

  /// Turns the warp's scales into factors, and leaves those of its values in shared memory.
  __device__ void take_scales() {
    if (!has_keys()) return;
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      key_scales_[i] = Widener<T>::factors(key_scales_[i]);
      if (holds_scale() && !is_in_shared(scaled_key(i)))
        shared_.value_factors[scaled_key(i)] = Widener<T>::factors(value_scales_[i]);
    }
  }

  /// `first` is the first of the block's queries that it takes, as in the functions below.
  __device__ void multiply_keys(float (&scores)[kKeyRows / 2][4], int first)
    requires kCoded
  {
    if (!has_keys()) return;
    uint32_t factors[kKeyRows];
#pragma unroll
    for (int i = 0; i < kKeyRows; ++i)
      factors[i] = __shfl_sync(kAllLanes, key_scales_[i / 4], i % 4 * 8 + lane_index() / 4);
#pragma unroll
    for (int done = 0; done < kSize; done += 32) {
      const int d = key_piece<Stored>(done);
      const bool is_low = done % 64 == 0;
      const uint4 query = *reinterpret_cast<const uint4*>(&shared_.queries[first + lane_index() / 4][d]);
      const auto widened = [&](int i) {
        uint4& codes = keys_[i][done / 64];
        if (is_low && is_in_shared(my_key(i))) codes = *reinterpret_cast<const uint4*>(&shared_.new_codes[d]);
        return Widener<T>::eight(is_low ? uint2{codes.x, codes.y} : uint2{codes.z, codes.w}, factors[i]);
      };
#pragma unroll
      for (int tile = 0; tile < kKeyRows / 2; ++tile)
        mma_32<T>(scores[tile], widened(2 * tile), widened(2 * tile + 1), query);
    }
  }

  __device__ void multiply_keys(float (&scores)[kKeyRows / 2][4], int first)
    requires(!kCoded)
  {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int d = key_piece<Stored>(32 * slab);
#pragma unroll
      for (int i = 0; i < kKeyRows; ++i) {
        if (is_in_shared(my_key(i))) keys_[i][slab] = *reinterpret_cast<const uint4*>(&shared_.new_key[d]);
      }
      const uint4 query = *reinterpret_cast<const uint4*>(&shared_.queries[first + lane_index() / 4][d]);
#pragma unroll
      for (int tile = 0; tile < kKeyRows / 2; ++tile) {
        mma_32<T>(scores[tile], keys_[2 * tile][slab], keys_[2 * tile + 1][slab], query);
      }
    }
  }

  /// Leaves the softmax weights in shared memory, with the largest score of each warp.
  __device__ void weigh(float (&scores)[kKeyRows / 2][4], int first) {
    const Scorer scorers[2] = {{layer_, head_of(first + my_head(0))}, {layer_, head_of(first + my_head(1))}};
#pragma unroll
    for (int side = 0; side < 2; ++side) {  // Its branches would keep the sides below from interleaving.
      scorers[side].adjust<kKeyRows>([&](int i) -> float& { return scores[i / 2][i % 2 * 2 + side]; },
                                     [&](int i) { return start_ + my_key(i); });
    }
    float tops[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Range seen = seen_by(first + my_head(side));
      float largest = kNoScore;
#pragma unroll
      for (int i = 0; i < kKeyRows; ++i) {
        float& score = scores[i / 2][i % 2 * 2 + side];
        score = scorers[side].masked(score, seen.end - 1 - start_ - my_key(i), seen.size());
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

  /// Adds the values of 16 keys, from dimension `d` on. A lane's sums of a tile are those of `summed`.
  __device__ void add_values(float (&sums)[kValueTiles][4], int key, int d, uint32_t low, uint32_t high) const {
    if constexpr (kCoded) {
      // Codes move in pairs, so each word has two dimensions of two keys.
      const uint4 codes = load_matrices<true>(&shared_.values[key + lane_index() % 16][d + lane_index() / 16 * 16]);
      const auto* factors = reinterpret_cast<const uint32_t*>(shared_.value_factors + key) + lane_index() % 4;
      const auto widened = [&](uint32_t first, uint32_t second) {
        return uint4{
            Widener<T>::template pair<0, 2>(first, factors[0]), Widener<T>::template pair<1, 3>(first, factors[0]),
            Widener<T>::template pair<0, 2>(second, factors[4]), Widener<T>::template pair<1, 3>(second, factors[4])};
      };
      mma<T>(sums[0], widened(codes.x, codes.y), low, high);
      mma<T>(sums[1], widened(codes.z, codes.w), low, high);
    } else {
      mma<T>(sums[0], load_matrices<true>(&shared_.values[key][d] + quarters_across(kSize + 8)), low, high);
    }
  }

  static __device__ int summed(int half) { return kCoded ? lane_index() / 4 * 2 + half : lane_index() / 4 + 8 * half; }

  /// Sums the weighted values, each warp for kValueTiles at a time.
  __device__ void sum_values(float* results, int first_query) {
    for (int d = 16 * kValueTiles * warp_index(); d < layer_.head_stride; d += 16 * kValueTiles * kWarps) {
      float sums[kValueTiles][4] = {};
      float totals[4] = {};
      const uint32_t ones = pack_pair<T>(1, 1);
      const T* weights = &shared_.weights[lane_index() / 4][lane_index() % 4 * 2];
#pragma unroll
      for (int page = 0; page < kPages; ++page) {
        const int first = page * kPageTokens;
        if (start_ + first + kPageTokens <= first_key_ || first > own_key()) continue;
#pragma unroll
        for (int side = 0; side < 2 && page > 0; ++side) {
          const float shrink = fast_exp2(largest_[max(page - 1, 0)][side] - largest_[page][side]);
#pragma unroll
          for (int i = 0; i < 2 * kValueTiles; ++i) sums[i / 2][i % 2 * 2 + side] *= shrink;
          totals[side] *= shrink;
        }
#pragma unroll
        for (int key = first; key < first + kPageTokens; key += 16) {
          const uint32_t low = *reinterpret_cast<const uint32_t*>(weights + key);
          const uint32_t high = *reinterpret_cast<const uint32_t*>(weights + key + 8);
          add_values(sums, key, d, low, high);
          mma<T>(totals, {ones, ones, ones, ones}, low, high);
        }
      }
#pragma unroll
      for (int tile = 0; tile < kValueTiles; ++tile) {
        if (tile == 0 || d + 16 * tile < layer_.head_stride)
          write_tile(sums[tile], totals, d + 16 * tile, results, first_query);
      }
    }
  }

  /// A sequence's only chunk writes the output.
  __device__ void write_tile(const float (&sums)[4], const float (&totals)[4], int d, float* results, int first) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int query = first + my_head(side);
      if (query >= queries_.size()) continue;
      const float total = totals[side];
      if (chunks_.size() == 1) {
        const float scale = fast_inverse(Scorer(layer_, head_of(query)).with_sink(total, largest_[kPages - 1][side]));
        output(query)[d + summed(0)] = T(sums[side] * scale);
        output(query)[d + summed(1)] = T(sums[2 + side] * scale);
        continue;
      }
      float* result = result_of(results, start_ / kChunk, query);
      result[d + summed(0)] = sums[side];
      result[d + summed(1)] = sums[2 + side];
      if (d + summed(0) == 0)
        *reinterpret_cast<float2*>(result + layer_.head_stride) = {largest_[kPages - 1][side], total};
    }
  }

  /// A warp takes 64 dimensions of a query, and loads 32 chunks before it uses any.
  __device__ void merge(float* results) {
    const int pairs = layer_.head_stride / 2;
    const int slices = ceil_div(pairs, kWarp);
    const int pitch = longest_run() * layer_.heads.size() * (pairs + kResultTail / 2);
    for (int task = warp_index(); task < queries_.size() * slices; task += kWarps) {
      const int query = task / slices;
      const int pair = min(task % slices * kWarp + lane_index(), pairs - 1);
      ChunkMerger merger;
      float2 sum{};
      for (int first = chunks_.begin; first < chunks_.end; first += kWarp) {
        const auto* result = reinterpret_cast<const float2*>(result_of(results, first, query));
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
      const float scale = fast_inverse(Scorer(layer_, head_of(query)).with_sink(merger.total, merger.largest));
      reinterpret_cast<uint32_t*>(output(query))[pair] = pack_pair<T>(sum.x * scale, sum.y * scale);
    }
  }

  __device__ int last_position() const { return row_.position + (kRuns ? rows_.size() - 1 : 0); }
  __device__ int longest_run() const { return kRuns ? arguments_.step.max_decode_run : 1; }
  __device__ int own_key() const { return last_position() - start_; }
  __device__ bool is_in_shared(int key) const { return !kRuns && key == own_key(); }

  // Of the block's queries. Those beyond the last stand for it.
  __device__ int number_of(int query) const { return min(queries_.begin + query, queries_.end - 1); }
  __device__ int token_of(int query) const { return kRuns ? number_of(query) / readers_.size() : 0; }
  __device__ int head_of(int query) const {
    return readers_.begin + number_of(query) - token_of(query) * readers_.size();
  }
  __device__ Range seen_by(int query) const {
    const int position = row_.position + token_of(query);
    return {kRuns ? layer_.first_visible(position) : first_key_, (layer_.causal ? position : last_position()) + 1};
  }

  static __device__ int my_key(int i) { return (warp_index() * kKeyRows + i) * 8 + lane_index() / 4; }
  static __device__ int scaled_key(int i) { return warp_index() * 8 * kKeyRows + i * kWarp + lane_index(); }
  static __device__ bool holds_scale() { return lane_index() < 8 * kKeyRows; }
  static __device__ int my_head(int side) { return lane_index() % 4 * 2 + side; }
  __device__ T* output(int query) const {
    return arguments_.out.template row<T>(rows_.begin + token_of(query)) + head_of(query) * layer_.head_stride;
  }

  __device__ float* result_of(float* results, int chunk, int query) const {
    const ptrdiff_t slot = first_result_slot<kSize>(row_, index_) + chunk;
    const ptrdiff_t row = slot * longest_run() + token_of(query);
    return results + (row * layer_.heads.size() + head_of(query)) * (layer_.head_stride + kResultTail);
  }

  const AttentionArguments& arguments_;
  const Attention& layer_;
  Shared& shared_;
  int index_;  // Of the sequence.
  Range rows_;
  BatchRow row_;  // The first.
  int kv_head_;
  bool stores_token_;
  CachedHead<Stored> cache_;
  Range readers_;
  int cached_end_;  // The cache may be read up to here.
  Range queries_;
  Range chunks_;  // All that the run sees.
  int start_;     // Position of the present chunk's first key.
  int first_key_;
  uint4 keys_[kKeyRows][kSlabs];
  uint32_t key_scales_[kScales];
  uint32_t value_scales_[kScales];
  float largest_[kPages][2];  // Up to the end of each page.
};

template <class T, class Stored, int kSize, bool kRuns>
__global__ void __launch_bounds__(kChunkWarps<Stored, kSize>* kWarp, kResidentWarps / kChunkWarps<Stored, kSize>)
    decode_kernel(const AttentionArguments arguments, QueryShares shares, ChunkScratch scratch) {
  extern __shared__ uint4 shared_memory[];
  pdl_launch_dependents();
  using Work = Block<T, Stored, kSize, kRuns>;
  Work block(arguments, shares, *reinterpret_cast<typename Work::Shared*>(shared_memory));
  if (block.has_work()) block.run(scratch);
}

/// It touches neither the cache nor shared memory, so only the size of a chunk matters.
template <class T, int kSize>
__global__ void merge_runs_kernel(const AttentionArguments arguments, QueryShares shares, float* results) {
  extern __shared__ uint4 shared_memory[];
  pdl_launch_dependents();
  using Work = Block<T, T, kSize, true>;
  Work(arguments, shares, *reinterpret_cast<typename Work::Shared*>(shared_memory)).merge_run(results);
}

template <class T>
void merge_runs(Stream& stream, const AttentionArguments& arguments, float* results) {
  constexpr int kEach = 4;
  constexpr int kNarrow = 128;
  static_assert(chunk_keys(kNarrow) != chunk_keys(kNarrow + 1));
  const Attention& layer = arguments.layer;
  const QueryShares shares{ceil_div(arguments.step.max_decode_run * min_of(layer.group, layer.heads.size()), kEach),
                           kEach};
  const dim3 grid(layer.kv_heads.size() * shares.blocks, 1, arguments.step.decode_sequences);
  stream.launch(layer.head_stride <= kNarrow ? merge_runs_kernel<T, kNarrow> : merge_runs_kernel<T, kMaxUsualHeadSize>,
                {grid, kChunkWarps<T, kNarrow> * kWarp}, arguments, shares, results);
}

/// A block takes several tiles of queries only if the GPU could not run a block for each at once.
QueryShares share_queries(const Stream& stream, const AttentionArguments& arguments, int chunks) {
  constexpr int kResidentBlocks = 2;
  const Attention& layer = arguments.layer;
  const Step& step = arguments.step;
  const int tiles = ceil_div(step.max_decode_run * min_of(layer.group, layer.heads.size()), kHeads);
  const int fitting =
      kResidentBlocks * stream.multiprocessors() / (layer.kv_heads.size() * chunks * step.decode_sequences);
  const int blocks = step.max_decode_run == 1 ? tiles : std::clamp(fitting, ceil_div(tiles, kRunTiles), tiles);
  const int each = ceil_div(tiles, blocks);
  return {ceil_div(tiles, each), each * kHeads};
}

template <class T, class Stored, int kSize, bool kRuns>
void launch_decode(Stream& stream, dim3 grid, const AttentionArguments& arguments, QueryShares shares,
                   ChunkScratch scratch) {
  using Work = Block<T, Stored, kSize, kRuns>;
  stream.launch(decode_kernel<T, Stored, kSize, kRuns>, {grid, Work::kThreads, sizeof(typename Work::Shared)},
                arguments, shares, scratch);
}

}  // namespace

void decode_attention(Stream& stream, const AttentionArguments& arguments, ChunkScratch scratch) {
  const Attention& layer = arguments.layer;
  const Step& step = arguments.step;
  const int keys = chunk_keys(layer.head_stride);
  int chunks = ceil_div(step.max_decode_context, keys);
  if (layer.window > 0) chunks = min_of(chunks, ceil_div(layer.window + step.max_decode_run - 2, keys) + 1);
  const QueryShares shares = share_queries(stream, arguments, chunks);
  // Enough blocks to even out sequences of unequal length, but few enough that each finds several chunks.
  constexpr int kBlocksEach = 16;  // For a multiprocessor.
  const int heads = layer.kv_heads.size() * shares.blocks;
  const int sharers = max_of(1, kBlocksEach * stream.multiprocessors() / (heads * step.decode_sequences));
  const dim3 grid(heads, min_of(chunks, sharers), step.decode_sequences);
  with_16_bit_type(layer.cache_type, [&]<class T>(T) {
    with_stored<T>(layer, [&]<class Stored>(Stored) {
      with_head_size<Stored>(layer, [&](auto size) {
        constexpr int kSize = decltype(size)::value;
        (step.max_decode_run > 1 ? launch_decode<T, Stored, kSize, true>
                                 : launch_decode<T, Stored, kSize, false>)(stream, grid, arguments, shares, scratch);
      });
    });
    if (step.max_decode_run > 1 && chunks > 1) merge_runs<T>(stream, arguments, scratch.results);
  });
}

}  // namespace shardwise::cuda
