#pragma once

// The arguments of recurrent operations, and the layout of their state.
//
// A decode step may be launched twice, the first time on wrong inputs, and its drafts may be rejected. So it overwrites
// nothing that it reads from earlier steps: a convolution's inputs go to a ring, and a scan's changes go to a log. The
// next step folds those of the tokens before its own into the state. A run that starts at position 0 reads no state.

#include "backend/ops.hpp"

namespace shardwise {

inline constexpr int kTaps = 4;           // The most of a convolution. Fewer have zeros for the oldest.
inline constexpr int kConvChannels = 64;  // In a slot of a short convolution's state.
inline constexpr int kMaxLoggedTokens = 8;

/// Where a block's recurrent state lies. A sequence's is cut into slots of one size, which fill pages of the cache.
struct StatePlace {
  int first_slot = 0;
  int slots_per_page = 1;
  size_t slot_bytes = 0;
  int logged = 1;  // The most tokens of a sequence that are not settled: a decode run's, and those before it.

  SHARDWISE_SHARED int ring_rows() const { return kTaps - 1 + logged; }

  SHARDWISE_SHARED std::byte* slot(const Step& step, const BatchRow& row, int index) const {
    index += first_slot;
    return step.pages[row.state_pages + index / slots_per_page] + slot_bytes * (index % slots_per_page);
  }
};

/// A causal convolution of each channel. Both arrays go by the column of the input.
struct Convolution {
  const float* weights = nullptr;  // [channels, kTaps], the newest input's last.
  const float* bias = nullptr;
};

/// A row of the input has the channels, then their input gates and then their output gates. A slot of the state is
/// [ring rows][kConvChannels], by position, in the activations' type.
struct ShortConv {
  Convolution convolution;
  StatePlace state;
};

/// What a token does to a head's state.
struct ScanGates {
  float log_decay;
  float strength;
};

/// A token changes a head's matrix to decay * matrix + key delta'.
struct ScanChange {
  float* key;
  float* delta;
  float* decay;  // One, or one for each row of the matrix.
};

/// One head's slot.
struct ScanState {
  struct alignas(8) Tag {
    int32_t folded;    // The matrix has the changes of the tokens before this position. The log has those from it on.
    int32_t previous;  // What `folded` was, for blocks that read it while another writes.
  };

  float* matrix;  // [key_stride, value_stride]
  float* log;     // By position.
  Tag* tag;
  std::byte*
      ring;  // [ring rows, channels], by position, in the activations' type. Heads that share keys have a copy each.
};

/// A rank's heads of a ScanSpec. Indices count from its first.
struct Scan {
  static constexpr float kLengthEpsilon = 1e-6F;  // Added to the squared lengths of queries and keys.
  static constexpr int kSpareFloats = 4;          // Hold a decay or the tag, and keep what follows aligned.

  ScanRule rule = ScanRule::GatedDelta;
  Range heads;
  Range key_heads;
  int group = 1;  // Heads for each key head.
  int key_stride = 0;
  int value_stride = 0;
  bool decays_by_channel = false;  // Each dimension of the keys has a time step of its own.
  bool sigmoid_gate = false;       // In place of SiLU.
  float query_scale = 1;
  float min_step = 0;
  float max_step = INFINITY;
  Convolution convolution;
  const float* log_rates = nullptr;
  const float* step_biases = nullptr;
  const float* skips = nullptr;
  Norm norm;  // Its weights are one head's, or under Mamba2 those of all the rank's.
  StatePlace state;

  SHARDWISE_SHARED bool is_delta() const { return rule == ScanRule::GatedDelta; }
  SHARDWISE_SHARED int key_head_of(int head) const { return (heads.begin + head) / group - key_heads.begin; }

  /// The time steps of a head, and its biases of them.
  SHARDWISE_SHARED int steps_each() const { return decays_by_channel ? key_stride : 1; }

  /// Heads under one norm.
  SHARDWISE_SHARED int normed_together() const { return is_delta() ? 1 : group; }

  // A row of the input has queries, keys, values, gates, time steps and, for the delta rule, strengths.
  SHARDWISE_SHARED int query_column(int key_head) const { return key_head * key_stride; }
  SHARDWISE_SHARED int key_column(int key_head) const { return query_column(key_heads.size() + key_head); }
  SHARDWISE_SHARED int value_column(int head) const { return key_column(key_heads.size()) + head * value_stride; }
  SHARDWISE_SHARED int gate_column(int head) const { return value_column(heads.size() + head); }
  SHARDWISE_SHARED int step_column(int head) const { return gate_column(heads.size()) + head * steps_each(); }
  SHARDWISE_SHARED int strength_column(int head) const { return step_column(is_delta() ? heads.size() : 0) + head; }

  /// A head convolves its query, its key and its value.
  SHARDWISE_SHARED int channels() const { return 2 * key_stride + value_stride; }
  SHARDWISE_SHARED int column_of(int head, int channel) const {
    if (channel >= 2 * key_stride) return value_column(head) + channel - 2 * key_stride;
    const int key_head = key_head_of(head);
    return channel < key_stride ? query_column(key_head) + channel : key_column(key_head) + channel - key_stride;
  }

  /// A head's constants, which can be fetched ahead of its inputs.
  struct Rates {
    float rate;
    float step_bias;
    float skip;
  };
  SHARDWISE_SHARED Rates rates(int head, int channel = 0) const {
    return {expf(log_rates[head]), step_biases[head * steps_each() + channel], is_delta() ? 0 : skips[head]};
  }

  /// From the inputs in a head's step and strength columns.
  SHARDWISE_SHARED ScanGates gates(const Rates& rates, float step, float strength) const {
    constexpr float kLinearFrom = 20;  // Where softplus equals its argument in float32.
    step += rates.step_bias;
    step = step > kLinearFrom ? step : log1pf(expf(step));
    step = step < min_step ? min_step : step > max_step ? max_step : step;
    return {-rates.rate * step, is_delta() ? 1 / (1 + expf(-strength)) : step};
  }

  SHARDWISE_SHARED int change_floats() const { return key_stride + value_stride + max_of(steps_each(), +kSpareFloats); }

  SHARDWISE_SHARED ScanChange change_at(const ScanState& of_head, int position) const {
    float* key = of_head.log + ptrdiff_t{position % state.logged} * change_floats();
    return {key, key + key_stride, key + key_stride + value_stride};
  }

  /// The logged tokens that a run from `position` on has to fold in.
  SHARDWISE_SHARED Range pending(int folded, int position) const {
    return {max_of(folded, position - state.logged), position};
  }

  size_t slot_bytes(DType activations) const {
    return sizeof(float) *
               (size_t{1} * key_stride * value_stride + size_t{1} * state.logged * change_floats() + kSpareFloats) +
           size_of(activations) * state.ring_rows() * channels();
  }

  SHARDWISE_SHARED ScanState state_of(const Step& step, const BatchRow& row, int head) const {
    auto* matrix = reinterpret_cast<float*>(state.slot(step, row, head));
    float* log = matrix + ptrdiff_t{key_stride} * value_stride;
    float* tag = log + ptrdiff_t{state.logged} * change_floats();
    return {matrix, log, reinterpret_cast<ScanState::Tag*>(tag), reinterpret_cast<std::byte*>(tag + kSpareFloats)};
  }
};

}  // namespace shardwise
