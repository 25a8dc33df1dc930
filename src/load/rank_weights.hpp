#pragma once

#include <atomic>
#include <memory>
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

  /// Overwrites in place what comes from these tensors, as loading would have stored it, and waits for the device.
  void update(const SourceTensors& sources);

  // Sleep. Each direction takes two calls, so that ranks can agree that the first has succeeded on all.

  using Choice = FunctionRef<bool(const DeclaredWeight&)>;
  using Parked = std::vector<std::unique_ptr<std::byte[]>>;  // For each weight: its bytes on the host, or null.

  size_t bytes_to_park(Choice dropped) const;
  Parked copy_to_host(Choice dropped) const;

  /// Frees the device's memory. Weights that were parked already stay so, unless they are dropped.
  void park(Parked copies, Choice dropped);
  bool is_parked() const { return !parked_.empty(); }

  /// Gives parked weights new addresses on the device. Those that were dropped or are `skipped` become zeros.
  void restore(Choice skipped);
  void undo_restore();
  void drop_parked() { parked_.clear(); }

 private:
  std::byte* take(size_t slab_bytes);
  void free_device_memory();

  std::span<DeclaredWeight> weights_;
  DType dtype_;
  Backend& backend_;
  size_t loaded_ = 0;
  std::vector<Buffer> slabs_;
  std::vector<Buffer> on_host_;  // They stay through sleep.
  std::span<std::byte> unused_;  // Of the last slab.
  Parked parked_;
};

}  // namespace shardwise
