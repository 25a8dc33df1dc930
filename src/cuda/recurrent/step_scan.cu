// A scan token by token, fused with its convolution. It decodes, and takes the prompts that chunks cannot.
//
// A block keeps one head's state in its registers. It fetches that, and folds the logged tokens in, while the kernel
// that makes its inputs is still running. A run of tokens has the roundings of one token at a time.
//
// Where many sequences have one token each, a block streams the state through its registers in two halves, with the
// same roundings. More blocks then share a multiprocessor, and memory stays busy while some of them compute.

#include <bit>

#include "cuda/recurrent/convolution.cuh"

namespace shardwise::cuda {
namespace stepped {
namespace {

constexpr int kRows = kTile;  // Of the state, that a thread holds.
constexpr int kMostThreads = kMaxScanState / 4 / kRows;
constexpr int kChannelsEach = 3;  // That a thread convolves.
constexpr int kMostChannels = 2 * kMaxScanSize + kMaxScanState / kMaxScanSize;
static_assert(kMostThreads >= kMaxScanSize);

/// A block has at least as many threads as a key or a value has dimensions.
template <int kThreads, bool kByChannel>
struct Shared {
  float decays[2][kByChannel ? kThreads : 1];
  alignas(16) float inputs[2][min_of(kChannelsEach * kThreads, kMostChannels)];  // Convolved. Tokens take turns.
  Float4 by_key[kThreads];  // Each thread's part of S'k, and then of S'q.
  Float4 by_query[kThreads];
  alignas(16) float delta[kThreads];
  float squares[kThreads / kWarp];
};
static_assert(sizeof(Shared<kMostThreads, false>) <= 15 << 10,
              "two blocks must fit what Stream::configure leaves them");

/// Grid x is the head and y the sequence. `across` threads, a power of two, share a row of the state, with four columns
/// each. A thread has kRows neighbouring rows, or none.
template <class T, int kThreads, bool kByChannel, bool kStreams>
class Head {
 public:
  __device__ Head(const ScanArguments& arguments, int across, Shared<kThreads, kByChannel>& shared)
      : arguments_(arguments),
        layer_(arguments.layer),
        shared_(shared),
        head_(static_cast<int>(blockIdx.x)),
        rows_(rows_of(arguments.step, static_cast<int>(blockIdx.y))),
        across_(across),
        column_(4 * (thread_index() & (across - 1))),
        first_row_(column_ < layer_.value_stride ? thread_index() / across * kRows : layer_.key_stride) {
    const BatchRow first = arguments.step.rows[rows_.begin];
    position_ = first.position;
    settled_ = arguments.step.settled(static_cast<int>(blockIdx.y), position_, rows_.size());
    state_ = layer_.state_of(arguments.step, first, head_);
  }

  __device__ void run() {
    find_logged();
    load_state();
    if (!kStreams) fold_settled();
    load_channels();
    const Scan::Rates rates = layer_.rates(head_, own_step());
    const float weight = layer_.is_delta() && has_value()
                             ? static_cast<float>(reinterpret_cast<const T*>(layer_.norm.weight)[thread_index()])
                             : 0;
    pdl_wait();
    Inputs next = fetch(rows_.begin);
    if (!kStreams && settled_ <= position_) {
      store_state();
      fold_logged({max(folded_, settled_), position_});
    }
#pragma unroll 1
    for (int row = rows_.begin;; ++row, ++position_) {
      const bool is_last = kStreams || row + 1 == rows_.end;
      const Inputs own = next;
      if (!is_last) next = fetch(row + 1);
      float* inputs = shared_.inputs[row % 2];
      convolve(own, inputs);
      const ScanGates gates = layer_.gates(rates, static_cast<float>(own.step), static_cast<float>(own.strength));
      const float decay = expf(gates.log_decay);
      float* decays = shared_.decays[row % 2];
      if constexpr (kByChannel) decays[thread_index()] = decay;
      const auto decay_of = [&](int i) { return kByChannel ? decays[i] : decay; };
      __syncthreads();
      const Lengths lengths = measure(inputs);
      read_state(inputs, decays);
      __syncthreads();
      float out = answer(inputs, lengths, kByChannel ? 1 : decay, gates.strength, rates.skip);
      __syncthreads();
      const auto gate = static_cast<float>(own.gate);
      if (layer_.is_delta())
        out = weigh_by_sigmoid(out * norm_scale() * weight * (layer_.sigmoid_gate ? 1 : gate), gate);
      if (has_value()) arguments_.out.template row<T>(row)[head_ * layer_.value_stride + thread_index()] = T(out);
      const auto key = [&](int i) { return __fmul_rn(inputs[layer_.key_stride + i], lengths.key_scale); };
      if (position_ >= settled_) log(decay, key);
      if (is_last) break;
      fold(decay_of, key, shared_.delta);
    }
    if (!kStreams && settled_ > position_ + 1 - rows_.size()) store_state();
    if (thread_index() == 0) state_.tag->folded = settled_;
  }

 private:
  static constexpr int kHeld = kStreams ? kRows / 2 : kRows;

  struct Inputs {
    T channels[kChannelsEach];
    T gate;
    T step;
    T strength;
  };

  struct Lengths {
    float query_scale;
    float key_scale;
    float overlap;  // query . key, once both are scaled.
  };

  static __device__ int channel(int i) { return i * kThreads + thread_index(); }
  __device__ int own_step() const { return kByChannel ? min(thread_index(), layer_.key_stride - 1) : 0; }
  __device__ bool has_value() const { return thread_index() < layer_.value_stride; }
  __device__ T* ring() const { return reinterpret_cast<T*>(state_.ring); }

  template <class Visitor>
  __device__ __forceinline__ void for_each_row(Visitor visit) {
    if (first_row_ >= layer_.key_stride) return;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) visit(first_row_ + i, matrix_[i]);
  }

  __device__ float* place(int row) const { return state_.matrix + row * layer_.value_stride + column_; }

  __device__ __forceinline__ void load_channels() {
#pragma unroll
    for (int i = 0; i < kChannelsEach; ++i) {
      if (channel(i) >= layer_.channels()) break;
      channels_[i].learn(layer_.convolution, layer_.column_of(head_, channel(i)));
      channels_[i].recall(ring() + channel(i), layer_.state.ring_rows(), layer_.channels(), position_);
    }
  }

  __device__ void find_logged() {
    if (position_ == 0) return;
    folded_ = layer_.pending(state_.tag->folded, position_).begin;
    // The log is read only as the tag says, and would then take a second trip to memory.
    constexpr int kLineFloats = 32;
    for (int at = kLineFloats * thread_index(); at < layer_.state.logged * layer_.change_floats();
         at += kLineFloats * kThreads)
      prefetch_line(state_.log + at);
  }

  __device__ void load_state() {
    if (position_ == 0) return;
    for_each_row(
        [&](int row, Float4& own) { own = bits_as<Float4>(__ldcs(reinterpret_cast<const float4*>(place(row)))); });
  }

  __device__ void fold_settled() { fold_logged({folded_, min(settled_, position_)}); }

  __device__ void fold_logged(Range positions) {
#pragma unroll 1
    for (int position = positions.begin; position < positions.end; ++position) {
      const ScanChange change = layer_.change_at(state_, position);
      const float first = *change.decay;
      fold([&](int row) { return kByChannel ? change.decay[row] : first; }, [&](int row) { return change.key[row]; },
           change.delta);
    }
  }

  __device__ void store_state() {
    float* to = place(first_row_);
    for_each_row([&](int, Float4& own) {
      __stcs(reinterpret_cast<float4*>(settled(to)), bits_as<float4>(own));
      to = settled(to + layer_.value_stride);
    });
  }

  template <class Decay, class Key>
  __device__ __forceinline__ void fold(Decay decay_of, Key key_of, const float* deltas) {
    const Float4 delta = column_ < layer_.value_stride ? load_float4(deltas + column_) : Float4{};
    for_each_row([&](int row, Float4& own) {
      const float key = key_of(row);
      own = own * decay_of(row);
#pragma unroll
      for (int i = 0; i < 4; ++i) own.at[i] = fmaf(key, delta.at[i], own.at[i]);
    });
  }

  template <class Key>
  __device__ void log(float decay, Key key_of) const {
    const ScanChange change = layer_.change_at(state_, position_);
    if (thread_index() < layer_.key_stride) change.key[thread_index()] = key_of(thread_index());
    if (has_value()) change.delta[thread_index()] = shared_.delta[thread_index()];
    if (thread_index() < (kByChannel ? layer_.key_stride : 1)) change.decay[thread_index()] = decay;
  }

  __device__ Inputs fetch(int row) const {
    const T* in = arguments_.in.template row<T>(row);
    Inputs inputs;
#pragma unroll
    for (int i = 0; i < kChannelsEach; ++i)
      inputs.channels[i] = in[layer_.column_of(head_, min(channel(i), layer_.channels() - 1))];
    inputs.gate = in[layer_.gate_column(head_) + min(thread_index(), layer_.value_stride - 1)];
    inputs.step = in[layer_.step_column(head_) + own_step()];
    inputs.strength = in[layer_.strength_column(head_)];
    return inputs;
  }

  __device__ void convolve(const Inputs& own, float* to) {
#pragma unroll
    for (int i = 0; i < kChannelsEach; ++i) {
      if (channel(i) >= layer_.channels()) break;
      ring()[position_ % layer_.state.ring_rows() * layer_.channels() + channel(i)] = own.channels[i];
      to[channel(i)] = activate(Activation::Silu, channels_[i](static_cast<float>(own.channels[i])));
    }
  }

  /// Each warp for itself.
  __device__ Lengths measure(const float* inputs) const {
    Float4 sums{};
    for (int d = lane_index(); d < layer_.key_stride; d += kWarp) {
      const float query = inputs[d];
      const float key = inputs[layer_.key_stride + d];
      sums = {{fmaf(query, query, sums.at[0]), fmaf(key, key, sums.at[1]), fmaf(query, key, sums.at[2])}};
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) sums.at[i] = reduce_lanes(sums.at[i], Sum{});
    if (!layer_.is_delta()) return {1, 1, sums.at[2]};
    const float query_scale = rsqrtf(sums.at[0] + Scan::kLengthEpsilon) * layer_.query_scale;
    const float key_scale = rsqrtf(sums.at[1] + Scan::kLengthEpsilon);
    return {query_scale, key_scale, sums.at[2] * query_scale * key_scale};
  }

  /// The state is read before it decays, so decays by channel go with the query and the key.
  __device__ void read_state(const float* inputs, const float* decays) {
    Float4 by_key{};
    Float4 by_query{};
    const auto read = [&](int row, Float4& own) {
      const float query = kByChannel ? inputs[row] * decays[row] : inputs[row];
      const float key = kByChannel ? inputs[layer_.key_stride + row] * decays[row] : inputs[layer_.key_stride + row];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        by_query.at[i] = fmaf(own.at[i], query, by_query.at[i]);
        by_key.at[i] = fmaf(own.at[i], key, by_key.at[i]);
      }
    };
#pragma unroll 1
    for (int part = 0; part < kRows / kHeld; ++part) {
      if (part > 0) {
        first_row_ += kHeld;
        load_state();
      }
      if constexpr (kStreams) {
        fold_settled();
        store_state();
      }
      for_each_row(read);
    }
    shared_.by_key[thread_index()] = by_key;
    shared_.by_query[thread_index()] = by_query;
  }

  /// A thread gives one dimension of the output. It leaves the token's delta, and the output's squares by warp.
  __device__ float answer(const float* inputs, const Lengths& lengths, float decay, float strength, float skip) {
    float out = 0;
    if (has_value()) {
      float by_key = 0;
      float by_query = 0;
#pragma unroll 4
      for (int at = thread_index(); at < 4 * kThreads; at += 4 * across_) {
        by_key += shared_.by_key[at / 4].at[at % 4];
        by_query += shared_.by_query[at / 4].at[at % 4];
      }
      const float value = inputs[2 * layer_.key_stride + thread_index()];
      const float delta = strength * (layer_.is_delta() ? fmaf(-decay * lengths.key_scale, by_key, value) : value);
      shared_.delta[thread_index()] = delta;
      out = fmaf(decay * lengths.query_scale, by_query, fmaf(lengths.overlap, delta, skip * value));
    }
    const float squares = reduce_lanes(__fmul_rn(out, out), Sum{});
    if (lane_index() == 0) shared_.squares[warp_index()] = squares;
    return out;
  }

  __device__ float norm_scale() const {
    float squares = 0;
#pragma unroll
    for (const float part : shared_.squares) squares += part;
    return rsqrtf(__fdividef(squares, static_cast<float>(layer_.norm.width)) + layer_.norm.epsilon);
  }

  const ScanArguments& arguments_;
  const Scan& layer_;
  Shared<kThreads, kByChannel>& shared_;
  int head_;
  Range rows_;
  int across_;
  int column_;
  int first_row_;
  int position_;
  int settled_;
  int folded_ = 0;  // As the run finds it.
  ScanState state_;
  Float4 matrix_[kHeld] = {};
  ConvChannel channels_[kChannelsEach];
};

template <class T, int kThreads, bool kByChannel>
__global__ void __launch_bounds__(kThreads, 2 * kMostThreads / kThreads)
    step_kernel(const ScanArguments arguments, int across) {
  __shared__ Shared<kThreads, kByChannel> shared;
  pdl_launch_dependents();
  Head<T, kThreads, kByChannel, false>(arguments, across, shared).run();
}

/// Its shared memory is dynamic, so that it gets as much as all of its blocks need.
template <class T, int kThreads, bool kByChannel>
__global__ void __launch_bounds__(kThreads, 3 * kMostThreads / kThreads)
    stream_kernel(const ScanArguments arguments, int across) {
  extern __shared__ __align__(16) std::byte memory[];
  pdl_launch_dependents();
  Head<T, kThreads, kByChannel, true>(arguments, across, *reinterpret_cast<Shared<kThreads, kByChannel>*>(memory))
      .run();
}

template <class T, int kThreads, bool kByChannel>
void launch_steps(Stream& stream, const ScanArguments& arguments, int sequences, int across) {
  const Step& step = arguments.step;
  const int heads = arguments.layer.heads.size();
  const bool has_lone_tokens = sequences == step.decode_sequences && step.max_decode_run == 1 && step.unsettled == 0;
  LaunchShape shape{dim3(heads, sequences), kThreads};
  if (!has_lone_tokens || heads * sequences <= 2 * stream.multiprocessors())
    return stream.launch(step_kernel<T, kThreads, kByChannel>, shape, arguments, across);
  shape.shared_bytes = sizeof(Shared<kThreads, kByChannel>);
  stream.launch(stream_kernel<T, kThreads, kByChannel>, shape, arguments, across);
}

constexpr int kFinishWarps = 4;

/// A warp takes the heads that are normed together, of one row.
template <class T>
__global__ void finish_kernel(const ScanArguments arguments, int first_row) {
  begin_kernel();
  const Scan& layer = arguments.layer;
  const int width = layer.normed_together() * layer.value_stride;
  const int first = (static_cast<int>(blockIdx.y) * kFinishWarps + warp_index()) * width;
  if (first >= arguments.out.width) return;
  const int row = first_row + static_cast<int>(blockIdx.x);
  T* out = arguments.out.row<T>(row) + first;
  const T* gates = arguments.in.row<T>(row) + layer.gate_column(0) + first;
  const auto gated = [&](int column) {
    Float4 gate[] = {load_float4(gates + column)};
    if (layer.sigmoid_gate) {
      for (float& value : gate[0].at) value = weigh_by_sigmoid(1, value);
    } else {
      activate(Activation::Silu, gate);
    }
    return load_float4(out + column) * gate[0];
  };
  float squares = 0;
#pragma unroll 4
  for (int column = 4 * lane_index(); column < width; column += 4 * kWarp) {
    for (const float value : (layer.is_delta() ? load_float4(out + column) : gated(column)).at)
      squares = fmaf(value, value, squares);
  }
  const float scale = rsqrtf(reduce_lanes(squares, Sum{}) / static_cast<float>(layer.norm.width) + layer.norm.epsilon);
#pragma unroll 4
  for (int column = 4 * lane_index(); column < width; column += 4 * kWarp)
    store_float4(out + column, gated(column) * scale *
                                   load_float4_or_zero<T>(layer.norm.weight, (layer.is_delta() ? 0 : first) + column));
}

}  // namespace
}  // namespace stepped

void scan_by_steps(Stream& stream, const ScanArguments& arguments, int sequences) {
  using namespace stepped;
  const Scan& layer = arguments.layer;
  const auto across = static_cast<int>(std::bit_ceil(static_cast<unsigned>(layer.value_stride / 4)));
  const int needed = std::max({layer.key_stride / kRows * across, layer.key_stride, layer.value_stride});
  with_type(arguments.in.dtype, [&]<class T>(T) {
    with_ceiling<kMostThreads / 2, kMostThreads>(needed, [&](auto threads) {
      constexpr int kThreads = decltype(threads)::value;
      const auto launch = layer.decays_by_channel ? launch_steps<T, kThreads, true> : launch_steps<T, kThreads, false>;
      launch(stream, arguments, sequences, across);
    });
  });
}

void finish_scan(Stream& stream, const ScanArguments& arguments, int first_row) {
  using namespace stepped;
  const int groups = arguments.layer.heads.size() / arguments.layer.normed_together();
  const dim3 grid(arguments.out.count - first_row, ceil_div(groups, kFinishWarps));
  with_type(arguments.in.dtype,
            [&]<class T>(T) { stream.launch(finish_kernel<T>, {grid, kFinishWarps * kWarp}, arguments, first_row); });
}

}  // namespace shardwise::cuda
