#pragma once

#include <atomic>
#include <span>
#include <string>
#include <vector>

#include "load/source.hpp"
#include "model/declarations.hpp"

namespace shardwise {

/// Loads one rank's declared weights, and owns their memory. The declarations and the back end must outlive it.
class RankWeights {
 public:
  /// `dtype` is the model's.
  RankWeights(std::span<DeclaredWeight> weights, DType dtype, Backend& backend)
      : weights_(weights), dtype_(dtype), backend_(backend) {}

  /// Reads the next weight's slices, converting them on the way in. Memory is taken about `slab_bytes` at a time.
  /// Throws soon after `cancelled` is set.
  void load_next(const SourceTensors& sources, size_t slab_bytes, const std::atomic<bool>& cancelled);

  /// Reads a canonical tensor back, from (`output`, `input`) on. `out` must lie within the rank's slice, and
  /// takes blocks if it is quantised.
  void read(const std::string& tensor, int output, int input, StoredRows out) const;

 private:
  std::byte* take(size_t slab_bytes);

  std::span<DeclaredWeight> weights_;
  DType dtype_;
  Backend& backend_;
  size_t loaded_ = 0;
  std::vector<Buffer> slabs_;
  std::span<std::byte> unused_;  // Of the last slab.
};

}  // namespace shardwise
