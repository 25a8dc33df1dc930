// What latent attention has around the attention itself: a token's entry in the cache, and the products for each head.

#include "cuda/attention/cache_codes.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kEntryThreads = 256;

/// An RMS norm by a whole block, from `from` to `to`. It waits for earlier kernels once it has asked for its weights.
template <class T>
__device__ void norm_by_block(const Norm& norm, const T* from, T* to) {
  const int first = 4 * thread_index();
  Float4 weight = first < norm.width ? load_float4_or_zero<T>(norm.weight, first) : Float4{};
  pdl_wait();
  float squares = 0;
  for (int column = first; column < norm.width; column += 4 * kEntryThreads) {
    for (const float value : load_float4(from + column).at) squares = fmaf(value, value, squares);
  }
  const float scale = rsqrtf(reduce_block(squares, Sum{}, 0.0F) / static_cast<float>(norm.width) + norm.epsilon);
  for (int column = first; column < round_up(norm.width, kTile); column += 4 * kEntryThreads) {
    if (column > first) weight = load_float4_or_zero<T>(norm.weight, column);
    const float offset = norm.offset;
    store_float4(to + column, load_float4(from + column) * scale * (weight + Float4{{offset, offset, offset, offset}}));
  }
}

/// Grid x is the row. The second block of a row norms its queries.
template <class T, class Stored>
__global__ void entry_kernel(Step step, LatentEntry entry, Rows projected) {
  pdl_launch_dependents();
  const Attention& layer = entry.layer;
  const auto index = static_cast<int>(blockIdx.x);
  T* own = projected.row<T>(index);
  if (blockIdx.y == 1) return norm_by_block(entry.query_norm, own + layer.head_stride, own + layer.head_stride);
  const BatchRow row = step.rows[index];
  const CachedHead<Stored> cache({step, layer}, row, 0);
  Stored* cached = cache.keys(row.position);
  const int turned = layer.head_stride - layer.latent;
  if (step.max_decode_run > 1) {
    pdl_wait();
    replace_nans_of_drafts(step, index, own, layer.head_stride);
    __syncthreads();
  }
  const auto make = [&](T* to) {
    if (entry.latent_norm.weight != nullptr) {
      norm_by_block(entry.latent_norm, own + turned, to + turned);
    } else {
      pdl_wait();
      for (int d = turned + thread_index(); d < layer.head_stride; d += kEntryThreads) to[d] = own[d];
    }
    for (int d = thread_index(); d < turned; d += kEntryThreads) to[d] = Rotation(layer, index, d)(own);
  };
  if constexpr (kIsCoded<Stored>) {
    __shared__ Pack<T, 4> whole[kMaxKeySize / 4];
    CacheScale* scale = cache.key_scale(cache.page(row.position), row.position);
    make(reinterpret_cast<T*>(whole));
    __syncthreads();
    if (warp_index() == 0) store_head(reinterpret_cast<T*>(whole), layer.head_stride, cached, scale);
  } else {
    make(cached);
  }
}

constexpr int kHeadTokens = 64;  // That a block of a product takes.

/// Grid x is the tile of tokens and z the head. Where heads have columns to turn, the last block of y does that.
struct HeadProduct {
  Rows in;
  HeadLinear layer;
  Rows out;

  __device__ Range tokens() const {
    const int first = static_cast<int>(blockIdx.x) * kHeadTokens;
    return {first, min(first + kHeadTokens, in.count)};
  }
  template <class T>
  __device__ const T* weights(int output) const {
    return reinterpret_cast<const T*>(layer.weight.data) +
           (ptrdiff_t{blockIdx.z} * layer.outputs() + output) * layer.weight.inputs;
  }
  template <class T>
  __device__ const T* inputs(int token) const {
    return in.row<T>(token) + blockIdx.z * layer.in_stride();
  }
  template <class T>
  __device__ T* outputs(int token) const {
    return out.row<T>(token) + blockIdx.z * layer.out_stride() + layer.turned;
  }

  template <class T>
  __device__ bool turns() const {
    if (layer.turned == 0 || blockIdx.y + 1 < gridDim.y) return false;
    pdl_wait();
    for (int i = thread_index(); i < tokens().size() * layer.turned; i += block_threads()) {
      const int token = tokens().begin + i / layer.turned;
      const int d = i % layer.turned;
      outputs<T>(token)[d - layer.turned] = Rotation(layer, token, d)(inputs<T>(token) + layer.weight.inputs);
    }
    return true;
  }
};

/// A warp keeps the weights of 16 outputs in its registers, and takes 16 tokens at a time through them.
template <class T, int kSlabs>
__global__ void head_product_kernel(const HeadProduct product) {
  pdl_launch_dependents();
  if (product.turns<T>()) return;
  const int output = 16 * (static_cast<int>(blockIdx.y) * block_threads() / kWarp + warp_index());
  if (output >= product.layer.outputs()) return;
  const int lead = lane_index() % 4 * 8;
  const int left = product.layer.weight.inputs - lead;
  uint4 weights[2][kSlabs];
#pragma unroll
  for (int i = 0; i < 2 * kSlabs; ++i) {
    const T* row = product.weights<T>(output + i / kSlabs * 8 + lane_index() / 4) + lead;
    weights[i / kSlabs][i % kSlabs] = load_streaming(row + i % kSlabs * 32, i % kSlabs * 32 < left);
  }
  pdl_wait();
  const Range tokens = product.tokens();
#pragma unroll 1
  for (int first = tokens.begin; first < tokens.end; first += 16) {
    const int token = first + lane_index() / 4;
    float sums[2][4] = {};
    constexpr int kAtOnce = min_of(kSlabs, 8);
#pragma unroll
    for (int start = 0; start < kSlabs; start += kAtOnce) {
      uint4 inputs[kAtOnce][2];
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        const int column = (start + i / 2) * 32;
        const int own = token + i % 2 * 8;
        inputs[i / 2][i % 2] = load_cached(product.inputs<T>(own) + lead + column, own < tokens.end && column < left);
      }
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i)
        mma_32<T>(sums[i % 2], inputs[i / 2][0], inputs[i / 2][1], weights[i % 2][start + i / 2]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (token + i / 2 * 8 >= tokens.end) break;
      auto* pairs = reinterpret_cast<uint32_t*>(product.outputs<T>(token + i / 2 * 8) + output + i % 2 * 8);
      pairs[lane_index() % 4] = pack_pair<T>(sums[i % 2][i / 2 * 2], sums[i % 2][i / 2 * 2 + 1]);
    }
  }
}

/// Without tensor cores, a warp takes one output.
template <class T>
__global__ void plain_head_product_kernel(const HeadProduct product) {
  pdl_launch_dependents();
  if (product.turns<T>()) return;
  const int output = static_cast<int>(blockIdx.y) * block_threads() / kWarp + warp_index();
  const auto piece = [&](const T* row, int i) {
    const int column = 4 * (i * kWarp + lane_index());
    return column < product.layer.weight.inputs ? load_float4(row + column) : Float4{};
  };
  Float4 weights[kMaxHeadSize / kWarp / 4];
#pragma unroll
  for (int i = 0; i < kMaxHeadSize / kWarp / 4; ++i) weights[i] = piece(product.weights<T>(output), i);
  pdl_wait();
#pragma unroll 1
  for (int token = product.tokens().begin; token < product.tokens().end; ++token) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kMaxHeadSize / kWarp / 4; ++i) {
      const Float4 inputs = piece(product.inputs<T>(token), i);
#pragma unroll
      for (int j = 0; j < 4; ++j) sum = fmaf(inputs.at[j], weights[i].at[j], sum);
    }
    sum = reduce_lanes(sum, Sum{});
    if (lane_index() == 0) product.outputs<T>(token)[output] = T(sum);
  }
}

}  // namespace

void append_latents(Stream& stream, const Step& step, const LatentEntry& entry, Rows projected) {
  const dim3 grid(step.row_count, entry.query_norm.weight != nullptr ? 2 : 1);
  with_type(projected.dtype, [&]<class T>(T) {
    with_stored<T>(entry.layer, [&]<class Stored>(Stored) {
      stream.launch(entry_kernel<T, Stored>, {grid, kEntryThreads}, step, entry, projected);
    });
  });
}

void multiply_heads(Stream& stream, Rows in, const HeadLinear& layer, Rows out) {
  const auto shape = [&](int warps, int outputs_each) {
    const int blocks = ceil_div(layer.outputs(), warps * outputs_each) + (layer.turned > 0 ? 1 : 0);
    return LaunchShape{dim3(ceil_div(in.count, kHeadTokens), blocks, layer.heads), warps * kWarp};
  };
  if (!has_tensor_cores(stream, in.dtype))
    return with_type(
        in.dtype, [&]<class T>(T) { stream.launch(plain_head_product_kernel<T>, shape(kTile, 1), {in, layer, out}); });
  // Few tokens spread the weights over all multiprocessors. Many are better shared, through L1, by a block's warps.
  const int warps = in.count <= kHeadTokens ? 2 : 4;
  with_16_bit_type(in.dtype, [&]<class T>(T) {
    with_ceiling<8, kMaxHeadSize / 32>(ceil_div(layer.weight.inputs, 32), [&](auto slabs) {
      stream.launch(head_product_kernel<T, decltype(slabs)::value>, shape(warps, 16), {in, layer, out});
    });
  });
}

}  // namespace shardwise::cuda
