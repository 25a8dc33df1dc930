#pragma once

#include <string>

namespace shardwise {

/// How data travels between ranks.
struct TransportInfo {
  std::string name;                    // In words.
  bool through_host_memory = false;    // Between GPUs, which could not or were told not to map each other's memory.
  bool waits_outside_kernels = false;  // On events or on the host, so steps are no graphs.
};

}  // namespace shardwise
