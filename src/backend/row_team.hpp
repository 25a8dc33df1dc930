#pragma once

// Light operations are written once for both back ends. A `Team` is the threads that work on one row: a block on a GPU,
// and one thread on the CPU. It has worker(), workers(), sync() and sum(). T is the activations' type.

#include "backend/ops.hpp"

namespace shardwise {

/// The CPU's.
struct LoneWorker {
  static int worker() { return 0; }
  static int workers() { return 1; }
  static void sync() {}
  static float sum(float value) { return value; }
};

/// What an RMS norm multiplies by, beside its weights.
SHARDWISE_SHARED float rms_scale(const Norm& norm, float squares) {
  return 1 / sqrtf(squares / static_cast<float>(norm.width) + norm.epsilon);
}

/// The same for `value(0)` up to `value(norm.width - 1)`.
template <class Team, class Value>
SHARDWISE_SHARED float rms_scale(Team team, const Norm& norm, Value value) {
  float squares = 0;
  for (int i = team.worker(); i < norm.width; i += team.workers()) squares += value(i) * value(i);
  return rms_scale(norm, team.sum(squares));
}

template <class T>
SHARDWISE_SHARED float norm_weight(const Norm& norm, int column) {
  return static_cast<float>(reinterpret_cast<const T*>(norm.weight)[column]) + norm.offset;
}

/// In place. Each worker must have written its own columns, and they are all that it reads.
template <class T, class Team>
SHARDWISE_SHARED void normalize_floats(Team team, const Norm& norm, float* values) {
  if (norm.weight == nullptr) return;
  float mean = 0;
  if (norm.kind == NormKind::Layer) {
    for (int i = team.worker(); i < norm.width; i += team.workers()) mean += values[i];
    mean = team.sum(mean) / static_cast<float>(norm.width);
  }
  const float scale = rms_scale(team, norm, [&](int i) { return values[i] - mean; });
  for (int i = team.worker(); i < norm.width; i += team.workers()) {
    const float bias = norm.bias != nullptr ? static_cast<float>(reinterpret_cast<const T*>(norm.bias)[i]) : 0;
    values[i] = (values[i] - mean) * scale * norm_weight<T>(norm, i) + bias;
  }
}

}  // namespace shardwise
