#pragma once

#include <atomic>

#include "load/source.hpp"
#include "model/backend.hpp"
#include "model/shard_plan.hpp"
#include "model/weights.hpp"

namespace shardwise {

/// Brings one rank's slice of a model into its back end. The referenced objects must outlive it.
struct Loader {
  const ModelSpec& spec;
  const Shard& shard;
  const SourceTensors& sources;
  DType dtype;
  Backend& backend;

  /// Checks that every tensor is there and has its shape, and returns the bytes that load() will take.
  /// Reads no weights.
  size_t survey() const;

  /// Reads the slices, converting them on the way in. Throws soon after `cancelled` is set.
  Weights load(const std::atomic<bool>& cancelled) const;
};

}  // namespace shardwise
