#pragma once

#include "core/buffer.hpp"

namespace shardwise::cpu {

/// Keeps its buffer between measurements. A virtual machine is slow for seconds while it hands freed memory to its
/// host.
class ReadGauge {
 public:
  explicit ReadGauge(int threads);

  /// Bytes a second that the threads can read from memory: the best of several passes.
  double measure() const;

 private:
  int threads_;
  int tasks_;
  MemoryLedger ledger_;
  Buffer buffer_;
};

/// Float32 operations a second that they can do, with a multiply-add as two: the best of several passes.
double measure_arithmetic_rate(int threads);

}  // namespace shardwise::cpu
