#pragma once

// What tests can do to the exchanges of GPU ranks on one host. It needs no CUDA header.

#include <cstdint>

namespace shardwise::cuda {

struct Probes {
  /// In device memory, by rank: kernels add the bytes that they move to or from that rank's symmetric buffer.
  unsigned long long* traffic = nullptr;

  /// Blocks pause for a random time, up to this, before they write and before they read.
  unsigned max_delay_cycles = 0;
};

/// A collective that takes probes derives from this too.
class Probed {
 public:
  Probed() = default;
  Probed(const Probed&) = delete;
  Probed& operator=(const Probed&) = delete;
  virtual ~Probed() = default;

  /// For steps that are not captured yet.
  virtual void attach(const Probes& probes) = 0;

  /// From now on the rank launches nothing, and its stream reports a fault. A real one would also end the ranks that
  /// share its GPU.
  virtual void inject_fault() = 0;
};

}  // namespace shardwise::cuda
