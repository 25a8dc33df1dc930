#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "load/weight_layout.hpp"

namespace shardwise {

/// One rank's weights: what they are, how large, and once loaded, where. The spec and the shard must outlive it,
/// and so must the back end that it is loaded into.
class RankWeights {
 public:
  /// Lists the weights. It needs no device and no source, so planning uses it too.
  RankWeights(const ModelSpec& spec, const Shard& shard, DType dtype, const BackendTraits& traits);

  /// The number of weights, which is the same on every rank.
  size_t count() const { return entries_.size(); }
  size_t bytes(size_t index) const;
  size_t bytes() const;

  /// The canonical tensors that a weight is made from.
  std::vector<std::string> sources_of(size_t index) const;

  /// Reads the next weight's slices, converting them on the way in. Memory is taken about `slab_bytes` at a time.
  /// Throws soon after `cancelled` is set.
  void load_next(const SourceTensors& sources, Backend& backend, size_t slab_bytes, const std::atomic<bool>& cancelled);

  /// Once all are loaded: where the forward pass finds them.
  Weights finish(Backend& backend) const;

  /// Reads a canonical tensor back, from (`output`, `input`) on. `out` must lie within the rank's slice, and
  /// takes blocks if it is quantised.
  void read(Backend& backend, const std::string& tensor, int output, int input, StoredRows out) const;

 private:
  struct Entry {
    enum Kind : uint8_t { Packed, Plain, Constant };

    Kind kind;
    Assembly assembly;
    std::vector<float> constant;
    DType stored;  // Unless it is quantised.
    std::byte* data = nullptr;

    size_t elements() const {
      return kind == Constant ? constant.size() : size_t{1} * assembly.outputs * matrix().width();
    }
    Matrix matrix() const { return {data, stored, assembly.outputs, assembly.inputs, assembly.format}; }
  };

  class Lister;
  class Finder;

  std::byte* take(Backend& backend, size_t slab_bytes);

  const ModelSpec& spec_;
  const Shard& shard_;
  DType dtype_;
  int gate_group_;
  std::vector<Entry> entries_;
  size_t loaded_ = 0;
  std::vector<Buffer> slabs_;
  std::span<std::byte> unused_;  // Of the last slab.
};

}  // namespace shardwise
