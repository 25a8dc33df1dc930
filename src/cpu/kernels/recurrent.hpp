#pragma once

// Scans and short convolutions, token by token. A head's state stays in the cache through a run, where its products
// are a hundredth of the layer's, so chunks would gain nothing. Prefill and decode therefore give the same bits.

#include "cpu/kernels/activation.hpp"
#include "cpu/kernels/norm.hpp"

namespace shardwise::cpu::SHARDWISE_ISA {

/// Some channels of a convolution, with their last inputs.
class Convolver {
 public:
  /// `scratch` takes kTaps + 1 floats for each channel.
  Convolver(float* ring, int ring_rows, int channels, float* scratch)
      : ring_(ring), ring_rows_(ring_rows), channels_(channels), weights_(scratch) {}

  /// Takes the weights of `count` channels from `first` on, which are those of the columns from `column` on.
  void learn(const Convolution& convolution, int first, int column, int count) const {
    for (ptrdiff_t tap = 0; tap <= kTaps; ++tap) {
      float* to = weights_ + tap * channels_ + first;
      const float* from = convolution.weights + ptrdiff_t{column} * kTaps + tap;
      for (ptrdiff_t i = 0; tap < kTaps && i < count; ++i) to[i] = from[i * kTaps];
      for (int i = 0; tap == kTaps && i < count; i += kLanes) store(to + i, load_or_zero(convolution.bias, column + i));
    }
  }

  void forget() const { std::memset(ring_, 0, sizeof(float) * ring_rows_ * channels_); }

  void move_to(int position) {
    for (int tap = 0; tap < kTaps; ++tap)
      inputs_[tap] = ring_ + (position + ring_rows_ - (kTaps - 1) + tap) % ring_rows_ * channels_;
  }

  /// Some channels' outputs for the present token.
  SHARDWISE_SHARED Vec operator()(int channel, Vec input) const {
    store(inputs_[kTaps - 1] + channel, input);
    Vec sum = load(weights_ + kTaps * channels_ + channel);
#pragma GCC unroll 4
    for (int tap = 0; tap < kTaps; ++tap)
      sum = fma(load(inputs_[tap] + channel), load(weights_ + tap * channels_ + channel), sum);
    return sum;
  }

 private:
  float* ring_;
  int ring_rows_;
  float* inputs_[kTaps] = {};  // The rows of the ring that the present token reads, its own last.
  ptrdiff_t channels_;
  float* weights_;  // [taps and then the bias][channels]
};

inline void convolve_channels(const ConvTask& task) {
  const int width = task.out.width;
  const int first = task.slot * kConvChannels;
  const int count = min_of(kConvChannels, width - first);
  Convolver convolve(task.ring, task.ring_rows, kConvChannels, task.scratch);
  convolve.learn(*task.convolution, 0, first, count);
  if (task.first_position == 0) convolve.forget();
  for (int row = 0; row < task.in.count; ++row) {
    const float* in = task.in.row<float>(row) + first;
    convolve.move_to(task.first_position + row);
    for (int i = 0; i < count; i += kLanes) {
      const Vec mixed = convolve(i, load(in + i) * load(in + width + i));
      store(task.out.row<float>(row) + first + i, mixed * load(in + ptrdiff_t{2} * width + i));
    }
  }
}

/// One token's query, key and value, and what follows from them for all columns of the state.
struct ScanToken {
  float* query;
  float* key;
  float* value;
  float* delta;  // In the log.
  float decay;
  float strength;
  float overlap;  // query . key
  float skip;
  bool is_delta;
  bool is_first;  // Of its run, so that the state comes from memory.
};

/// A logged change on its way into a matrix, which may move meanwhile.
struct Folding {
  ScanChange change;
  const float* from;
  float* to;
  ptrdiff_t decay_step = 0;  // From one row's decay to the next one's.
};

/// Keeps a head's matrix in its slot while the changes are settled, and from then on in scratch memory.
class Folder {
 public:
  Folder(const ScanTask& task, float* scratch)
      : task_(task), layer_(*task.layer), matrix_(task.state.matrix), scratch_(scratch) {}

  Folding fold(int position) {
    const float* from = matrix_;
    if (position >= task_.settled) matrix_ = scratch_;
    return {layer_.change_at(task_.state, position), from, matrix_, layer_.decays_by_channel ? 1 : 0};
  }

  /// For a token that has no logged change before it.
  Folding fold_nothing() {
    float* zeros = scratch_ + ptrdiff_t{layer_.key_stride} * layer_.value_stride;
    float* one = zeros + max_of(layer_.key_stride, layer_.value_stride);
    std::memset(zeros, 0, sizeof(float) * (one - zeros));
    *one = 1;
    return {{zeros, zeros, one}, matrix_, matrix_};
  }

  /// With the roundings of scan_columns.
  void apply(const Folding& folding) const {
    for (ptrdiff_t i = 0, at = 0; i < layer_.key_stride; ++i) {
      const float decay = folding.change.decay[i * folding.decay_step];
      const Vec key = splat(folding.change.key[i]);
      for (int column = 0; column < layer_.value_stride; column += kLanes, at += kLanes)
        store(folding.to + at, fma(key, load(folding.change.delta + column), load(folding.from + at) * decay));
    }
  }

 private:
  const ScanTask& task_;
  const Scan& layer_;
  float* matrix_;
  float* scratch_;
};

/// For the widest strips of columns that fit the registers: folds the logged token in, and reads the state for this
/// one.
template <int kVectors = kAccumulators >= 24 ? 8 : 4>
void scan_columns(const Scan& layer, const Folding& folding, const ScanToken& token, Range columns, float* out) {
  constexpr ptrdiff_t kAhead = 1024;  // Floats.
  for (; columns.size() >= kVectors * kLanes; columns.begin += kVectors * kLanes) {
    Vec logged[kVectors];
    Vec by_key[kVectors] = {};
    Vec by_query[kVectors] = {};
#pragma GCC unroll 8
    for (ptrdiff_t v = 0; v < kVectors; ++v) logged[v] = load(folding.change.delta + columns.begin + v * kLanes);
    const float* row = folding.from + columns.begin;
    float* folded = folding.to + columns.begin;
    for (int i = 0; i < layer.key_stride; ++i, row += layer.value_stride, folded += layer.value_stride) {
      for (int line = 0; token.is_first && line < kVectors * kLanes; line += kPanel)
        __builtin_prefetch(row + kAhead + line, 1);
      const float logged_decay = folding.change.decay[i * folding.decay_step];
      const Vec logged_key = splat(folding.change.key[i]);
      const Vec key = splat(token.key[i]);
      const Vec query = splat(token.query[i]);
#pragma GCC unroll 8
      for (ptrdiff_t v = 0; v < kVectors; ++v) {
        const Vec entry = fma(logged_key, logged[v], load(row + v * kLanes) * logged_decay);
        store(folded + v * kLanes, entry);
        accumulate(by_key[v], entry, key);
        accumulate(by_query[v], entry, query);
      }
    }
#pragma GCC unroll 8
    for (ptrdiff_t v = 0; v < kVectors; ++v) {
      const ptrdiff_t at = columns.begin + v * kLanes;
      const Vec value = load(token.value + at);
      const Vec delta = (token.is_delta ? value - by_key[v] * token.decay : value) * token.strength;
      store(token.delta + at, delta);
      store(out + at, by_query[v] * token.decay + delta * token.overlap + value * token.skip);
    }
  }
  if constexpr (kVectors > 1) scan_columns<kVectors / 2>(layer, folding, token, columns, out);
}

inline void scale_to_length(float* values, int count, float length) {
  const float scale = length / __builtin_sqrtf(sum_squares(values, count) + Scan::kLengthEpsilon);
  for (int i = 0; i < count; i += kLanes) store(values + i, load(values + i) * scale);
}

/// The state is read before it decays, so the query and the key that read it take the decays instead.
inline void decay_by_channel(const Scan& layer, int head, const float* in, float* decays, ScanToken& token) {
  Scan::Rates rates = layer.rates(head);
  for (int i = 0; i < layer.key_stride; ++i) {
    rates.step_bias = layer.step_biases[head * layer.key_stride + i];
    decays[i] = __builtin_expf(layer.gates(rates, in[layer.step_column(head) + i], 0).log_decay);
    token.query[i] *= decays[i];
    token.key[i] *= decays[i];
  }
  token.decay = 1;
}

inline void scan_head(const ScanTask& task) {
  const Scan& layer = *task.layer;
  const ScanState& state = task.state;
  const int keys = layer.key_stride;
  const Range sections[] = {{0, keys}, {keys, 2 * keys}, {2 * keys, layer.channels()}};
  Convolver convolve(reinterpret_cast<float*>(state.ring), layer.state.ring_rows(), layer.channels(),
                     task.scratch + layer.channels());
  for (const Range& section : sections)
    convolve.learn(layer.convolution, section.begin, layer.column_of(task.head, section.begin), section.size());
  if (task.first_position == 0) {
    convolve.forget();
    std::memset(state.matrix, 0, sizeof(float) * keys * layer.value_stride);
  }
  const Range pending = layer.pending(task.first_position == 0 ? 0 : state.tag->folded, task.first_position);
  float* decays = task.scratch + ptrdiff_t{kTaps + 2} * layer.channels();
  float* own_key = decays + keys;
  Folder folder(task, own_key + keys);
  for (int position = pending.begin; position + 1 < pending.end; ++position) folder.apply(folder.fold(position));
  state.tag->folded = task.settled;

  const Scan::Rates rates = layer.rates(task.head);
  ScanToken token{.query = task.scratch,
                  .key = task.scratch + keys,
                  .value = task.scratch + ptrdiff_t{2} * keys,
                  .skip = rates.skip,
                  .is_delta = layer.is_delta()};
  for (int row = 0; row < task.in.count; ++row) {
    const float* in = task.in.row<float>(row);
    const int position = task.first_position + row;
    convolve.move_to(position);
    for (const Range& section : sections) {
      const float* inputs = in + layer.column_of(task.head, section.begin) - section.begin;
      for (int i = section.begin; i < section.end; i += kLanes)
        store(task.scratch + i, activate(Activation::Silu, convolve(i, load(inputs + i))));
    }
    if (layer.is_delta()) {
      scale_to_length(token.query, keys, layer.query_scale);
      scale_to_length(token.key, keys, 1);
    }
    Vec overlap{};
    for (int i = 0; i < keys; i += kLanes) overlap = fma(load(token.query + i), load(token.key + i), overlap);
    const ScanGates gates = layer.gates(rates, in[layer.step_column(task.head)], in[layer.strength_column(task.head)]);
    decays[0] = token.decay = __builtin_expf(gates.log_decay);
    std::memcpy(own_key, token.key, sizeof(float) * keys);
    if (layer.decays_by_channel) decay_by_channel(layer, task.head, in, decays, token);
    token.strength = gates.strength;
    token.overlap = sum_lanes(overlap);
    token.is_first = row == 0;
    const ScanChange own = layer.change_at(state, position);
    token.delta = own.delta;
    scan_columns(layer, position > pending.begin ? folder.fold(position - 1) : folder.fold_nothing(), token,
                 {0, layer.value_stride}, task.out.row<float>(row) + ptrdiff_t{task.head} * layer.value_stride);
    std::memcpy(own.key, own_key, sizeof(float) * keys);
    std::memcpy(own.decay, decays, sizeof(float) * layer.steps_each());
  }
}

inline void finish_scan(const Scan& layer, const float* in, float* out) {
  const int width = layer.normed_together() * layer.value_stride;
  for (int first = 0; first < layer.heads.size() * layer.value_stride; first += width) {
    float* values = out + first;
    const float* gates = in + layer.gate_column(0) + first;
    const auto gate = [&] {
      if (layer.sigmoid_gate) return gate_values({.sigmoid = true}, gates, values, width);
      for (int i = 0; i < width; i += kLanes)
        store(values + i, load(values + i) * activate(Activation::Silu, load(gates + i)));
    };
    if (!layer.is_delta()) gate();
    const float mean = sum_squares(values, width) / static_cast<float>(layer.norm.width);
    const float scale = 1 / __builtin_sqrtf(mean + layer.norm.epsilon);
    for (int i = 0; i < width; i += kLanes)
      store(values + i, load(values + i) * scale * load_or_zero(layer.norm.weight, layer.is_delta() ? i : first + i));
    if (layer.is_delta()) gate();
  }
}

}  // namespace shardwise::cpu::SHARDWISE_ISA
