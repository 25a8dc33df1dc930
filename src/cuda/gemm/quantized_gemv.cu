// Quantised weights times a lone row, on tensor cores.
//
// A block takes several bands, which are rows of tiles and lie together in memory. Each warp takes a stretch of those,
// in one stream of loads that never drains. A matrix instruction has room for eight tokens. Here each of its columns
// has one group of inputs instead. So weights stay unscaled, and a lane loads and applies only the scales of its own
// two columns.

#include "cuda/gemm/lane_codes.cuh"
#include "cuda/gemm/small_m.cuh"

namespace shardwise::cuda {
namespace {

constexpr int kMaxWarps = 2 * kLeaves;  // They fill a multiprocessor.
constexpr int kMaxBands = 16;           // For a block.
constexpr int kRoundBlocks = 4;

/// So many blocks of a band. In each pass, their groups fill the eight columns once.
template <class T, WeightFormat kOwn>
class Round {
  static constexpr BlockFormat kFormat = kBlocksOf<kOwn>;
  static constexpr bool kHasSixteens = kOwn == WeightFormat::Nvfp4;
  static constexpr int kPasses = kHasSixteens ? 2 : 1;
  static constexpr int kPassBlocks = kRoundBlocks / kPasses;
  static constexpr WeightFormat kWithoutZeros = !kFormat.has_zeros  ? kOwn
                                                : kFormat.bits == 8 ? WeightFormat::Int8
                                                                    : WeightFormat::Int4;
  using Weights = Expander<kWithoutZeros, T, false>;

 public:
  using Codes = TileCodes<kOwn>;

  /// `left` counts the band's blocks from `source` on, whose first input is `input`.
  __device__ __forceinline__ void load_codes(typename Codes::Source source, const GroupScales& groups, int input,
                                             int left) {
#pragma unroll
    for (int block = 0; block < kRoundBlocks; ++block) codes_[block].load_slots(source, block, block < left);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int own = pass * kPassBlocks + lane_index() % 4 * kPassBlocks / 4;
      own_[pass].load_scales(source, own, groups, input + own * kBlockInputs, own < left);
    }
  }

  /// `left` counts the inputs from `row` on.
  __device__ __forceinline__ void load_inputs(const T* row, int left) {
    const int g = lane_index() / 4;
    const int t = lane_index() % 4;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int first = pass * kPassBlocks * kBlockInputs + (kHasSixteens ? g / 2 : g) * kLeastGroup;
      if constexpr (kFormat.bits == 8) {
        inputs_[pass] = load_cached(row + first + 8 * t, first + 8 * t < left);
      } else {
        Pack<uint32_t, 4> pairs{};
#pragma unroll
        for (int i = 0; i < 4; ++i)
          load_word(pairs.at[i], row + first + 8 * i + 2 * t,
                    first + i / 2 * 16 < left && (!kHasSixteens || i / 2 == g % 2));
        inputs_[pass] = bits_as<uint4>(pairs);
      }
    }
  }

  /// Adds this lane's columns of rows g and g + 8.
  __device__ __forceinline__ void add_to(float (&sums)[2]) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) add_pass(sums, pass, inputs_[pass]);
  }

 private:
  __device__ __forceinline__ void add_pass(float (&sums)[2], int pass, uint4 inputs) const {
    float scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) scales[i] = scales_of(pass, i % 2).scale(i / 2) * Weights::kFactor;
    float start[4] = {};
    if constexpr (kFormat.has_zeros) start_with_zeros(start, inputs);
#pragma unroll
    for (int half = 0; half < 2 * kPassBlocks; ++half) {
      uint4 weights[2];
      codes_[pass * kPassBlocks + half / 2].expand(Weights({}), half % 2, weights);
      float products[4] = {start[0], start[1], start[2], start[3]};
      mma_32<T>(products, weights[0], weights[1], inputs);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (kHasSixteens || i % 2 == half % 2)
          add_if(lane_index() % 4 == (kHasSixteens ? half : half / 2), sums[i / 2], products[i], scales[i]);
      }
    }
  }

  /// What the zero points take from each product.
  __device__ __forceinline__ void start_with_zeros(float (&start)[4], uint4 inputs) const {
    const uint32_t unit = pack_pair<T>(-1 / Weights::kFactor, -1 / Weights::kFactor);
    mma_32<T>(start, {unit, unit, unit, unit}, {unit, unit, unit, unit}, inputs);
#pragma unroll
    for (int i = 0; i < 4; ++i) start[i] *= float_code<kOwn>(scales_of(0, i % 2).entry(i / 2));
  }

  /// One predicated instruction, where the compiler would select between two results.
  static __device__ __forceinline__ void add_if(bool wanted, float& sum, float product, float scale) {
    asm("{.reg .pred p; setp.ne.b32 p, %3, 0; @p fma.rn.f32 %0, %1, %2, %0;}"
        : "+f"(sum)
        : "f"(product), "f"(scale), "r"(static_cast<int>(wanted)));
  }

  __device__ RunScales<kOwn> scales_of(int pass, int column) const {
    const BlockScales<kOwn>& both = own_[pass].scales;
    if constexpr (kHasSixteens)
      return {BlockScales<kOwn>{lane_index() % 2 == 0 ? both.words.at[0] : both.words.at[1]}.of(0, column)};
    return own_[pass].run(column, 0);
  }

  Codes codes_[kRoundBlocks];  // Their slots alone.
  Codes own_[kPasses];         // The scales alone, of the block that has this lane's columns.
  uint4 inputs_[kPasses];
};

/// Sums so many of a block's rounds from `first` on, and leaves those of band b in `parts[b]`.
template <class T, WeightFormat kOwn>
__device__ __forceinline__ void sum_stretch(const Matrix& matrix, int first_row, int first, int rounds, const T* row,
                                            float (*parts)[kTileBlocks]) {
  using Own = Round<T, kOwn>;
  constexpr int kDepth = 8 / kBlocksOf<kOwn>.bits;  // Rounds in flight. More gain nothing.
  const int row_blocks = ceil_div(matrix.inputs, kBlockInputs);
  const int row_rounds = ceil_div(row_blocks, kRoundBlocks);
  int band = first / row_rounds;
  int block = first % row_rounds * kRoundBlocks;
  const auto after = [&](int some) { return some + kRoundBlocks < row_blocks ? some + kRoundBlocks : 0; };
  typename Own::Codes::Source source(matrix, first_row + band * kTileBlocks, block);
  const auto load_codes = [&](Own& round, int from) {
    round.load_codes(source, matrix.scales, from * kBlockInputs, row_blocks - from);
    source.advance(min(row_blocks - from, kRoundBlocks));
    if (after(from) == 0) source.entries += kTileBlocks * matrix.scales.count;
  };
  // Loads return in order, so inputs that were fetched later than their weights would wait for later weights.
  const auto load_inputs = [&](Own& round, int from) {
    round.load_inputs(row + from * kBlockInputs, matrix.inputs - from * kBlockInputs);
  };

  Own in_flight[kDepth] = {};
  int ahead = block;
#pragma unroll
  for (int i = 0; i < kDepth; ++i, ahead = after(ahead)) {
    if (i < rounds) load_codes(in_flight[i], ahead);
  }
  pdl_wait();
  ahead = block;
#pragma unroll
  for (int i = 0; i < kDepth; ++i, ahead = after(ahead)) load_inputs(in_flight[i], ahead);

  float sums[2] = {};
#pragma unroll 1
  while (rounds > 0) {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (rounds == 0) continue;
      in_flight[i].add_to(sums);
      if (rounds-- > kDepth) {
        load_inputs(in_flight[i], ahead);
        load_codes(in_flight[i], ahead);
        ahead = after(ahead);
      }
      block = after(block);
      if (block > 0 && rounds > 0) continue;
      const bool is_odd = lane_index() % 2 == 1;
      const float two = (is_odd ? sums[1] : sums[0]) + __shfl_xor_sync(kAllLanes, is_odd ? sums[0] : sums[1], 1);
      parts[band++][lane_index() % 2 * 8 + lane_index() / 4] = reduce_lanes<2, 2>(two, Sum{});
      sums[0] = sums[1] = 0;
    }
  }
}

/// With registers left for a third block of eight warps, those of one product would crowd onto some multiprocessors,
/// which takes 15% longer.
template <class T, WeightFormat kOwn>
__global__ void __launch_bounds__(kMaxWarps* kWarp, 1) gemv_kernel(const skinny::Arguments arguments, int bands_each) {
  struct Output {
    float factor;
    float bias;
    int first_warp;
    int end_warp;
  };
  __shared__ Output outputs[kMaxBands * kTileBlocks];
  __shared__ float parts[kMaxWarps + kMaxBands][kTileBlocks];  // Warp w has its sums of band b at w + b.
  const Linear& layer = arguments.layer;
  begin_product(layer);
  const TokenTile tile(layer, 1, static_cast<int>(blockIdx.x), 1, true);
  if (tile.count <= 0) return;
  const int first_output = static_cast<int>(blockIdx.y) * bands_each * kTileBlocks;
  const int first_row = tile.weights + first_output;
  const int bands = min(bands_each, (layer.outputs() - first_output) / kTileBlocks);
  const int row_rounds = ceil_div(layer.weight.inputs, kRoundBlocks * kBlockInputs);
  const int rounds_each = ceil_div(bands * row_rounds, block_threads() / kWarp);

  const bool has_output = thread_index() < bands * kTileBlocks;
  const int own_row = first_row + (has_output ? thread_index() : 0);
  const T bias = layer.bias != nullptr ? reinterpret_cast<const T*>(layer.bias)[own_row] : T(0.0F);
  const float factor = kOwn == WeightFormat::Nvfp4 ? layer.weight.scales.data[own_row] : 1;
  if (const int band = thread_index() / kTileBlocks; has_output) {  // The divisions go before the wait.
    outputs[thread_index()].first_warp = band * row_rounds / rounds_each;
    outputs[thread_index()].end_warp = ceil_div((band + 1) * row_rounds, rounds_each);
  }

  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  const int first = warp * rounds_each;
  sum_stretch<T, kOwn>(layer.weight, first_row, first, min(rounds_each, bands * row_rounds - first),
                       settled(arguments.in.row<T>(tile.first)), parts + warp);
  skinny::prefetch_following(arguments);
  if (has_output) {
    outputs[thread_index()].factor = factor;
    outputs[thread_index()].bias = static_cast<float>(bias);
  }
  __syncthreads();
  if (thread_index() >= bands * (layer.gated ? kGateGroup : kTileBlocks)) return;
  const auto total = [&](int row) {
    const Output own = outputs[row];
    float terms[2][kLeaves];
#pragma unroll
    for (int i = 0; i < kMaxWarps; ++i) {
      const float part = parts[i + row / kTileBlocks][row % kTileBlocks];
      terms[i / kLeaves][i % kLeaves] = own.first_warp <= i && i < own.end_warp ? part : 0;
    }
    return fmaf(tree_sum(terms[0]) + tree_sum(terms[1]), own.factor, own.bias);
  };
  write_result<T>(layer, first_output, thread_index(), total, arguments.out.rows(tile.first, 1));
}

}  // namespace

void quantized_gemv(Stream& stream, Rows in, const Linear& layer, Rows out) {
  const skinny::Arguments arguments{
      .in = in, .layer = layer, .out = out, .following_each = skinny::following_each(in, layer, out)};
  // Blocks come in whole waves. Two share a multiprocessor, unless one that has it alone gives more warps work.
  const int tokens = count_token_tiles(1, layer, 1);
  const int bands = layer.outputs() / kTileBlocks;
  const auto bands_for = [&](int sharers) {
    const int wave = max_of(sharers * stream.multiprocessors() / tokens, 1);
    return ceil_div(bands, wave * ceil_div(bands, wave * kMaxBands));
  };
  const int sharers = bands_for(2) > 1 && bands_for(1) < 2 * bands_for(2) && 2 * bands_for(2) <= kMaxBands ? 1 : 2;
  const int bands_each = bands_for(sharers);
  with_quantized_format(layer.weight.format, [&]<WeightFormat kOwn>() {
    with_16_bit_type(in.dtype, [&]<class T>(T) {
      stream.launch(gemv_kernel<T, kOwn>, {dim3(tokens, ceil_div(bands, bands_each)), kMaxWarps / sharers * kWarp},
                    arguments, bands_each);
    });
  });
}

}  // namespace shardwise::cuda
