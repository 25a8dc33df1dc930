#pragma once

// The arguments of recurrent operations, and the layout of their state.
//
// A step of one row a sequence may be launched twice, the first time on wrong inputs. So it overwrites nothing that it
// reads from earlier steps: a convolution's inputs go to a ring, and a scan's change goes to a log, which the next step
// folds into the state. A run that starts at position 0 reads no state.

#include "backend/ops.hpp"

namespace shardwise {

inline constexpr int kTaps = 4;           // The most of a convolution. Fewer have zeros for the oldest.
inline constexpr int kConvChannels = 64;  // In a slot of a short convolution's state.

/// Where a block's recurrent state lies. A sequence's is cut into slots of one size, which fill pages of the cache.
struct StatePlace {
  int first_slot = 0;
  int slots_per_page = 1;
  size_t slot_bytes = 0;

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
/// [kTaps][kConvChannels], by position, in the activations' type.
struct ShortConv {
  Convolution convolution;
  StatePlace state;
};

/// What a token does to a head's state.
struct ScanGates {
  float log_decay;
  float strength;
};

/// One head's slot. The logged token changes the matrix to decay * matrix + key delta'.
struct ScanState {
  struct alignas(16) Tag {
    float decay;
    int32_t position;  // Of the logged token. It is folded in by a run that starts right after it, and by no other.
  };

  float* matrix;  // [key_stride, value_stride]
  float* key;
  float* delta;
  Tag* tag;
  std::byte* ring;  // [kTaps, channels], by position, in the activations' type. Heads that share keys have a copy each.
};

/// A rank's heads of a ScanSpec. Indices count from its first.
struct Scan {
  static constexpr float kLengthEpsilon = 1e-6F;  // Added to the squared lengths of queries and keys.

  ScanRule rule = ScanRule::GatedDelta;
  Range heads;
  Range key_heads;
  int group = 1;  // Heads for each key head.
  int key_stride = 0;
  int value_stride = 0;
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

  /// Heads under one norm.
  SHARDWISE_SHARED int normed_together() const { return is_delta() ? 1 : group; }

  // A row of the input has queries, keys, values, gates, time steps and, for the delta rule, strengths.
  SHARDWISE_SHARED int query_column(int key_head) const { return key_head * key_stride; }
  SHARDWISE_SHARED int key_column(int key_head) const { return query_column(key_heads.size() + key_head); }
  SHARDWISE_SHARED int value_column(int head) const { return key_column(key_heads.size()) + head * value_stride; }
  SHARDWISE_SHARED int gate_column(int head) const { return value_column(heads.size() + head); }
  SHARDWISE_SHARED int step_column(int head) const { return gate_column(heads.size()) + head; }
  SHARDWISE_SHARED int strength_column(int head) const { return step_column(is_delta() ? heads.size() + head : head); }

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
  SHARDWISE_SHARED Rates rates(int head) const {
    return {expf(log_rates[head]), step_biases[head], is_delta() ? 0 : skips[head]};
  }

  /// From the inputs in a head's step and strength columns.
  SHARDWISE_SHARED ScanGates gates(const Rates& rates, float step, float strength) const {
    constexpr float kLinearFrom = 20;  // Where softplus equals its argument in float32.
    step += rates.step_bias;
    step = step > kLinearFrom ? step : log1pf(expf(step));
    step = step < min_step ? min_step : step > max_step ? max_step : step;
    return {-rates.rate * step, is_delta() ? 1 / (1 + expf(-strength)) : step};
  }

  size_t slot_bytes(DType activations) const {
    return sizeof(float) * (size_t{1} * key_stride * value_stride + key_stride + value_stride) +
           sizeof(ScanState::Tag) + size_of(activations) * kTaps * channels();
  }

  SHARDWISE_SHARED ScanState state_of(const Step& step, const BatchRow& row, int head) const {
    auto* matrix = reinterpret_cast<float*>(state.slot(step, row, head));
    float* key = matrix + ptrdiff_t{key_stride} * value_stride;
    auto* tag = reinterpret_cast<ScanState::Tag*>(key + key_stride + value_stride);
    return {matrix, key, key + key_stride, tag, reinterpret_cast<std::byte*>(tag + 1)};
  }
};

}  // namespace shardwise
