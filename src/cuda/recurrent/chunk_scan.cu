// A scan in chunks of 64 tokens, on tensor cores. With g the running sum of a chunk's log decays, S the state before
// it, and D_ij = exp(g_i - g_j) for j <= i:
//
//   Delta = W (V - exp(g) K S),  where W = (I + strength * strictly_lower(D * K K'))^-1 * diag(strength)
//   Out   = exp(g) Q S + P Delta,  where P = D * Q K'
//   S     = exp(g_last) S + K' (exp(g_last - g) Delta)
//
// Under Mamba2, Delta is V, and the strengths join P and the last factor. The first kernel convolves, and makes W and P
// for all chunks at once. The second carries S, which stays in float32, through the chunks in turn.

#include "cuda/kernels/tensor_core.cuh"
#include "cuda/recurrent/convolution.cuh"

namespace shardwise::cuda {
namespace chunked {
namespace {

constexpr int kChunk = kScanChunk;

struct alignas(16) Factors {
  float read;         // exp(g)
  float write;        // exp(g_last - g)
  float decay;        // exp(g_last)
  float padding = 0;  // It is copied too.
};

/// What the first kernel leaves for the second, by row of the step.
template <class T>
struct Prepared {
  Factors* all_factors;
  T* all_weights;
  T* all_inputs;
  int heads;
  int width;

  Prepared(const ScanArguments& arguments, std::byte* scratch)
      : all_factors(reinterpret_cast<Factors*>(scratch)),
        heads(arguments.layer.heads.size()),
        width(arguments.layer.gate_column(0)) {
    const ptrdiff_t count = ptrdiff_t{arguments.in.count} * heads;
    all_weights = reinterpret_cast<T*>(all_factors + count);
    all_inputs = all_weights + count * 2 * kChunk;
  }

  __device__ Factors* factors(ptrdiff_t row, int head) const { return all_factors + row * heads + head; }

  /// A row of W, and then one of P.
  __device__ T* weights(ptrdiff_t row, int head) const { return all_weights + (row * heads + head) * 2 * kChunk; }

  /// Queries, keys and values, in the columns that they had.
  __device__ T* inputs(ptrdiff_t row) const { return all_inputs + row * width; }
};

/// A chunk's rows. The padding keeps load_matrices free of bank conflicts.
template <class T, int kWidth>
struct alignas(16) Tile {
  static constexpr int kStride = kWidth + 8;
  T at[kChunk][kStride];

  /// As the right side of mma(), transposed: 16 rows from `row` on, and 16 columns.
  __device__ uint4 rows(int row, int column) const {
    return load_matrices<false>(&at[row][column] + quarters_across(kStride));
  }

  /// Starts copying `count` x `width` elements. The rest becomes zero.
  template <int kThreads>
  __device__ void fetch(const T* from, ptrdiff_t stride, int count, int width) {
    const int lead = thread_index() % 8 * 8;
#pragma unroll
    for (int first = 0; first < kChunk; first += kThreads / 8) {
      const int row = first + thread_index() / 8;
#pragma unroll
      for (int d = 0; d < kWidth; d += 64)
        copy_async(&at[row][lead + d], from + row * stride + lead + d, row < count && lead + d < width);
    }
  }
};

/// sums[16 x 16] += a * b', for two tiles of mma().
template <class T>
__device__ __forceinline__ void mma_16(float (*sums)[4], uint4 a, uint4 b) {
  mma<T>(sums[0], a, b.x, b.y);
  mma<T>(sums[1], a, b.z, b.w);
}

constexpr int kPrepareThreads = 8 * kWarp;

template <class T, int kKeys>
struct PrepareTiles {
  Tile<T, kKeys> queries;
  Tile<T, kKeys> keys;
  alignas(16) float lower[kChunk][kChunk + 4];
  float log_decays[kChunk];  // Summed.
  float strengths[kChunk];
};

/// Grid x is the head, y the chunk and z the sequence.
template <class T, int kKeys>
class Preparer {
 public:
  __device__ Preparer(const ScanArguments& arguments, const Prepared<T>& out, PrepareTiles<T, kKeys>& shared)
      : arguments_(arguments),
        layer_(arguments.layer),
        out_(out),
        shared_(shared),
        head_(static_cast<int>(blockIdx.x)) {
    sequence_ = arguments.step.sequences[arguments.step.decode_sequences + blockIdx.z];
    first_ = sequence_.begin + static_cast<int>(blockIdx.y) * kChunk;
    count_ = min(kChunk, sequence_.end - first_);
  }

  __device__ void run() {
    if (count_ <= 0) return;
    const Scan::Rates rates = layer_.rates(head_);
    pdl_wait();
    if (warp_index() == 0) sum_gates(rates);
    convolve();
    __syncthreads();
    scale_and_store();
    __syncthreads();
    if (warp_index() >= 4 || layer_.is_delta()) multiply(rates.skip);
    if (!layer_.is_delta()) return;
    __syncthreads();
    invert();
  }

 private:
  /// A lane takes two tokens.
  __device__ void sum_gates(const Scan::Rates& rates) {
    ScanGates gates[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (2 * lane_index() + i >= count_) break;
      const T* in = arguments_.in.template row<T>(first_ + 2 * lane_index() + i);
      gates[i] = layer_.gates(rates, static_cast<float>(in[layer_.step_column(head_)]),
                              static_cast<float>(in[layer_.strength_column(head_)]));
    }
    const float sum = running_sum(gates[0].log_decay + gates[1].log_decay);
    const float before = __shfl_up_sync(kAllLanes, sum, 1);
    const float sums[] = {(lane_index() > 0 ? before : 0) + gates[0].log_decay, sum};
    const float last = __shfl_sync(kAllLanes, sum, kWarp - 1);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane_index() + i;
      shared_.log_decays[token] = sums[i];
      shared_.strengths[token] = gates[i].strength;
      const float write = expf(fminf(last - sums[i], 0)) * (layer_.is_delta() ? 1 : gates[i].strength);
      if (token < count_) *out_.factors(first_ + token, head_) = {expf(sums[i]), write, expf(last)};
    }
  }

  /// A thread takes four channels through eight tokens at a time. Tokens beyond the sequence give zeros.
  __device__ void convolve() {
    constexpr int kRun = 8;
    const BatchRow start = arguments_.step.rows[sequence_.begin];
    const auto* ring = reinterpret_cast<const T*>(layer_.state_of(arguments_.step, start, head_).ring);
    const int quads = layer_.channels() / 4;
#pragma unroll 1
    for (int task = thread_index(); task < quads * kChunk / kRun; task += kPrepareThreads) {
      const int channel = task % quads * 4;
      const int first = task / quads * kRun;
      const int column = layer_.column_of(head_, channel);
      Pack<T, 4> inputs[kTaps - 1 + kRun];
#pragma unroll
      for (int i = 0; i < kTaps - 1 + kRun; ++i) {
        const int row = first_ + first + i - (kTaps - 1);
        const int position = start.position + row - sequence_.begin;
        const T* from = row >= sequence_.begin
                            ? arguments_.in.template row<T>(row) + column
                            : ring + max(position, 0) % layer_.state.ring_rows() * layer_.channels() + channel;
        inputs[i] =
            bits_as<Pack<T, 4>>(position >= 0 && row < sequence_.end ? *reinterpret_cast<const uint2*>(from) : uint2{});
      }
      ConvChannel channels[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) channels[i].learn(layer_.convolution, column + i);
#pragma unroll
      for (int i = 0; i < kTaps - 1 + kRun; ++i) {
        const int token = first + i - (kTaps - 1);
        Float4 results;
#pragma unroll
        for (int j = 0; j < 4; ++j)
          results.at[j] = activate(Activation::Silu, channels[j](static_cast<float>(inputs[i].at[j])));
        if (i >= kTaps - 1) keep(token, channel, column, results);
      }
    }
  }

  /// Values go to the second kernel at once.
  __device__ __forceinline__ void keep(int token, int channel, int column, Float4 results) {
    if (channel >= 2 * layer_.key_stride) {
      if (token < count_) store_float4(out_.inputs(first_ + token) + column, results);
      return;
    }
    T* to = channel < layer_.key_stride ? &shared_.queries.at[token][channel]
                                        : &shared_.keys.at[token][channel - layer_.key_stride];
    store_float4(to, token < count_ ? results : Float4{});
  }

  /// Gives queries and keys their lengths. Of the heads that share them, the first passes them on.
  __device__ void scale_and_store() {
    const int key_head = layer_.key_head_of(head_);
    const bool stores = head_ == 0 || layer_.key_head_of(head_ - 1) != key_head;
    if (!stores && !layer_.is_delta()) return;
    const bool of_keys = warp_index() % 2 == 1;
    const int first = of_keys ? layer_.key_column(key_head) : layer_.query_column(key_head);
#pragma unroll 4
    for (int token = warp_index() / 2; token < kChunk; token += kPrepareThreads / kWarp / 2) {
      T* row = (of_keys ? shared_.keys : shared_.queries).at[token];
      Float4 values[kKeys / 4 / kWarp];
      float squares = 0;
#pragma unroll
      for (int i = 0; i < kKeys / 4 / kWarp; ++i) {
        const int d = 4 * (i * kWarp + lane_index());
        values[i] = d < layer_.key_stride ? load_float4(row + d) : Float4{};
        for (const float value : values[i].at) squares = fmaf(value, value, squares);
      }
      const float length = of_keys ? 1 : layer_.query_scale;
      const float scale = layer_.is_delta() ? length * rsqrtf(reduce_lanes(squares, Sum{}) + Scan::kLengthEpsilon) : 1;
#pragma unroll
      for (int i = 0; i < kKeys / 4 / kWarp; ++i) {
        const int d = 4 * (i * kWarp + lane_index());
        if (d >= layer_.key_stride) break;
        store_float4(row + d, values[i] * scale);
        if (stores && token < count_) store_float4(out_.inputs(first_ + token) + first + d, values[i] * scale);
      }
    }
  }

  /// Four warps make the matrix that W inverts, and four make P. Each has 16 rows.
  __device__ void multiply(float skip) {
    const bool makes_p = warp_index() >= 4;
    const int first = warp_index() % 4 * 16;
    const T* left = (makes_p ? shared_.queries : shared_.keys).at[first] + quarters_down(Tile<T, kKeys>::kStride);
    float sums[kChunk / 8][4] = {};
#pragma unroll 2
    for (int d = 0; d < layer_.key_stride; d += 16) {
      const uint4 own = load_matrices<false>(left + d);
#pragma unroll
      for (int column = 0; column < kChunk; column += 16) {
        if (column <= first) mma_16<T>(sums + column / 8, own, shared_.keys.rows(column, d));
      }
    }
#pragma unroll
    for (int pair = 0; pair < 2 * kChunk / 8; ++pair) {
      const int i = first + pair % 2 * 8 + lane_index() / 4;
      const int column = pair / 2 * 8 + lane_index() % 4 * 2;
      float entries[2];
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int j = column + side;
        const float strength = !makes_p ? shared_.strengths[i] : layer_.is_delta() ? 1 : shared_.strengths[j];
        const float decay = __expf(fminf(shared_.log_decays[i] - shared_.log_decays[j], 0));
        const float entry = sums[pair / 2][pair % 2 * 2 + side] * decay * strength;
        entries[side] = j < i ? entry : j == i && makes_p ? entry + skip : 0;
      }
      if (!makes_p) {
        *reinterpret_cast<float2*>(&shared_.lower[i][column]) = {entries[0], entries[1]};
      } else if (i < count_) {
        *reinterpret_cast<uint32_t*>(out_.weights(first_ + i, head_) + kChunk + column) =
            pack_pair<T>(entries[0], entries[1]);
      }
    }
  }

  /// Solves for W by forward substitution, 16 rows at a time. All threads take the earlier rows' share off those, and
  /// then a thread finishes each column. Unrolled whole, this would wait for its own instructions.
  __device__ void invert() {
    static_assert(sizeof(shared_.queries) >= sizeof(float[kChunk][kChunk]));
    auto* solved = reinterpret_cast<float (*)[kChunk]>(&shared_.queries);
    const int column = thread_index() % kChunk;
#pragma unroll 1
    for (int first = 0; first < kChunk; first += 16) {
      const int own = first + thread_index() / kChunk * 4;
      float sums[4] = {};
#pragma unroll 2
      for (int j = column / kWarp * kWarp; j < first; j += 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Float4 row = load_float4(&shared_.lower[own + i][j]);
#pragma unroll
          for (int k = 0; k < 4; ++k) sums[i] = fmaf(row.at[k], solved[j + k][column], sums[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        solved[own + i][column] = (own + i == column ? shared_.strengths[column] : 0) - sums[i];
      __syncthreads();
      if (thread_index() < kChunk) substitute(solved, first, column);
      __syncthreads();
    }
#pragma unroll 4
    for (int row = thread_index() / 16; row < count_; row += kPrepareThreads / 16)
      store_float4(out_.weights(first_ + row, head_) + thread_index() % 16 * 4,
                   load_float4(solved[row] + thread_index() % 16 * 4));
  }

  __device__ void substitute(float (*solved)[kChunk], int first, int column) const {
    float own[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) own[i] = solved[first + i][column];
#pragma unroll
    for (int i = 1; i < 16; ++i) {
#pragma unroll
      for (int j = 0; j < i; ++j) own[i] = fmaf(-shared_.lower[first + i][first + j], own[j], own[i]);
    }
#pragma unroll
    for (int i = 1; i < 16; ++i) solved[first + i][column] = own[i];
  }

  const ScanArguments& arguments_;
  const Scan& layer_;
  const Prepared<T>& out_;
  PrepareTiles<T, kKeys>& shared_;
  int head_;
  Range sequence_;
  int first_;  // Row.
  int count_;
};

template <class T, int kKeys>
__global__ void __launch_bounds__(kPrepareThreads, 3)
    prepare_kernel(const ScanArguments arguments, const Prepared<T> out) {
  extern __shared__ uint4 shared_memory[];
  pdl_launch_dependents();
  Preparer<T, kKeys>(arguments, out, *reinterpret_cast<PrepareTiles<T, kKeys>*>(shared_memory)).run();
}

constexpr int kCarryThreads = 4 * kWarp;
constexpr int kSlice = 16 * kCarryThreads / kWarp;  // Values that a block takes.

template <class T, int kKeys>
struct CarryTiles {
  Tile<T, kKeys> queries;
  Tile<T, kKeys> keys;
  Tile<T, kSlice> values;
  Tile<T, kChunk> w;
  Tile<T, kChunk> p;
  Factors factors[kChunk];
};

/// Grid x is the slice of values, y the head and z the sequence. A warp holds 16 rows of S', as sums of mma(). All of
/// its products are transposed too, so that each one's result is the next one's left side, and warps exchange nothing.
template <class T, int kKeys>
class Carrier {
 public:
  using Tiles = CarryTiles<T, kKeys>;

  __device__ Carrier(const ScanArguments& arguments, const Prepared<T>& in)
      : arguments_(arguments),
        layer_(arguments.layer),
        in_(in),
        head_(static_cast<int>(blockIdx.y)),
        rows_(arguments.step.sequences[arguments.step.decode_sequences + blockIdx.z]),
        start_(arguments.step.rows[rows_.begin]),
        state_(layer_.state_of(arguments.step, start_, head_)),
        first_value_(static_cast<int>(blockIdx.x) * kSlice + 16 * warp_index()) {}

  /// With two sets of tiles, the next chunk arrives during this one.
  __device__ void run(Tiles* tiles, int sets) {
    const bool has_values = first_value_ < layer_.value_stride;
    if (has_values && start_.position > 0) load_state();
    pdl_wait();
    fetch(tiles[0], rows_.begin);
    for (int first = rows_.begin, set = 0; first < rows_.end; first += kChunk, set ^= sets - 1) {
      wait_for_copies();
      __syncthreads();
      if (sets == 2) fetch(tiles[set ^ 1], first + kChunk);
      if (has_values) advance(tiles[set], first);
      if (sets == 2) continue;
      __syncthreads();
      fetch(tiles[0], first + kChunk);
    }
    if (has_values)
      for_each_entry(
          [&](int key, int value, float& entry) { state_.matrix[key * layer_.value_stride + value] = entry; });
    if (blockIdx.x == 0) remember_inputs();
  }

 private:
  using TokenSums = float[kChunk / 8][4];  // [16 values, tokens]

  template <class Visitor>
  __device__ __forceinline__ void for_each_entry(Visitor visit) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      if (i / 4 * 8 >= layer_.key_stride) break;
      visit(i / 4 * 8 + lane_index() % 4 * 2 + i % 2, first_value_ + i / 2 % 2 * 8 + lane_index() / 4,
            matrix_[i / 4][i % 4]);
    }
  }

  __device__ void load_state() {
    for_each_entry([&](int key, int value, float& entry) { entry = state_.matrix[key * layer_.value_stride + value]; });
    const Range pending = layer_.pending(folded(), start_.position);
    for (int position = pending.begin; position < pending.end; ++position) {
      const ScanChange change = layer_.change_at(state_, position);
      const float decay = *change.decay;
      for_each_entry(
          [&](int key, int value, float& entry) { entry = fmaf(change.key[key], change.delta[value], entry * decay); });
    }
  }

  __device__ int end() const { return start_.position + rows_.size(); }
  __device__ volatile uint64_t& tag_bits() const { return *reinterpret_cast<volatile uint64_t*>(state_.tag); }

  /// As it was before this run, though another block of the head may have finished.
  __device__ int folded() const {
    const auto tag = bits_as<ScanState::Tag>(uint64_t{tag_bits()});
    return tag.folded == end() ? tag.previous : tag.folded;
  }

  __device__ void remember_inputs() const {
    if (thread_index() == 0) tag_bits() = bits_as<uint64_t>(ScanState::Tag{end(), start_.position > 0 ? folded() : 0});
    for (int row = max(rows_.begin, rows_.end - (kTaps - 1)); row < rows_.end; ++row) {
      T* ring = reinterpret_cast<T*>(state_.ring) +
                (start_.position + row - rows_.begin) % layer_.state.ring_rows() * layer_.channels();
      for (int channel = thread_index(); channel < layer_.channels(); channel += kCarryThreads)
        ring[channel] = arguments_.in.template row<T>(row)[layer_.column_of(head_, channel)];
    }
  }

  __device__ void fetch(Tiles& to, int first) const {
    const int count = rows_.end - first;
    if (count <= 0) return;
    const T* inputs = in_.inputs(first);
    const int key_head = layer_.key_head_of(head_);
    const int skipped = static_cast<int>(blockIdx.x) * kSlice;
    const int stride = in_.heads * 2 * kChunk;
    to.queries.template fetch<kCarryThreads>(inputs + layer_.query_column(key_head), in_.width, count,
                                             layer_.key_stride);
    to.keys.template fetch<kCarryThreads>(inputs + layer_.key_column(key_head), in_.width, count, layer_.key_stride);
    to.values.template fetch<kCarryThreads>(inputs + layer_.value_column(head_) + skipped, in_.width, count,
                                            layer_.value_stride - skipped);
    if (layer_.is_delta()) to.w.template fetch<kCarryThreads>(in_.weights(first, head_), stride, count, kChunk);
    to.p.template fetch<kCarryThreads>(in_.weights(first, head_) + kChunk, stride, count, kChunk);
    if (thread_index() < kChunk)
      copy_async(&to.factors[thread_index()], in_.factors(first + thread_index(), head_), thread_index() < count);
  }

  /// Multiplies each token's sums by one of its factors.
  static __device__ __forceinline__ void scale(TokenSums& sums, const Tiles& tiles, float Factors::* factor,
                                               float sign = 1) {
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i)
      sums[i / 4][i % 4] *= sign * (tiles.factors[i / 4 * 8 + lane_index() % 4 * 2 + i % 2].*factor);
  }

  /// sums += (the tile's rows * S)'
  __device__ __forceinline__ void read_state(TokenSums& sums, const Tile<T, kKeys>& tile) const {
#pragma unroll
    for (int d = 0; d < kKeys; d += 16) {
      const uint4 state = packed<T>(matrix_ + d / 8);
#pragma unroll
      for (int token = 0; token < kChunk; token += 16) mma_16<T>(sums + token / 8, state, tile.rows(token, d));
    }
  }

  /// sums += (a lower triangular tile * from')'
  static __device__ __forceinline__ void mix(TokenSums& sums, const Tile<T, kChunk>& tile, const TokenSums& from) {
#pragma unroll
    for (int j = 0; j < kChunk; j += 16) {
      const uint4 own = packed<T>(from + j / 8);
#pragma unroll
      for (int i = j; i < kChunk; i += 16) mma_16<T>(sums + i / 8, own, tile.rows(i, j));
    }
  }

  static __device__ __forceinline__ void add_values(TokenSums& sums, const Tiles& tiles) {
#pragma unroll
    for (int token = 0; token < kChunk; token += 16) {
      const auto values = bits_as<Pack<T, 8>>(
          load_matrices<true>(&tiles.values.at[token][16 * warp_index()] + quarters_across(kSlice + 8)));
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[token / 8 + i / 4][i % 4] += static_cast<float>(values.at[i]);
    }
  }

  __device__ __forceinline__ void advance(const Tiles& tiles, int first) {
    TokenSums delta = {};
    if (layer_.is_delta()) {
      TokenSums missed = {};
      read_state(missed, tiles.keys);
      scale(missed, tiles, &Factors::read, -1);
      add_values(missed, tiles);
      mix(delta, tiles.w, missed);
    } else {
      add_values(delta, tiles);
    }

    TokenSums out = {};
    read_state(out, tiles.queries);
    scale(out, tiles, &Factors::read);
    mix(out, tiles.p, delta);
#pragma unroll
    for (int i = 0; i < 2 * kChunk / 8; ++i) {
      const uint32_t pair = transposed(pack_pair<T>(out[i / 2][i % 2 * 2], out[i / 2][i % 2 * 2 + 1]));
      const int row = first + i / 2 * 8 + lane_index() / 4;
      T* to = arguments_.out.template row<T>(row) + head_ * layer_.value_stride + first_value_ + i % 2 * 8;
      if (row < rows_.end) reinterpret_cast<uint32_t*>(to)[lane_index() % 4] = pair;
    }

    scale(delta, tiles, &Factors::write);
    const float decay = tiles.factors[0].decay;
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) matrix_[i / 4][i % 4] *= decay;
#pragma unroll
    for (int token = 0; token < kChunk; token += 16) {
      const uint4 own = packed<T>(delta + token / 8);
#pragma unroll
      for (int d = 0; d < kKeys; d += 16)
        mma_16<T>(matrix_ + d / 8, own, load_matrices<true>(&tiles.keys.at[token][d] + quarters_down(kKeys + 8)));
    }
  }

  const ScanArguments& arguments_;
  const Scan& layer_;
  const Prepared<T>& in_;
  int head_;
  Range rows_;
  BatchRow start_;
  ScanState state_;
  int first_value_;  // Of this warp.
  float matrix_[kKeys / 8][4] = {};
};

template <class T, int kKeys>
__global__ void __launch_bounds__(kCarryThreads, 1)
    carry_kernel(const ScanArguments arguments, const Prepared<T> in, int sets) {
  extern __shared__ uint4 shared_memory[];
  pdl_launch_dependents();
  Carrier<T, kKeys>(arguments, in).run(reinterpret_cast<CarryTiles<T, kKeys>*>(shared_memory), sets);
}

template <class T, int kKeys>
void launch(Stream& stream, const ScanArguments& arguments, std::byte* scratch) {
  const Step& step = arguments.step;
  const int heads = arguments.layer.heads.size();
  const int sequences = step.sequence_count - step.decode_sequences;
  const Prepared<T> prepared(arguments, scratch);
  stream.launch(
      prepare_kernel<T, kKeys>,
      {dim3(heads, ceil_div(step.max_query_len, kChunk), sequences), kPrepareThreads, sizeof(PrepareTiles<T, kKeys>)},
      arguments, prepared);
  // Where there are more blocks than multiprocessors, neighbours hide each other's waits.
  const dim3 grid(ceil_div(arguments.layer.value_stride, kSlice), heads, sequences);
  const bool is_roomy = static_cast<int>(grid.x * grid.y * grid.z) <= stream.multiprocessors() &&
                        stream.shared_bytes() >= 2 * sizeof(CarryTiles<T, kKeys>);
  const int sets = is_roomy ? 2 : 1;
  stream.launch(carry_kernel<T, kKeys>, {grid, kCarryThreads, sets * sizeof(CarryTiles<T, kKeys>)}, arguments, prepared,
                sets);
}

}  // namespace
}  // namespace chunked

void scan_by_chunks(Stream& stream, const ScanArguments& arguments, std::byte* scratch) {
  with_16_bit_type(arguments.in.dtype, [&]<class T>(T) {
    with_ceiling<128, kMaxScanSize>(arguments.layer.key_stride, [&](auto keys) {
      chunked::launch<T, decltype(keys)::value>(stream, arguments, scratch);
    });
  });
}

}  // namespace shardwise::cuda
