// Attention over latents, and over heads too wide for a warp's registers.
//
// A block takes 32 queries that read one key/value head, counted token by token and head by head within a token,
// through tiles of 32 keys. Its warps share each product out by dimensions: the scores in quarters, which meet in
// shared memory, and the values in eighths. A tile of latents serves as keys and as values, and so is read once.
//
// A decode run's keys are shared among blocks, whose results a second kernel merges in order.

#include <algorithm>

#include "cuda/attention/key_ring.cuh"

namespace shardwise::cuda {
namespace wide {
namespace {

constexpr int kQueries = kWideQueries;
constexpr int kQuarters = 4;

struct Plan {
  AttentionArguments arguments;
  float* results;
  int first_sequence;
  int sharers;        // Blocks for a sequence's keys.
  int least_share;    // Keys.
  bool takes_chunks;  // Shares have just that size, and start at its multiples.
  bool is_bulk;       // See kBulkSlots.
};

/// How a decode run's keys are shared out.
struct Shares {
  int begin;
  int size;
  int count;

  __device__ Shares(const Plan& plan, Range keys) {
    begin = plan.takes_chunks ? keys.begin / plan.least_share * plan.least_share : keys.begin;
    size = plan.takes_chunks ? plan.least_share
                             : max(plan.least_share, round_up(ceil_div(keys.size(), plan.sharers), kKeys));
    count = ceil_div(keys.end - begin, size);
  }
};

/// What `count` rows of a run see, from its row `skipped` on.
__device__ Range keys_of(const Attention& layer, const BatchRow& first, int skipped, int count) {
  const Range positions{first.position + skipped, first.position + skipped + count};
  return {layer.first_visible(positions.begin) / kKeys * kKeys, min(positions.end, first.key_limit)};
}

/// Chunks are numbered as in decode_attention. Smaller shares are few, and have slots to spare for them.
__device__ float* result_of(const Plan& plan, int sequence, const BatchRow& row, int share, int token, int head) {
  const Attention& layer = plan.arguments.layer;
  const int chunk = chunk_keys(layer.head_stride);
  const ptrdiff_t slot =
      share + (plan.least_share < chunk ? sequence * plan.sharers : row.page_table / (chunk / kPageTokens) + sequence);
  return plan.results + ((slot * plan.arguments.step.max_decode_run + token) * layer.heads.size() + head) *
                            (layer.value_width() + kResultTail);
}

template <class T>
struct Shared {
  alignas(16) float scores[kQuarters][kQueries][kKeys + 8];
  alignas(16) T weights[kQueries][kKeys + 8];
  float shrinks[kQueries];
  alignas(8) float2 factors[kQueries];
  RingMemory<T> ring;  // Last, since it may be cut short.
};

/// Grid x is the tile of queries, from the last; y the key/value head and the share; z the sequence. With kMerges, a
/// prompt's rows repeat the roundings of decode rows that take chunks.
template <class T, class Stored, bool kMerges>
class Block {
 public:
  __device__ Block(const Plan& plan, Shared<T>& shared)
      : plan_(plan),
        layer_(plan.arguments.layer),
        shared_(shared),
        sequence_(plan.first_sequence + static_cast<int>(blockIdx.z)),
        rows_(rows_of(plan.arguments.step, sequence_)),
        first_(plan.arguments.step.rows[rows_.begin]),
        kv_head_(static_cast<int>(blockIdx.y) / plan.sharers),
        share_(static_cast<int>(blockIdx.y) % plan.sharers),
        readers_(layer_.readers(kv_head_)) {
    const int first = static_cast<int>(gridDim.x - 1 - blockIdx.x) * kQueries;
    queries_ = {first, min(first + kQueries, rows_.size() * readers_.size())};
    keys_ =
        keys_of(layer_, first_, token_of(0),
                position_of(queries_.size() - 1) + ahead_of(queries_.size() - 1) + 1 - first_.position - token_of(0));
    if (plan.sharers == 1) return;
    keys_ = keys_of(layer_, first_, 0, rows_.size());
    const Shares shares(plan, keys_);
    is_shared_ = shares.count > 1;
    keys_ = overlap(keys_, {shares.begin + share_ * shares.size, shares.begin + (share_ + 1) * shares.size});
  }

  __device__ void run() {
    if (queries_.size() <= 0 || keys_.size() <= 0) return;
    const CachedHead<Stored> cache(plan_.arguments, first_, kv_head_);
    Ring<T, Stored> ring(layer_, shared_.ring, plan_.is_bulk, cache, keys_);
    ring.start(first_.position);
    pdl_wait();
    load_queries();
    const Scorer scorer(layer_, head_of(own_query()));
    const int position = position_of(own_query());
    const int reach = scorer.reach(position);
    const int ahead = ahead_of(own_query());
    for (int start = keys_.begin; start < keys_.end; start += kKeys) {
      const T* tile = ring.next();
      multiply_keys(tile);
      __syncthreads();
      weigh(scorer, position, reach, ahead, start);
      if (layer_.latent > 0) {
        __syncthreads();
        add_values(tile + layer_.head_stride - layer_.latent);
      } else {
        add_values(ring.next());
      }
      if (kMerges && ((start + kKeys) % plan_.least_share == 0 || start + kKeys >= keys_.end)) merge_chunk();
    }
    finish(scorer);
  }

 private:
  static constexpr int kSteps = kMaxKeySize / 16 / kQuarters;

  // Of the block's queries. Those beyond the last stand for it.
  __device__ int token_of(int query) const { return min(queries_.begin + query, queries_.end - 1) / readers_.size(); }
  __device__ int head_of(int query) const {
    return readers_.begin + min(queries_.begin + query, queries_.end - 1) % readers_.size();
  }
  __device__ int position_of(int query) const {
    return first_.position + (layer_.causal ? token_of(query) : rows_.size() - 1);
  }

  __device__ int ahead_of(int query) const {
    return layer_.keys_ahead(plan_.arguments.step.rows[rows_.begin + token_of(query)]);
  }
  __device__ float* result_for(int query) const {
    return result_of(plan_, sequence_, first_, share_, token_of(query), head_of(query));
  }

  /// Eight threads share a query's softmax.
  static __device__ int own_query() { return thread_index() / 8; }
  static __device__ int dimension_of(int step) { return 16 * (step * kQuarters + warp_index() % kQuarters); }
  static __device__ int scored_query(int side) { return warp_index() / kQuarters * 16 + 8 * side + lane_index() / 4; }

  /// The four queries of a lane's outputs, and the first of its warp's dimensions.
  static __device__ int summed_query(int i) { return 8 * i + lane_index() / 4; }
  static __device__ int first_value() { return 64 * warp_index(); }

  __device__ void load_queries() {
    const uint32_t* rows[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int query = scored_query(side);
      const T* row = plan_.arguments.qkv.template row<T>(rows_.begin + token_of(query));
      rows[side] = reinterpret_cast<const uint32_t*>(row + head_of(query) * layer_.head_stride) + lane_index() % 4;
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int pair = dimension_of(step) / 2;
      if (2 * pair < layer_.head_stride)
        query_[step] = {rows[0][pair], rows[1][pair], rows[0][pair + 4], rows[1][pair + 4]};
    }
  }

  __device__ void multiply_keys(const T* tile) {
    float sums[kKeys / 8][4] = {};
    tile += quarters_across(kStride);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kKeys / 8; i += 2) {
        const uint4 keys = load_matrices<false>(tile + 8 * i * kStride + dimension_of(step));
        mma<T>(sums[i], query_[step], keys.x, keys.y);
        mma<T>(sums[i + 1], query_[step], keys.z, keys.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kKeys / 8; ++i) {
      float* to = &shared_.scores[warp_index() % kQuarters][scored_query(i % 2)][i / 2 * 8 + lane_index() % 4 * 2];
      *reinterpret_cast<float2*>(to) = {sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]};
    }
  }

  __device__ void weigh(const Scorer& scorer, int position, int reach, int ahead, int start) {
    const int lead = thread_index() % 8 * 4;
    const auto part = [&](int quarter) { return load_float4(&shared_.scores[quarter][own_query()][lead]); };
    Float4 scores = (part(0) + part(1)) + (part(2) + part(3));
    scorer.adjust<4>([&](int i) -> float& { return scores.at[i]; }, [&](int i) { return start + lead + i; });
    float top = largest_;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = start + lead + i;
      scores.at[i] = scorer.masked(scores.at[i], key < keys_.end ? position - key : kUnseen, reach, ahead);
      top = fmaxf(top, scores.at[i]);
    }
    top = reduce_lanes<1, 4>(top, Max{});
    const float shrink = fast_exp2(largest_ - top);
    largest_ = top;
    total_ = __fmul_rn(total_, shrink);
#pragma unroll
    for (float& score : scores.at) total_ = __fadd_rn(total_, score = fast_exp2(score - top));
    store_float4(&shared_.weights[own_query()][lead], scores);
    if (lead == 0) shared_.shrinks[own_query()] = shrink;
  }

  /// Calls `visit` with a query of the lane, by its number from 0 to 3, and the place of a pair of its outputs.
  template <class Visitor>
  static __device__ __forceinline__ void for_each_pair(Visitor visit) {
#pragma unroll
    for (int i = 0; i < 4 * 8; ++i) visit(i / 8, i / 16, i % 8, i / 8 % 2 * 2);
  }

  __device__ void add_values(const T* tile) {
    if (first_value() >= layer_.value_width()) return;
    float shrinks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) shrinks[i] = shared_.shrinks[summed_query(i)];
    for_each_pair([&](int query, int half, int column, int at) {
      output_[half][column][at] *= shrinks[query];
      output_[half][column][at + 1] *= shrinks[query];
    });
    tile += quarters_down(kStride) + first_value();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      const T* own = &shared_.weights[0][key] + quarters_down(kKeys + 8);
      const uint4 weights[] = {load_matrices<false>(own), load_matrices<false>(own + 16 * (kKeys + 8))};
#pragma unroll
      for (int d = 0; d < 64; d += 16) {
        const uint4 values = load_matrices<true>(tile + key * kStride + d);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          mma<T>(output_[half][d / 8], weights[half], values.x, values.y);
          mma<T>(output_[half][d / 8 + 1], weights[half], values.z, values.w);
        }
      }
    }
  }

  /// Gives all warps two factors for each query.
  __device__ void publish(float2 own, float2 (&factors)[4]) {
    __syncthreads();
    if (thread_index() % 8 == 0) shared_.factors[own_query()] = own;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i) factors[i] = shared_.factors[summed_query(i)];
  }

  __device__ void merge_chunk() {
    merger_.take(largest_, reduce_lanes<1, 4>(total_, Sum{}));
    float2 factors[4];
    publish({merger_.kept, merger_.added}, factors);
    for_each_pair([&](int query, int half, int column, int first) {
      const ChunkMerger own{.kept = factors[query].x, .added = factors[query].y};
#pragma unroll
      for (int at = first; at < first + 2; ++at) {
        merged_[half][column][at] = own.joined(merged_[half][column][at], output_[half][column][at]);
        output_[half][column][at] = 0;
      }
    });
    largest_ = kNoScore;
    total_ = 0;
  }

  __device__ void finish(const Scorer& scorer) {
    const int width = layer_.value_width();
    const float largest = kMerges ? merger_.largest : largest_;
    const float total = kMerges ? merger_.total : reduce_lanes<1, 4>(total_, Sum{});
    if (is_shared_ && thread_index() % 8 == 0 && own_query() < queries_.size())
      *reinterpret_cast<float2*>(result_for(own_query()) + width) = {largest, total};
    float2 scales[4];
    publish({fast_inverse(scorer.with_sink(total, largest)), 0}, scales);
    void* places[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int head = head_of(summed_query(i));
      places[i] = plan_.arguments.out.template row<T>(rows_.begin + token_of(summed_query(i))) + head * width;
      if (is_shared_) places[i] = result_for(summed_query(i));
    }
    for_each_pair([&](int query, int half, int column, int at) {
      const int pair = first_value() / 2 + 4 * column + lane_index() % 4;
      if (summed_query(query) >= queries_.size() || 2 * pair >= width) return;
      const float* sums = (kMerges ? merged_ : output_)[half][column] + at;
      if (is_shared_) {
        static_cast<float2*>(places[query])[pair] = {sums[0], sums[1]};
      } else {
        static_cast<uint32_t*>(places[query])[pair] =
            pack_pair<T>(sums[0] * scales[query].x, sums[1] * scales[query].x);
      }
    });
  }

  const Plan& plan_;
  const Attention& layer_;
  Shared<T>& shared_;
  int sequence_;
  Range rows_;
  BatchRow first_;
  int kv_head_;
  int share_;
  Range readers_;
  Range queries_;
  Range keys_;
  bool is_shared_ = false;
  uint4 query_[kSteps] = {};
  float largest_ = kNoScore;
  float total_ = 0;  // Of this thread's keys.
  float output_[2][8][4] = {};
  ChunkMerger merger_;
  float merged_[2][8][4] = {};
};

template <class T, class Stored, bool kMerges>
__global__ void __launch_bounds__(kThreads, 1) wide_kernel(const Plan plan) {
  extern __shared__ uint4 shared_memory[];
  pdl_launch_dependents();
  Block<T, Stored, kMerges>(plan, *reinterpret_cast<Shared<T>*>(shared_memory)).run();
}

/// A block takes one head of one decode row, and a thread two of its dimensions.
template <class T>
__global__ void merge_kernel(const Plan plan) {
  constexpr int kAtOnce = 16;
  pdl_launch_dependents();
  const Attention& layer = plan.arguments.layer;
  const auto head = static_cast<int>(blockIdx.x);
  const auto sequence = static_cast<int>(blockIdx.y);
  const auto token = static_cast<int>(blockIdx.z);
  const Range rows = rows_of(plan.arguments.step, sequence);
  const int index = rows.begin + token;
  const BatchRow row = plan.arguments.step.rows[rows.begin];
  const int count = Shares(plan, keys_of(layer, row, 0, rows.size())).count;
  const int pairs = layer.value_width() / 2;
  const int pitch = plan.arguments.step.max_decode_run * layer.heads.size() * (pairs + kResultTail / 2);
  const auto* results = reinterpret_cast<const float2*>(result_of(plan, sequence, row, 0, token, head));
  pdl_wait();
  if (count == 1 || index >= rows.end || thread_index() >= pairs) return;
  ChunkMerger merger;
  float2 sum{};
  for (int first = 0; first < count; first += kAtOnce, results += kAtOnce * pitch) {
    float2 tails[kAtOnce];
    float2 parts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      tails[i] = first + i < count ? __ldcg(results + i * pitch + pairs) : float2{kNoScore, 0};
      parts[i] = first + i < count ? __ldcg(results + i * pitch + thread_index()) : float2{};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      merger.take(tails[i].x, tails[i].y);
      sum = {merger.joined(sum.x, parts[i].x), merger.joined(sum.y, parts[i].y)};
    }
  }
  const float scale = fast_inverse(Scorer(layer, head).with_sink(merger.total, merger.largest));
  plan.arguments.out.row<uint32_t>(0)[(index * plan.arguments.out.stride + 2 * head * pairs) / 2 + thread_index()] =
      pack_pair<T>(sum.x * scale, sum.y * scale);
}

/// Enough blocks to fill the GPU once. A batch that does so by itself still shares out its long sequences.
void share_keys(const Stream& stream, int blocks, Plan& plan) {
  constexpr int kFewestSharers = 8;
  constexpr int kMostSharers = 64;  // More would only make the merge longer.
  constexpr int kCrowdedShare = 512;
  int sharers = INT32_MAX;
  if (!plan.takes_chunks) {
    const int fitting = min_of(stream.multiprocessors(), kSpareResults) / blocks;
    plan.least_share = fitting < kFewestSharers ? kCrowdedShare : kKeys;
    sharers = std::clamp(fitting, kFewestSharers, kMostSharers);
  }
  plan.sharers = min_of(sharers, ceil_div(plan.arguments.step.max_decode_context, plan.least_share));
}

template <class T, class Stored>
void launch(Stream& stream, Plan plan) {
  const Step& step = plan.arguments.step;
  const Attention& layer = plan.arguments.layer;
  plan.is_bulk = !kIsCoded<Stored> && stream.architecture() >= 90 && stream.shared_bytes() >= sizeof(Shared<T>);
  const size_t bytes = sizeof(Shared<T>) - (plan.is_bulk ? 0 : RingMemory<T>::spared_without_bulk());
  const int readers = min_of(layer.group, layer.heads.size());
  const int heads = layer.kv_heads.size();
  if (step.decode_sequences < step.sequence_count) {
    const dim3 grid(ceil_div(step.max_query_len * readers, kQueries), heads,
                    step.sequence_count - step.decode_sequences);
    stream.launch(plan.takes_chunks ? wide_kernel<T, Stored, true> : wide_kernel<T, Stored, false>,
                  {grid, kThreads, bytes}, plan);
  }
  if (step.decode_sequences == 0) return;
  const int tiles = ceil_div(step.max_decode_run * readers, kQueries);
  plan.first_sequence = 0;
  share_keys(stream, tiles * heads * step.decode_sequences, plan);
  stream.launch(wide_kernel<T, Stored, false>,
                {dim3(tiles, heads * plan.sharers, step.decode_sequences), kThreads, bytes}, plan);
  if (plan.sharers > 1)
    stream.launch(merge_kernel<T>,
                  {dim3(layer.heads.size(), step.decode_sequences, step.max_decode_run), kMaxHeadSize / 2}, plan);
}

}  // namespace
}  // namespace wide

void wide_attention(Stream& stream, const AttentionArguments& arguments, float* results, bool as_decoded) {
  with_16_bit_type(arguments.layer.cache_type, [&]<class T>(T) {
    with_stored<T>(arguments.layer, [&]<class Stored>(Stored) {
      wide::launch<T, Stored>(stream, {.arguments = arguments,
                                       .results = results,
                                       .first_sequence = arguments.step.decode_sequences,
                                       .sharers = 1,
                                       .least_share = chunk_keys(arguments.layer.head_stride),
                                       .takes_chunks = as_decoded});
    });
  });
}

}  // namespace shardwise::cuda
