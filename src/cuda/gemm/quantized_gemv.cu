// Quantised weights times a lone row, on tensor cores.
//
// A block takes several rows of tiles, and a warp an eighth of the inputs of each, in one stream of loads that never
// drains. A matrix instruction has room for eight tokens. Here each of its columns sums one group of inputs instead,
// and is zero for the others. So weights stay unscaled, and a lane loads and applies only the scales of its own two
// columns.

#include "cuda/gemm/lane_codes.cuh"
#include "cuda/gemm/small_m.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kGemvThreads = kLeaves * kWarp;
constexpr int kMaxBands = kGemvThreads / kTileBlocks;  // Rows of tiles, for a block.

/// The blocks whose groups fill the eight columns, and their inputs.
template <class T, WeightFormat kOwn>
class Round {
  static constexpr BlockFormat kFormat = kBlocksOf<kOwn>;
  static constexpr bool kHasSixteens = kOwn == WeightFormat::Nvfp4;
  static constexpr WeightFormat kWithoutZeros = !kFormat.has_zeros  ? kOwn
                                                : kFormat.bits == 8 ? WeightFormat::Int8
                                                                    : WeightFormat::Int4;
  using Weights = Expander<kWithoutZeros, T, false>;

 public:
  using Codes = LaneCodes<kOwn, !kHasSixteens>;
  static constexpr int kBlocks = kHasSixteens ? 2 : 4;

  /// `left` counts the blocks of the warp's share from `source` on, whose first input is `input`.
  __device__ __forceinline__ void load_weights(typename Codes::Source source, const GroupScales& groups, int input,
                                               int left) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) codes_[block].load_slots(source, block, block < left);
    const int own = lane_index() % 4 * kBlocks / 4;
    own_.load_scales(source, own, groups, input + own * kBlockInputs, own < left);
  }

  __device__ __forceinline__ void load_inputs(const T* row, int first, int end) {
    const int input = first + own_half() * kLeastGroup + lane_index() % 4 * 8;
    const bool is_in_column = !kHasSixteens || lane_index() / 4 % 2 == lane_index() % 4 / 2;
    inputs_ = load_cached(row + input, is_in_column && input < end);
  }

  /// Adds this lane's columns of rows g and g + 8.
  __device__ __forceinline__ void add_to(float (&sums)[2]) const {
    float unscaled[2][4] = {};  // Two chains of products.
#pragma unroll
    for (int half = 0; half < 2 * kBlocks; ++half) {
      uint4 weights[2];
      codes_[half / 2].expand(Weights({}), half % 2, weights);
      mma_32<T>(unscaled[half % 2], weights[0], weights[1], own_half() == half ? inputs_ : uint4{});
    }
    [[maybe_unused]] float input_sums[4] = {};
    if constexpr (kFormat.has_zeros) {
      const uint32_t units = pack_pair<T>(1 / Weights::kFactor, 1 / Weights::kFactor);
      mma_32<T>(input_sums, {units, units, units, units}, {units, units, units, units}, inputs_);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const RunScales<kOwn> run = scales_of(i % 2);
      float sum = unscaled[0][i] + unscaled[1][i];
      if constexpr (kFormat.has_zeros) sum = fmaf(-float_code<kOwn>(run.entry(i / 2)), input_sums[i], sum);
      sums[i / 2] = fmaf(sum, run.scale(i / 2) * Weights::kFactor, sums[i / 2]);
    }
  }

 private:
  /// The half of a block whose inputs this lane holds.
  static __device__ int own_half() { return lane_index() / (kHasSixteens ? 8 : 4); }

  __device__ RunScales<kOwn> scales_of(int column) const {
    if constexpr (kHasSixteens) return {lane_index() % 2 == 0 ? own_.scales.of(0, column) : own_.scales.of(1, column)};
    return own_.run(column);
  }

  Codes codes_[kBlocks];  // Their slots alone.
  Codes own_;             // The scales alone, of the block that has this lane's columns.
  uint4 inputs_;
};

/// A warp's place among its rounds.
struct Place {
  int band;
  int block;

  /// Returns whether a band has ended.
  __device__ bool advance(int blocks, Range share) {
    block += blocks;
    if (block < share.end) return false;
    *this = {band + 1, share.begin};
    return true;
  }
};

/// Leaves a warp's sums of `bands` rows of tiles in `out`. Eight blocks are in flight.
template <class T, WeightFormat kOwn>
__device__ __forceinline__ void sum_share(const Matrix& matrix, int first_row, int bands, const T* row, float* out) {
  using Own = Round<T, kOwn>;
  const int row_blocks = ceil_div(matrix.inputs, kBlockInputs);
  const Range share = even_part(row_blocks, kLeaves, warp_index());
  const int end = min(share.end * kBlockInputs, matrix.inputs);
  const typename Own::Codes::Source origin(matrix, first_row, 0);
  Own rounds[8 / Own::kBlocks] = {};
  const auto load_weights = [&](Own& round, Place place) {
    auto source = origin;
    source.advance(place.band * row_blocks + place.block);
    source.entries += place.band * kTileBlocks * matrix.scales.count;
    round.load_weights(source, matrix.scales, place.block * kBlockInputs,
                       place.band < bands ? share.end - place.block : 0);
  };

  Place ahead{0, share.begin};
#pragma unroll
  for (Own& round : rounds) {
    load_weights(round, ahead);
    ahead.advance(Own::kBlocks, share);
  }
  pdl_wait();
  ahead = {0, share.begin};
#pragma unroll
  for (Own& round : rounds) {
    round.load_inputs(row, ahead.block * kBlockInputs, end);
    ahead.advance(Own::kBlocks, share);
  }

  float sums[2] = {};
  for (Place place{0, share.begin};;) {
#pragma unroll
    for (Own& round : rounds) {
      round.add_to(sums);
      if (ahead.band < bands) {
        load_weights(round, ahead);
        round.load_inputs(row, ahead.block * kBlockInputs, end);
        ahead.advance(Own::kBlocks, share);
      }
      if (!place.advance(Own::kBlocks, share)) continue;
      const float low = reduce_lanes<1, 2>(sums[0], Sum{});
      const float high = reduce_lanes<1, 2>(sums[1], Sum{});
      out[(place.band - 1) * kTileBlocks + lane_index() % 2 * 8 + lane_index() / 4] =
          lane_index() % 2 == 0 ? low : high;
      if (place.band == bands) return;
      sums[0] = sums[1] = 0;
    }
  }
}

/// Where registers allow a third block, one of the next kernel's can fetch its weights meanwhile.
template <class T, WeightFormat kOwn>
__global__ void __launch_bounds__(kGemvThreads, kOwn == WeightFormat::Int4 || kOwn == WeightFormat::Mxfp4 ? 3 : 2)
    gemv_kernel(const skinny::Arguments arguments, int bands_each) {
  __shared__ float sums[kLeaves][kGemvThreads];
  __shared__ float2 terms[kGemvThreads];  // Each output's factor and bias.
  const Linear& layer = arguments.layer;
  begin_product(layer);
  const TokenTile tile(layer, 1, static_cast<int>(blockIdx.x), 1, true);
  if (tile.count <= 0) return;
  const int first_output = static_cast<int>(blockIdx.y) * bands_each * kTileBlocks;
  const int outputs = min(bands_each * kTileBlocks, layer.outputs() - first_output);
  const int own_row = tile.weights + first_output + min(thread_index(), outputs - 1);
  const T bias = layer.bias != nullptr ? reinterpret_cast<const T*>(layer.bias)[own_row] : T(0.0F);
  const float factor = kOwn == WeightFormat::Nvfp4 ? layer.weight.scales.data[own_row] : 1;

  sum_share<T, kOwn>(layer.weight, tile.weights + first_output, outputs / kTileBlocks, arguments.in.row<T>(tile.first),
                     sums[warp_index()]);
  skinny::prefetch_following(arguments);
  terms[thread_index()] = {factor, static_cast<float>(bias)};
  __syncthreads();
  if (thread_index() >= (layer.gated ? outputs / 2 : outputs)) return;
  const auto total = [&](int row) {
    float term[kLeaves];
#pragma unroll
    for (int leaf = 0; leaf < kLeaves; ++leaf) term[leaf] = sums[leaf][row];
    return fmaf(tree_sum(term), terms[row].x, terms[row].y);
  };
  write_result<T>(layer, first_output, thread_index(), total, arguments.out.rows(tile.first, 1));
}

}  // namespace

void quantized_gemv(Stream& stream, Rows in, const Linear& layer, Rows out) {
  const skinny::Arguments arguments{
      .in = in, .layer = layer, .out = out, .following_each = skinny::following_each(in, layer, out)};
  // Blocks come in whole waves, of two for a multiprocessor.
  const int tokens = count_token_tiles(1, layer, 1);
  const int bands = layer.outputs() / kTileBlocks;
  const int wave = max_of(2 * stream.multiprocessors() / tokens, 1);
  const int bands_each = ceil_div(bands, wave * ceil_div(bands, wave * kMaxBands));
  with_quantized_format(layer.weight.format, [&]<WeightFormat kOwn>() {
    with_16_bit_type(in.dtype, [&]<class T>(T) {
      stream.launch(gemv_kernel<T, kOwn>, {dim3(tokens, ceil_div(bands, bands_each)), kGemvThreads}, arguments,
                    bands_each);
    });
  });
}

}  // namespace shardwise::cuda
