#pragma once

// What the attention kernels share. In a page, a head's keys and its values are each [token][head size].

#include <cfloat>

#include "cuda/attention/launchers.hpp"
#include "cuda/kernels/common.cuh"

// For an argument that its kernel refers to, and that would otherwise be copied. Pascal lacks it.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#define SHARDWISE_GRID_CONSTANT
#else
#define SHARDWISE_GRID_CONSTANT __grid_constant__
#endif

namespace shardwise::cuda {

inline constexpr float kLog2E = 1.44269504F;

/// Stands for the largest score before any key is seen. It is finite, so that masked scores weigh zero.
inline constexpr float kNoScore = -FLT_MAX;

/// As the distance to a key that no query sees.
inline constexpr int kUnseen = INT32_MIN;

__device__ __forceinline__ float fast_exp2(float x) {
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Of a total of weights, which is at least 1. A division would branch.
__device__ __forceinline__ float fast_inverse(float total) {
  float result = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(total));
  return result;
}

/// Joins chunks of keys that were weighed apart. They must come in order.
struct ChunkMerger {
  float largest = kNoScore;
  float total = 0;
  float kept = 0;
  float added = 0;

  __device__ void take(float chunk_largest, float chunk_total) {
    const float top = fmaxf(largest, chunk_largest);
    kept = fast_exp2(largest - top);
    added = fast_exp2(chunk_largest - top);
    largest = top;
    total = joined(total, chunk_total);
  }

  /// One dimension of the output so far, with that of the chunk just taken.
  __device__ float joined(float sum, float chunk_sum) const { return fmaf(sum, kept, chunk_sum * added); }
};

// The parts of HeadNorms.

__device__ __forceinline__ float rms_factor(const Attention& layer, float squares) {
  return rsqrtf(fmaf(squares, fast_inverse(static_cast<float>(layer.head_stride)), layer.norms.epsilon));
}

template <class T>
__device__ __forceinline__ T normed(const Attention& layer, T value, float factor, T weight) {
  return T(static_cast<float>(value) * factor * (static_cast<float>(weight) + layer.norms.offset));
}

/// For a block, before it waits.
template <class T>
__device__ __forceinline__ void prefetch_norms(const Attention& layer) {
  constexpr int kSectorBytes = 32;
  const int offset = thread_index() / 2 * kSectorBytes;
  if (layer.norms.query != nullptr && offset < layer.head_stride * int{sizeof(T)})
    prefetch_line((thread_index() % 2 == 0 ? layer.norms.query : layer.norms.key) + offset);
}

/// A query or a key of kSize, as Rotation reads it after its norm. A whole warp makes it.
template <class T, int kSize>
class NormedHead {
 public:
  __device__ __forceinline__ NormedHead(const Attention& layer, const T* head, bool is_query)
      : layer_(layer),
        head_(head),
        weights_(reinterpret_cast<const T*>(is_query ? layer.norms.query : layer.norms.key)) {
    float squares = 0;
#pragma unroll
    for (int d = 0; d < kSize; d += kWarp) {
      const auto value = static_cast<float>(head[d + lane_index()]);
      squares = fmaf(value, value, squares);
    }
    factor_ = rms_factor(layer, reduce_lanes(squares, Sum{}));
  }

  __device__ T operator[](int d) const { return normed(layer_, head_[d], factor_, weights_[d]); }

 private:
  const Attention& layer_;
  const T* head_;
  const T* weights_;
  float factor_;
};

template <bool kNorms, int kSize, class T>
__device__ __forceinline__ auto head_at(const Attention& layer, const T* head, bool is_query) {
  if constexpr (kNorms) {
    return NormedHead<T, kSize>(layer, head, is_query);
  } else {
    return head;
  }
}

/// The rotary embedding of one dimension of a batch row's heads. It has no branch, so that all loads start together.
class Rotation {
 public:
  template <class Layer>
  __device__ Rotation(const Layer& layer, int row, int d) : d_(d), turns_(d < 2 * layer.rotary_pairs) {
    const int pairs = layer.rotary_pairs;
    const bool halves = layer.rotary_layout == RotaryLayout::Halves;
    const int gap = halves ? pairs : 1;
    second_ = halves ? d >= pairs : d % 2 == 1;
    partner_ = turns_ ? d + (second_ ? -gap : gap) : d;
    const int pair = halves ? d - (second_ ? pairs : 0) : d / 2;
    if (turns_) angle_ = reinterpret_cast<const float2*>(layer.rotary)[row * pairs + pair];
  }

  template <class Head>
  __device__ auto operator()(const Head& head) const {
    using T = std::remove_cvref_t<decltype(head[0])>;
    const auto own = static_cast<float>(head[d_]);
    const auto partner = static_cast<float>(head[partner_]);
    const float turned = fmaf(own, angle_.x, (second_ ? partner : -partner) * angle_.y);
    return T(turns_ ? turned : own);
  }

 private:
  int d_;
  bool turns_;
  bool second_;
  int partner_;
  float2 angle_{};
};

/// A draft that overflows must not spoil the tokens before it, which weigh its values by zero. So a block replaces the
/// NaNs among a row's `values` if the step has drafts. They came from its residual, so its own logits still show them.
template <class T>
__device__ void replace_nans_of_drafts(const Step& step, int row, T* values, int count) {
  if (step.max_decode_run <= 1 || row >= step.decode_rows) return;
  for (int i = thread_index(); i < count; i += block_threads()) {
    if (isnan(static_cast<float>(values[i]))) values[i] = T(1.0F);
  }
}

/// An element of an fp8 cache. Kernels take it, or the model's type, as `Stored`.
struct CacheCode {
  uint8_t bits;
};

template <class Stored>
inline constexpr bool kIsCoded = std::is_same_v<Stored, CacheCode>;

/// Calls `visit` with a value of the type that the layer's pages hold, if the model's is T.
template <class T, class Visitor>
void with_stored(const Attention& layer, Visitor visit) {
  switch (layer.cache_format) {
    case CacheFormat::Dense:
      return visit(T{});
    case CacheFormat::Fp8:
      return visit(CacheCode{});
  }
}

/// Calls `visit` with the size of the tensor-core kernel for the layer's heads. Codes are read 64 at a time.
template <class Stored, class Visitor>
void with_head_size(const Attention& layer, Visitor visit) {
  if constexpr (kIsCoded<Stored>) {
    with_ceiling<64, 128, kMaxUsualHeadSize>(layer.head_stride, visit);
  } else {
    with_ceiling<64, 96, 128, kMaxUsualHeadSize>(layer.head_stride, visit);
  }
}

/// Decode attention multiplies keys 32 dimensions at a time, of which a lane brings eight from one of its 16-byte
/// loads. This is the first of those, for the product that follows `done` dimensions.
template <class Stored>
__device__ __forceinline__ int key_piece(int done) {
  return kIsCoded<Stored> ? done / 64 * 64 + done % 64 / 4 + lane_index() % 4 * 16 : done + lane_index() % 4 * 8;
}

/// One key/value head of one sequence in the cache.
template <class T>
class CachedHead {
 public:
  __device__ CachedHead(const AttentionArguments& arguments, const BatchRow& row, int kv_head)
      : pages_(arguments.step.pages + arguments.layer.page_of(row.page_table, 0)),
        offset_(arguments.layer.layer_offset + head_bytes(arguments.layer) * kv_head),
        stride_(arguments.layer.head_stride),
        groups_(arguments.layer.cache_groups),
        to_values_(arguments.layer.latent > 0 ? stride_ - arguments.layer.latent : kPageTokens * stride_) {}

  /// The keys from `position` to the end of its page.
  __device__ T* keys(int position) const {
    return reinterpret_cast<T*>(pages_[position / kPageTokens * groups_] + offset_) + position % kPageTokens * stride_;
  }
  __device__ T* values(int position) const { return keys(position) + to_values_; }

  /// Of codes: the scale of the key at `position`, whose page's first key is at `page`, and that of its value.
  __device__ CacheScale* key_scale(const T* page, int position) const {
    const int slabs = has_latents() ? 1 : 2;
    return reinterpret_cast<CacheScale*>(const_cast<T*>(page)) + slabs * kPageTokens * stride_ + position % kPageTokens;
  }
  __device__ CacheScale* value_scale(const T* page, int position) const {
    return key_scale(page, position) + (has_latents() ? 0 : kPageTokens);
  }
  __device__ T* page(int position) const { return keys(position / kPageTokens * kPageTokens); }

 private:
  /// Latents have only one head, so this need not hold for them.
  static __device__ size_t head_bytes(const Attention& layer) {
    return 2 * kPageTokens * (sizeof(T) * layer.head_stride + (kIsCoded<T> ? sizeof(CacheScale) : 0));
  }
  __device__ bool has_latents() const { return to_values_ < stride_; }

  std::byte* const* pages_;
  size_t offset_;
  int stride_;
  int groups_;
  int to_values_;
};

/// Turns query . key into a score in units of log 2, for one query head.
class Scorer {
 public:
  __device__ Scorer(const Attention& layer, int head)
      : layer_(layer),
        head_(head),
        scale_(layer.scale * kLog2E),
        slope_(layer.alibi_slopes != nullptr && !layer.bfloat16_alibi
                   ? layer.alibi_slopes[layer.heads.begin + head] * kLog2E
                   : 0),
        window_(layer.window > 0 ? layer.window : INT32_MAX) {}

  /// What few models do to their products, before anything else. `product(i)` belongs to the key at `position(i)`.
  template <int kCount, class Product, class Position>
  __device__ void adjust(Product product, Position position) const {
    if (layer_.bfloat16_alibi) {
      const auto rounded = [](float value) { return static_cast<float>(__nv_bfloat16(value)); };
      const float slope = rounded(layer_.alibi_slopes[layer_.heads.begin + head_]);
#pragma unroll
      for (int i = 0; i < kCount; ++i) product(i) += rounded(slope * rounded(static_cast<float>(position(i))));
    }
    if (layer_.cap > 0) {
      const float cap = layer_.cap / layer_.scale;
#pragma unroll
      for (int i = 0; i < kCount; ++i) product(i) = capped(product(i), cap);
    }
  }

  /// `distance` is the query's position minus the key's.
  __device__ float visible(float product, float distance) const { return fmaf(product, scale_, -slope_ * distance); }
  __device__ float masked(float product, int distance, int reach, int ahead = 0) const {
    return distance >= -ahead && distance < reach ? visible(product, static_cast<float>(distance)) : -INFINITY;
  }

  /// The query at `position` sees keys at distances below this.
  __device__ int reach(int position) const { return layer_.chunked ? position % window_ + 1 : window_; }

  /// A softmax's total of weights, which are relative to the score `largest`, with the head's sink.
  __device__ float with_sink(float total, float largest) const {
    return layer_.sinks != nullptr ? __fadd_rn(total, fast_exp2(fmaf(layer_.sinks[head_], kLog2E, -largest))) : total;
  }

  __device__ bool adjusts() const { return layer_.bfloat16_alibi || layer_.cap > 0; }
  __device__ bool is_plain() const { return slope_ == 0; }
  __device__ float scale() const { return scale_; }

 private:
  const Attention& layer_;
  int head_;
  float scale_;
  float slope_;
  int window_;
};

/// The rows that a block of a prefill kernel takes: grid x is the head or a share of it, y the sequence, z the tile.
/// Tiles count from the end, because later rows see more keys and long blocks should start first.
struct QueryTile {
  Range rows;  // Empty if the sequence is too short to have this tile.
  BatchRow first;
  int length;           // Of the sequence's run.
  int earlier;          // Its rows before these.
  const BatchRow* all;  // The step's.

  __device__ QueryTile(const Step& step, int tile_rows)
      : QueryTile(step, step.sequences[step.decode_sequences + blockIdx.y],
                  static_cast<int>(gridDim.z - 1 - blockIdx.z), tile_rows) {}

  /// Any tile of a sequence, counted from its start.
  __device__ QueryTile(const Step& step, Range sequence, int index, int tile_rows) : all(step.rows) {
    const int begin = min(sequence.end, sequence.begin + index * tile_rows);
    length = sequence.size();
    earlier = begin - sequence.begin;
    rows = {begin, min(sequence.end, begin + tile_rows)};
    if (rows.size() > 0) first = step.rows[begin];
  }

  __device__ int ahead(const Attention& layer, int row) const {
    return layer.keys_ahead(all[min(rows.begin + row, rows.end - 1)]);
  }

  /// The last position that a row of the tile sees, without the keys ahead of it.
  __device__ int reach(const Attention& layer, int row) const {
    return layer.causal ? first.position + row : length - 1;
  }

  /// The positions that any of the rows sees, from the start of a page on.
  __device__ Range keys(const Attention& layer) const {
    return {layer.first_visible(first.position) / kPageTokens * kPageTokens,
            min(reach(layer, rows.size() - 1) + ahead(layer, rows.size() - 1) + 1, first.key_limit)};
  }

  /// A head's output from this warp's first row on, if each warp has 16.
  __device__ Rows warp_output(const AttentionArguments& arguments, int head) const {
    const int size = arguments.layer.head_stride;
    const int skipped = 16 * warp_index();
    return arguments.out.rows(rows.begin + skipped, rows.size() - skipped).columns(head * size, size);
  }

  static dim3 grid(const AttentionArguments& arguments, int tile_rows) {
    const Step& step = arguments.step;
    return dim3(arguments.layer.heads.size(), step.sequence_count - step.decode_sequences,
                ceil_div(step.max_query_len, tile_rows));
  }
};

}  // namespace shardwise::cuda
