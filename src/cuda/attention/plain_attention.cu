// Attention in float32 multiply-adds, for float32 models and for cards without sm_80's matrix instructions.
// A lane owns dimensions lane, lane + 32 and so on of a head. Neither kernel needs more than 48 KB.

#include "cuda/attention/cache_codes.cuh"

namespace shardwise::cuda {
namespace {

/// One query's softmax and output so far, as one lane sees them.
template <int kEach>
struct RunningOutput {
  float largest = kNoScore;
  float total = 0;
  float output[kEach] = {};

  /// Moves the reference point of the weights up to `top`, if that is higher.
  __device__ void raise_to(float top) {
    top = fmaxf(top, largest);
    const float shrink = exp2f(largest - top);
    largest = top;
    total *= shrink;
#pragma unroll
    for (float& value : output) value *= shrink;
  }
};

template <class T, int kEach>
__device__ __forceinline__ void load_head(const T* head, int size, float (&to)[kEach]) {
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int d = i * kWarp + lane_index();
    to[i] = d < size ? static_cast<float>(head[d]) : 0;
  }
}

/// The keys, or the values, from a position to the end of its page.
template <class Stored>
class CachedRows {
 public:
  __device__ CachedRows(const CachedHead<Stored>& cache, int position, bool of_values, int stride)
      : first_(of_values ? cache.values(position) : cache.keys(position)), stride_(stride) {
    if constexpr (kIsCoded<Stored>) {
      const Stored* page = cache.page(position);
      scales_ = of_values ? cache.value_scale(page, position) : cache.key_scale(page, position);
    }
  }

  /// With a size of 0 it reads nothing.
  template <int kEach>
  __device__ void load(int row, int size, float (&to)[kEach]) const {
    const Stored* head = first_ + row * stride_;
    if constexpr (kIsCoded<Stored>) {
      const CacheScale scale = size > 0 ? scales_[row] : CacheScale{CacheScale::kOne};
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int d = i * kWarp + lane_index();
        to[i] = widen_code(d < size ? head[d] : CacheCode{}, scale);
      }
    } else {
      load_head(head, size, to);
    }
  }

 private:
  const Stored* first_;
  const CacheScale* scales_ = nullptr;
  int stride_;
};

constexpr int kDecodeWarps = 16;

/// How far back a key lies from `position`. One from `end` on is padding, and is not seen.
__device__ int distance_to(int key, int position, int end) { return key < end ? position - key : kUnseen; }

/// The last position of a row's sequence in the step.
__device__ int last_of_sequence(const Step& step, int row) {
  const Range* rows = step.sequences;
  while (rows->end <= row) ++rows;
  return step.rows[rows->end - 1].position;
}

/// A block takes one head of one row. Its warps share the keys out, and merge at the end.
template <class T, class Stored, int kEach>
__global__ void __launch_bounds__(kDecodeWarps* kWarp) plain_decode_kernel(const AttentionArguments arguments) {
  constexpr int kKeys = kEach * kWarp > kMaxUsualHeadSize ? 1 : 4;  // Loaded together.
  __shared__ float outputs[kDecodeWarps][kEach * kWarp];
  begin_kernel();
  const Attention& layer = arguments.layer;
  const int head = static_cast<int>(blockIdx.x);
  const int index = static_cast<int>(blockIdx.y);
  const int size = layer.head_stride;
  const int width = layer.value_width();
  const BatchRow row = arguments.step.rows[index];
  const CachedHead<Stored> cache(arguments, row, layer.kv_head_of(head));
  const Scorer scorer(layer, head);
  float query[kEach];
  load_head(arguments.qkv.row<T>(index) + head * size, size, query);

  RunningOutput<kEach> state;
  const int begin = layer.first_visible(row.position) / kKeys * kKeys;
  const int position = layer.causal ? row.position + layer.keys_ahead(row) : last_of_sequence(arguments.step, index);
  const int last = min(position, row.key_limit - 1);
  const int reach = position - layer.first_visible(row.position) + 1;
  for (int first = begin + warp_index() * kKeys; first <= last; first += kDecodeWarps * kKeys) {
    float keys[kKeys][kEach];
    float values[kKeys][kEach];
#pragma unroll
    for (int j = 0; j < kKeys; ++j) {
      CachedRows(cache, first, false, size).load(j, first + j <= last ? size : 0, keys[j]);
      CachedRows(cache, first, true, size).load(j, first + j <= last ? width : 0, values[j]);
    }
#pragma unroll
    for (int j = 0; j < kKeys; ++j) {
      float product = 0;
#pragma unroll
      for (int i = 0; i < kEach; ++i) product = fmaf(query[i], keys[j][i], product);
      float whole[] = {reduce_lanes(product, Sum{})};
      scorer.adjust<1>([&](int i) -> float& { return whole[i]; }, [&](int) { return first + j; });
      const float score = scorer.masked(whole[0], distance_to(first + j, position, last + 1), reach);
      state.raise_to(score);
      const float weight = exp2f(score - state.largest);
      state.total += weight;
#pragma unroll
      for (int i = 0; i < kEach; ++i) state.output[i] = fmaf(weight, values[j][i], state.output[i]);
    }
  }

  state.raise_to(reduce_block(state.largest, Max{}, kNoScore));
#pragma unroll
  for (int i = 0; i < kEach; ++i) outputs[warp_index()][i * kWarp + lane_index()] = state.output[i];
  const float total = reduce_block(lane_index() == 0 ? state.total : 0, Sum{}, 0.0F);
  if (thread_index() >= width) return;
  float sum = 0;
  for (const auto& output : outputs) sum += output[thread_index()];
  arguments.out.row<T>(index)[head * width + thread_index()] = T(sum / scorer.with_sink(total, state.largest));
}

constexpr int kRunWarps = 4;
constexpr int kWarpQueries = 4;

/// Copies up to 32 heads into a tile, with columns scrambled so that both rows and columns read without conflicts.
template <class Stored, int kSize>
__device__ void fill_tile(const CachedRows<Stored>& from, int rows, int size, float (&tile)[kWarp][kSize]) {
  __syncthreads();
#pragma unroll 4
  for (int row = warp_index(); row < kWarp; row += kRunWarps) {
    float head[kSize / kWarp];
    from.load(row, row < rows ? size : 0, head);
#pragma unroll
    for (int i = 0; i < kSize / kWarp; ++i) tile[row][(i * kWarp + lane_index()) ^ row] = head[i];
  }
  __syncthreads();
}

/// A block takes a tile of one head's queries through the keys, 32 at a time: a key a lane for the scores.
template <class T, class Stored, int kEach>
__global__ void __launch_bounds__(kRunWarps* kWarp) run_kernel(const AttentionArguments arguments) {
  __shared__ float tile[kWarp][kEach * kWarp];
  __shared__ Float4 queries[kRunWarps][kEach * kWarp];
  begin_kernel();
  const QueryTile rows(arguments.step, kRunWarps * kWarpQueries);
  if (rows.rows.size() == 0) return;
  const Attention& layer = arguments.layer;
  const int head = static_cast<int>(blockIdx.x);
  const int size = layer.head_stride;
  const CachedHead<Stored> cache(arguments, rows.first, layer.kv_head_of(head));
  const Scorer scorer(layer, head);
  const int first_query = warp_index() * kWarpQueries;
  for (int q = 0; q < kWarpQueries; ++q) {
    const T* query = arguments.qkv.row<T>(min(rows.rows.begin + first_query + q, rows.rows.end - 1)) + head * size;
    for (int d = lane_index(); d < size; d += kWarp) queries[warp_index()][d].at[q] = static_cast<float>(query[d]);
  }

  RunningOutput<kEach> states[kWarpQueries];
  const int end = rows.keys(layer).end;
  for (int start = layer.first_visible(rows.first.position) / kWarp * kWarp; start < end; start += kWarp) {
    fill_tile(CachedRows(cache, start, false, size), end - start, size, tile);
    float weights[kWarpQueries] = {};
#pragma unroll 16
    for (int d = 0; d < size; ++d) {
      const Float4 query = queries[warp_index()][d];
      const float key = tile[lane_index()][d ^ lane_index()];
#pragma unroll
      for (int q = 0; q < kWarpQueries; ++q) weights[q] = fmaf(query.at[q], key, weights[q]);
    }
    scorer.adjust<kWarpQueries>([&](int q) -> float& { return weights[q]; }, [&](int) { return start + lane_index(); });
#pragma unroll
    for (int q = 0; q < kWarpQueries; ++q) {
      const int key = start + lane_index();
      const int position = rows.reach(layer, first_query + q);
      const float score = scorer.masked(weights[q], distance_to(key, position, end), scorer.reach(position),
                                        rows.ahead(layer, first_query + q));
      states[q].raise_to(reduce_lanes(score, Max{}));
      weights[q] = exp2f(score - states[q].largest);
      states[q].total += weights[q];
    }
    fill_tile(CachedRows(cache, start, true, size), end - start, size, tile);
#pragma unroll 4
    for (int key = 0; key < kWarp; ++key) {
#pragma unroll
      for (int q = 0; q < kWarpQueries; ++q) {
        const float weight = __shfl_sync(kAllLanes, weights[q], key);
#pragma unroll
        for (int i = 0; i < kEach; ++i) {
          states[q].output[i] = fmaf(weight, tile[key][(i * kWarp + lane_index()) ^ key], states[q].output[i]);
        }
      }
    }
  }

#pragma unroll
  for (int q = 0; q < kWarpQueries; ++q) {
    const float total = scorer.with_sink(reduce_lanes(states[q].total, Sum{}), states[q].largest);
    const int row = rows.rows.begin + first_query + q;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int d = i * kWarp + lane_index();
      if (row < rows.rows.end && d < size) arguments.out.row<T>(row)[head * size + d] = T(states[q].output[i] / total);
    }
  }
}

template <class T, class Stored>
void launch_plain(Stream& stream, const AttentionArguments& arguments, bool as_decoded) {
  const Step& step = arguments.step;
  const int decode_rows = as_decoded ? step.row_count : step.decode_rows;
  if (is_wide(arguments.layer)) {  // A tile of such keys would not fit, so each row is decoded.
    return stream.launch(plain_decode_kernel<T, Stored, kMaxKeySize / kWarp>,
                         {dim3(arguments.layer.heads.size(), step.row_count), kDecodeWarps * kWarp}, arguments);
  }
  with_ceiling<2, 4, kMaxUsualHeadSize / kWarp>(ceil_div(arguments.layer.head_stride, kWarp), [&](auto each) {
    constexpr int kEach = decltype(each)::value;
    if (decode_rows > 0) {
      stream.launch(plain_decode_kernel<T, Stored, kEach>,
                    {dim3(arguments.layer.heads.size(), decode_rows), kDecodeWarps * kWarp}, arguments);
    }
    if (decode_rows < step.row_count) {
      stream.launch(run_kernel<T, Stored, kEach>,
                    {QueryTile::grid(arguments, kRunWarps * kWarpQueries), kRunWarps * kWarp}, arguments);
    }
  });
}

}  // namespace

void plain_attention(Stream& stream, const AttentionArguments& arguments, bool as_decoded) {
  with_type(arguments.layer.cache_type, [&]<class T>(T) {
    with_stored<T>(arguments.layer,
                   [&]<class Stored>(Stored) { launch_plain<T, Stored>(stream, arguments, as_decoded); });
  });
}

}  // namespace shardwise::cuda
